"""Labels as cell text, which is how every reader delivers them. What a cell means is left to the task.

An empty cell is an unlabelled image. Several labels are one JSON list, such as `["a", "b"]`.
"""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from regraft.core.errors import RegraftError
from regraft.core.text import canonical, natural_order, plain_spaces

NO_TAGS = "[]"
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "": False}
TAG_SEPARATOR = "[;|]"  # a regular expression


def label_text(text: str) -> str:
    """Return the one spelling under which a label is kept: accents composed, and every kind of space a space."""
    return plain_spaces(canonical(text).strip("\0"))


def tags_cell(tags: Iterable[str]) -> str:
    """Return the cell for these tags. It is the same whatever their order, and however often each is given.

    >>> tags_cell(["b", "a", "b"])
    '["a", "b"]'
    """
    distinct = {label_text(tag) for tag in tags} - {""}
    return json.dumps(sorted(distinct, key=natural_order), ensure_ascii=False)


def tags_in(cell: str) -> list[str]:
    """Return the tags of a cell that lists them, or that joins them with semicolons or bars."""
    tags = listed_tags(cell)
    return re.split(TAG_SEPARATOR, cell) if tags is None else tags


def listed_tags(cell: str) -> list[str] | None:
    """Return the tags of a cell that holds a list, or None for any other cell.

    The list may be JSON, Python's own spelling as pandas writes it, or Label Studio's `{"choices": [...]}`.

    >>> listed_tags('["a", "b"]'), listed_tags("a;b")
    (['a', 'b'], None)
    """
    if not (cell.startswith(("[", "{")) and cell.endswith(("]", "}"))):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell)
            tags = value.get("choices") if isinstance(value, dict) else value
            if isinstance(tags, list) and all(isinstance(tag, str | int | float) for tag in tags):
                return [cell_text(tag) for tag in tags]
    return None


def plain_value(value: Any) -> Any:
    """Return a value of NumPy, torch, pandas or polars as Python's own, with None for every kind of missing value."""
    if value is None or isinstance(value, str):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif hasattr(value, "to_list"):
        value = value.to_list()
    if isinstance(value, dict) and "choices" in value:
        value = value["choices"]
    if isinstance(value, list | tuple | set | frozenset):
        return [plain_value(each) for each in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # pandas and Excel keep integers as floats
    return None if value != value else value


def cell_text(value: Any) -> str:
    """Return one value as text, with every digit of a number, and "" for a missing value."""
    value = plain_value(value)
    return "" if value is None else str(value)


def yes_or_no(value: Any) -> bool | None:
    """Return what a cell such as 1, 0, TRUE or an empty one says, or None if it says neither."""
    text = cell_text(value).strip().casefold()
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return _WORDS.get(text)


def one_hot_cells(rows: Iterable[Iterable[Any]], names: Sequence[str], several_labels: bool) -> list[str]:
    """Return a cell for each row of 0s and 1s: lists if any row has several 1s, and otherwise class names."""
    marked = [[name for name, value in zip(names, row, strict=True) if yes_or_no(value)] for row in rows]
    if several_labels or any(len(tags) > 1 for tags in marked):
        return [tags_cell(tags) for tags in marked]
    return [label_text(tags[0]) if tags else "" for tags in marked]


def label_cells(
    values: Iterable[Any], origin: object, class_names: Sequence[object] | None = None, several_labels: bool = False
) -> list[str]:
    """Return a cell for each value of a label column. If any value is a list, every labelled cell is one.

    With `class_names`, an integer is an index into them.
    """
    labels = [plain_value(value) for value in values]
    lists = [label for label in labels if isinstance(label, list)]
    if _is_one_hot(lists, class_names) and all(label is None or isinstance(label, list) for label in labels):
        names = [str(name) for name in class_names or range(len(lists[0]))]
        cells = iter(one_hot_cells(lists, names, several_labels))
        return ["" if label is None else next(cells) for label in labels]
    texts = [_cell(label, class_names, origin) for label in labels]
    spellings = {text: label_text(text) for text in set(texts)}
    tags = {text: listed_tags(spelling) for text, spelling in spellings.items()}
    if any(own is not None for own in tags.values()):
        for text, own in tags.items():
            if spellings[text]:
                spellings[text] = tags_cell([text] if own is None else own)
    return [spellings[text] for text in texts]


def without_minus_one(values: Iterable[Any]) -> list[Any]:
    """Return the values with None for -1, which marks an unlabelled image among class numbers.

    Beside fractions or other negative numbers, -1 is a number like the rest, and stays.
    """
    labels = [plain_value(value) for value in values]
    if any(isinstance(label, float) or (isinstance(label, int) and label < -1) for label in labels):
        return labels
    return [None if label == -1 else label for label in labels]


def _is_one_hot(lists: list[list[Any]], class_names: Sequence[object] | None) -> bool:
    widths = {len(row) for row in lists}
    if len(widths) != 1 or min(widths) < 2 or (class_names and widths != {len(class_names)}):
        return False
    if class_names and all(row == [0, 1] for row in lists):  # the numbers of two classes
        return False
    return all(value in (0, 1) for row in lists for value in row)


def _cell(label: Any, class_names: Sequence[object] | None, origin: object) -> str:
    if isinstance(label, dict) or (isinstance(label, list) and any(isinstance(tag, list | dict) for tag in label)):
        raise RegraftError(
            f"{origin} holds the label {str(label)[:60]}. Give one name or number for each image, or a list of names."
        )
    if isinstance(label, list):
        return tags_cell(_cell(tag, class_names, origin) for tag in label)
    if class_names is None or not isinstance(label, int):
        return cell_text(label)
    if label == -1:
        return ""
    if not 0 <= label < len(class_names):
        raise RegraftError(f"{origin} holds the label {label}, but names only {len(class_names)} classes. Correct it.")
    return str(class_names[label])
