"""The values in a table's columns of labels, each parsed to its end and turned into the text of a cell."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from regraft.core.errors import RegraftError, quoted
from regraft.data.split_names import split_named
from regraft.data.tables import label_cells as cells
from regraft.data.tables.columns import Columns, Table, column_key

_BARE_LIST = re.compile(r"""[\[{]((?:(?!\.\.\.)[^\[\]{}'"‘“])*)[\]}]""")  # as Java, Go and PostgreSQL print names
_MARKS = re.compile(r"\[ ?(True|False)(,? (True|False))+\]|[01]( [01]){2,}")  # a mark for each class


class Labels(NamedTuple):
    """Each row's label, which is empty for an unlabelled image."""

    texts: list[str]
    are_cells: bool  # if not, they are known to be the names of classes, and are never parsed


def one_hot_labels(table: Table, names: Sequence[str], rows: Sequence[Sequence[Any]], several_labels: bool) -> Labels:
    """Return the labels of rows that have a mark for each name: 1 for present, and either 0 or -1 for absent."""
    texts = [[cells.cell_text(value).strip() for value in row] for row in rows]
    marks = {text: cells.mark_in(text) for row in texts for text in row}
    absent = 0 if any(marks[text] == 0 for row in texts if any(row) for text in row) else -1
    blank_is_absent = not any(text and mark != 1 for text, mark in marks.items())
    unlabelled = {name for name in names if split_named(name) == "unlabelled"}  # Roboflow writes such a column
    choices: list[list[str] | None] = []
    for number, row in enumerate(texts):
        for name, text in zip(names, row, strict=False):
            if text and marks[text] not in (1, absent):
                doubt = " Beside 0, -1 may mean absent or uncertain." if marks[text] == -1 else ""
                raise RegraftError(
                    f"{table.place(number).capitalize()} of {table.origin} holds {quoted(text)} where 0 or 1 belongs, "
                    f"in the column {quoted(name)}.{doubt} Write 0 or 1 there, or delete the row."
                )
        present = {name for name, text in zip(names, row, strict=False) if marks[text] == 1}
        says_nothing = present <= unlabelled if present else not (any(row) or blank_is_absent)
        choices.append(None if says_nothing else list(present - unlabelled))
    return _chosen(choices, several_labels)


def column_labels(table: Table, position: int, columns: Columns) -> Labels:
    """Return the labels in one column. With the table's class names, an integer is an index into them."""
    values = [cells.plain_value(value) for value in table.column(position)]
    names = table.class_names.get(table.header[position])
    holds_numbers = columns.holds_numbers or column_key(table.header[position]) == "value"
    if names:  # some programs write class numbers as text
        values = [int(own) if isinstance(own, str) and own.isdecimal() and own not in names else own for own in values]
    if names or (table.marks_unlabelled_by_minus_one and not holds_numbers):
        values = _without_minus_one(values)
    parsed = values if names is not None else _with_lists_parsed(values, table.origin)
    lists = [value for value in parsed if isinstance(value, list)]
    if len(lists) == sum(value not in (None, "") for value in parsed) and _are_one_hot(lists, names):
        header = [str(name) for name in names or range(len(lists[0]))]
        return one_hot_labels(table, header, [value or () for value in parsed], columns.several_labels)
    has_lists = any(lists)
    for row, value in enumerate(parsed):
        if fault := _fault(value, names, has_lists):
            raise RegraftError(
                f"{table.place(row).capitalize()} of {table.origin} holds the label {quoted(values[row])}, {fault}"
            )
    if names is not None:
        listed = (value if value is None or isinstance(value, list) else [value] for value in values)
        choices = [own and [str(names[i] if names and isinstance(i, int) else i) for i in own] for own in listed]
        return _chosen(choices, columns.several_labels or has_lists)

    texts = [  # a list in text stays as it is written, since a model may know it as the name of a class
        cells.tags_cell(map(cells.cell_text, own))
        if isinstance(own, list) and not (isinstance(value, str) and cells.list_in(cells.label_text(value)) is not None)
        else cells.label_text(cells.cell_text(value))
        for value, own in zip(values, parsed, strict=True)
    ]
    if not lists and (columns.several_labels or cells.are_joined_tags(set(texts))):
        is_null = (value is None and table.marks_unlabelled_by_minus_one for value in values)
        texts = [text or ("" if null else cells.NO_TAGS) for text, null in zip(texts, is_null, strict=True)]
    return Labels(texts, are_cells=True)


def _chosen(choices: Sequence[list[str] | None], are_tags: bool) -> Labels:
    """Return lists if any row has several names, and otherwise classes, where a row without one is unlabelled."""
    if are_tags or any(len(own) > 1 for own in choices if own):
        return Labels(["" if own is None else cells.tags_cell(own) for own in choices], are_cells=True)
    return Labels([cells.label_text(own[0]) if own else "" for own in choices], are_cells=False)


def _without_minus_one(values: list[Any]) -> list[Any]:
    """Return the values with None for -1, unless fractions or other negative numbers show that it is a number."""
    if any(isinstance(value, float) or (isinstance(value, int) and value < -1) for value in values):
        return values
    return [None if value == -1 else value for value in values]


def _with_lists_parsed(values: list[Any], origin: str) -> list[Any]:
    """Return the values with a list for each text that is one. `[a, b]` counts if most of the texts have brackets."""
    texts = {value: cells.label_text(value) for value in set(filter(lambda value: isinstance(value, str), values))}
    lists = {value: own for value, text in texts.items() if (own := cells.list_in(text)) is not None}
    for value in (value for value, text in texts.items() if _MARKS.fullmatch(text)):
        lists[value] = [int(mark in ("1", "True")) for mark in re.findall(r"\w+", value)]
    found = {value: _BARE_LIST.fullmatch(text) for value, text in texts.items() if value not in lists}
    bare = {value: match[1] for value, match in found.items() if match}
    if bare and len(bare) + len(lists) > len(texts) / 2:
        separator = cells.separator_of(bare.values(), origin)
        lists |= {value: cells.tags_in(inside, separator) for value, inside in bare.items()}
    return [lists.get(value, value.strip()) if isinstance(value, str) else value for value in values]


def _are_one_hot(lists: list[list[Any]], names: Sequence[object] | None) -> bool:
    widths = {len(row) for row in lists}
    if len(widths) != 1 or min(widths) < 2 or (names and widths != {len(names)}):
        return False
    if names and all(row == [0, 1] for row in lists):  # the numbers of two classes
        return False
    return all(value in (-1, 0, 1) for row in lists for value in row)


def _fault(value: Any, names: Sequence[object] | None, has_lists: bool) -> str:
    """Return why a value is no label, with the cure, or "" if it is one."""
    is_list = isinstance(value, list)
    if isinstance(value, str) and names is None:
        if cells.LIST_OPENING.match(value) and (has_lists or re.search(r"""['"‘“]|^.[\[{(]""", value)):
            return 'which starts like a list but is none. Write it like ["a", "b"], or without brackets.'
        return "which spans several lines. Close its quote, or remove the line break." if "\n" in value else ""
    for item in value if is_list else [value]:
        if isinstance(item, list | dict) or (is_list and isinstance(item, float)):
            return "which is not a label of a whole image. Give one name or number for each image, or a list of names."
        if names and item is not None and item not in (range(len(names)) if isinstance(item, int) else names):
            return f"but names only {len(names)} classes, such as {quoted(names[0])}. Correct it."
    return ""
