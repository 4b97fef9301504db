"""Annotations as their files state them. Every format is parsed into this form, which `scenes` then checks."""

import json
import math
import mmap
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.core.files import read_text
from regraft.data.image_set import Skipped

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)  # from JSON of another structure
CORNER_AND_SIZE, TWO_CORNERS, CENTRE_AND_SIZE = "a corner and a size", "two corners", "a centre and a size"


class Shape(NamedTuple):
    """One object, as it is written."""

    place: str  # such as "line 3 of a.txt"
    label: str
    box: Sequence[float] = ()  # four numbers in `convention`, the x and y of three or more points, or nothing
    convention: str = CORNER_AND_SIZE
    outline: Any = None  # polygons or run lengths, as in COCO
    in_shares: bool = False  # the box and the polygons run from 0 to 1, and do not count pixels
    degrees: float = 0  # by which the box is turned about its centre
    area: float = math.nan
    is_crowd: bool = False
    fault: str = ""  # why it is no object, and is skipped


class StatedImage(NamedTuple):
    path: str
    shapes: Sequence[Shape] = ()
    size: tuple[float, float] = (0, 0)  # width and height, or 0 where one is not stated
    id: Any = None
    group: str = ""


class StatedSplit(NamedTuple):
    layout: str  # the name of the format
    origin: object
    images: Sequence[StatedImage]
    skipped: Sequence[Skipped] = ()
    category_ids: Mapping[str, Any] = {}  # by class name, if the format has ids
    unused: Sequence[str] = ()


StatedSplits = dict[str, StatedSplit]


def with_skipped(splits: StatedSplits, skipped: Sequence[Skipped]) -> StatedSplits:
    """Return the splits with what belongs to none of them listed under the training split, or else the first."""
    name = "train" if "train" in splits else next(iter(splits))
    return splits | {name: splits[name]._replace(skipped=[*skipped, *splits[name].skipped])}


def check_first_number(used: Collection[int], named: Collection[int], origin: object) -> None:
    """Stop if the objects count their classes from 1 and the names count from 0, or the other way round."""
    if not used or not named or set(used) <= set(named):
        return
    for shift, unused, unnamed in ((1, min(named), max(used)), (-1, max(named), min(used))):
        if unused not in used and {number - shift for number in used} <= set(named):
            raise RegraftError(
                f"The class numbers seem to start at {min(named) + shift}, and the names in {origin} at {min(named)}: "
                f"{unused} is never used, and {unnamed} has no name. Number the names from {min(named) + shift}, or "
                f"{'lower' if shift > 0 else 'raise'} each object's number by 1. If a name is missing, add it."
            )


def number_in(text: Any, place: str) -> float:
    """Return a coordinate, or stop and show what stands in its place."""
    try:
        number = float(text)
    except MALFORMED:
        number = math.nan
    if not math.isfinite(number):
        cure = "Write a point for its comma" if "," in str(text) else "Correct it"
        raise RegraftError(f"In {place}, {quoted(text or '')} stands where a number belongs. {cure}.")
    return number


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, limits.COCO_BYTES, "JSON"))
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{path} is not valid JSON ({error}). Export it again.") from None


def contains(path: str | Path, pattern: bytes, within: int = limits.COCO_BYTES.most) -> bool:
    """Return whether the pattern occurs in a file's first bytes. This tells a format without parsing the file."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return re.compile(pattern).search(content, 0, within) is not None
    except (OSError, ValueError):  # an empty file cannot be mapped
        return False
