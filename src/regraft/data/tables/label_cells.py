"""The grammar of a cell of labels. An empty cell is an unlabelled image, and any other is one of these:

- a list as a program prints it: quoted names or numbers between brackets, parted by commas or spaces;
- tags joined by the one separator of their column;
- a name or a number.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from regraft.core.errors import RegraftError, quoted
from regraft.core.text import HALF_WIDTH, canonical, natural_order, plain_spaces

NO_TAGS = "[]"
TAG_SEPARATOR = "[;|]"  # a regular expression
LIST_OPENING = re.compile(r"""[\[{]|c?\(\s*['"]|(array|tensor|frozenset)\(""")
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "": False}
_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[+-]?\d++(?:\.\d*+)?(?:e[+-]?\d+)?"""
_ITEM = rf"np\.\w+\(({_LITERAL})\)|u?({_LITERAL})"
_ITEMS = rf"\s*(?:(?:{_ITEM})(?:\s*,\s*|\s+|(?=[\])}}])))*"
_LIST = re.compile(rf"\[{_ITEMS}\]|\{{{_ITEMS}\}}|(?:c|set|(?!\([^,'\"]+\)))\({_ITEMS}\)")  # (1) is no list
_PLAIN_LIST = re.compile(r'\["[^"\\]*"(?:, "[^"\\]*")*\]')
_WRAPPED = re.compile(r"""(?:array|tensor|frozenset)\((.*[\]}])(?:, \w+=[^()]*)?\)|\{['"]choices['"]: ?(.*)\}""")


@lru_cache(maxsize=100_000)
def label_text(text: str) -> str:
    """Return the text of a label with its accents composed, and every kind of space a space."""
    return plain_spaces(canonical(text).strip("\0"))


def tags_cell(tags: Iterable[str]) -> str:
    """Return the cell for these tags. It is the same whatever their order, and however often each is given.

    >>> tags_cell(["b", "a", "b"])
    '["a", "b"]'
    """
    distinct = {label_text(tag) for tag in tags} - {""}
    return json.dumps(sorted(distinct, key=natural_order), ensure_ascii=False)


def written_tags(tags: Sequence[str], known: Collection[str]) -> str:
    """Return some of the `known` tags as a cell for people, such that a column of these cells reads back the same.

    >>> written_tags(["a", "b"], ["a", "b"]), written_tags(["a b"], ["a b", "b"]), written_tags(["a"], ["a", "b;c"])
    ('a;b', 'a b;', '["a"]')
    """
    if any(re.search(r"[;|\[{]|^\w*\(", tag) for tag in known):
        return tags_cell(tags)
    could_be_cut = len(tags) == 1 and ("," in tags[0] or (" " in tags[0] and recurrence(known, " ") > 0))
    return ";".join(tags) + (";" if could_be_cut else "")


def list_in(cell: str) -> list[Any] | None:
    """Return the names and numbers of a cell that is wholly a list, or None for any other cell.

    >>> [list_in(cell) for cell in ('["a", "b"]', "['a' 'b']", "array([0., 2.])", "('a',)", "['a'")]
    [['a', 'b'], ['a', 'b'], [0, 2], ['a'], None]
    """
    if _PLAIN_LIST.fullmatch(cell):  # as `tags_cell` writes most, and much quicker to read
        return cell[2:-2].split('", "')
    if wrapped := _WRAPPED.fullmatch(cell):
        cell = wrapped[1] or wrapped[2]
    if _LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError):
            literals = (found[1] or found[2] for found in re.finditer(_ITEM, cell))
            return [plain_value(json.loads(own) if own[0] == '"' else ast.literal_eval(own)) for own in literals]
    return None


def listed_tags(cell: str) -> list[str] | None:
    """Return the same as text."""
    items = list_in(cell)
    return None if items is None else [label_text(str(item)) for item in items]


def tags_in(cell: str, separator: str = TAG_SEPARATOR) -> list[str]:
    """Return the tags of a cell that lists them, or that joins them with the separator, a regular expression."""
    tags = listed_tags(cell)
    return [tag for tag in (map(str.strip, re.split(separator, cell)) if tags is None else tags) if tag]


def recurrence(cells: Iterable[str], separator: str) -> float:
    """Return the share of the parts of joined cells that also occur alone or in another combination."""
    combinations = {frozenset(tags_in(cell.lower(), separator)) for cell in cells}
    uses = Counter(part for own in combinations for part in own)
    recurs = [uses[part] > 1 for own in combinations if len(own) > 1 for part in own]
    return sum(recurs) / max(1, len(recurs))


def are_joined_tags(cells: Collection[str]) -> bool:
    """Return whether cells with ; or | can only be tags. Paths through a tree, such as animal|cat, may be classes."""
    if not any(re.search(TAG_SEPARATOR, cell) for cell in cells):
        return False
    paths = [own for cell in cells if (own := tags_in(cell))]
    uses = Counter(part for own in paths for part in own)
    return recurrence(cells, TAG_SEPARATOR) >= 0.5 and not all(len(own) > 1 and uses[own[-1]] == 1 for own in paths)


def separator_of(cells: Collection[str], origin: object, known: Collection[str] = ()) -> str:
    """Return the one separator of a column of tags, as a regular expression. `known` tags are never cut in two.

    It is a semicolon or a bar. Failing those and lists, it is a comma, or else a space if the words recur.
    """
    plain = sorted(cell for cell in cells if cell not in known and list_in(cell) is None)
    fewer, more = sorted(([cell for cell in plain if mark in cell] for mark in ";|"), key=len)
    elsewhere = {tag for cell in {*cells, *known} - set(fewer) for tag in tags_in(cell)} if fewer else set()
    for cell in fewer:
        if not elsewhere.issuperset(tags_in(cell)):
            raise RegraftError(
                f"{origin} has both ; and | among its tags, as in {quoted(cell)} and {quoted(more[-1])}. "
                'Part them all with the same, or write lists such as ["a|b", "c"].'
            )
    if not more and not any(map(list_in, cells)):
        if any("," in cell for cell in plain) and not any("," in tag for tag in known):
            return ","
        if recurrence([*plain, *known], " ") and not any(" " in tag for tag in known):
            return " "
    return TAG_SEPARATOR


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


def mark_in(text: str) -> float | None:
    """Return the number that a cell such as 1, -1,0, TRUE or an empty one stands for, or None for other text."""
    text = text.strip().casefold().translate(HALF_WIDTH)
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return _WORDS.get(text)
