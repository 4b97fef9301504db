"""Numbers as people and spreadsheets write them in a label column."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.core.errors import RegraftError
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.tables.columns import Columns
from regraft.tasks.labels import LabelReader, label_counts

_ASCII_FORMS = str.maketrans("−０１２３４５６７８９．，＋－", "-0123456789.,+-")
_LARGEST_VALUE = 1e30  # models compute in float32
_MISSING = re.compile(r"n/?a|nan|none|null|[-–?]|#[\w/]+[!?]?", re.IGNORECASE)  # the last is a spreadsheet's error
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED = r"[+-]?[1-9]\d{{0,2}}({0}\d{{3}})+({1}\d*)?"  # with this thousands separator and this decimal mark


class NumberLabels(LabelReader):
    def columns(self, named: Columns) -> Columns:
        return replace(named, holds_numbers=True)

    def suits(self, train: ImageSet) -> bool:
        """Return whether most labels are numbers that occur once, and some have fractions."""
        mark = decimal_marks(train.classes)[-1]
        counts = {
            number: count
            for cell, count in label_counts(train).items()
            if (number := number_in(cell, mark)) is not None
        }
        has_fractions = not all(number.is_integer() for number in counts)
        return has_fractions and sum(count == 1 for count in counts.values()) > len(train.classes) / 2

    def for_training(self, images: ImageSet) -> ImageSet:
        images = _with_numbers(images)
        if len(images.classes) < 2:
            raise RegraftError(f"Every image in {images.origin} has the value {images.classes[0]}. Add some others.")
        return images

    def for_scoring(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        return _with_numbers(images)

    def class_counts(self, images: ImageSet) -> dict[str, int]:
        return {}


def number_in(cell: str, decimal_mark: str) -> float | None:
    """Return the number that a cell holds if its decimal mark is this one, or None.

    >>> number_in("1.234,5", ","), number_in("1,234.5", "."), number_in("−2,5", ","), number_in("2,5", ".")
    (1234.5, 1234.5, -2.5, None)
    """
    cell = cell.translate(_ASCII_FORMS)
    thousands = "[ '’.]" if decimal_mark == "," else "[ '’,]"
    if re.fullmatch(_GROUPED.format(thousands, re.escape(decimal_mark)), cell):
        cell = re.sub(thousands, "", cell)
    elif decimal_mark == "," and "." in cell:
        return None
    cell = cell.replace(",", ".") if decimal_mark == "," else cell
    return float(cell) if _PLAIN.fullmatch(cell) and math.isfinite(float(cell)) else None


def decimal_marks(cells: Sequence[str]) -> list[str]:
    """Return the decimal marks under which most of a column's cells are numbers. Two means that it is ambiguous.

    >>> decimal_marks(["1,5", "2"]), decimal_marks(["1.500", "2"]), decimal_marks(["1,500", "2"])
    ([','], ['.'], ['.', ','])
    """
    if not any("," in cell for cell in cells):
        return ["."]
    counts = {mark: sum(number_in(cell, mark) is not None for cell in cells) for mark in ".,"}
    return [mark for mark, count in counts.items() if count == max(counts.values())]


def _with_numbers(images: ImageSet) -> ImageSet:
    """Return the images that have a number, each spelt as Python does. Text that is no number stops the command."""
    images = images.labelled()
    marks = decimal_marks(images.classes)
    numbers = [number_in(cell, marks[0]) for cell in images.classes]
    for label, (cell, number) in enumerate(zip(images.classes, numbers, strict=True)):
        if _MISSING.fullmatch(cell):
            continue
        if number is None or abs(number) > _LARGEST_VALUE:
            problem = f"which is not a number{'' if number is None else f' below {_LARGEST_VALUE:g}'}"
            cure = "Write the number alone, or leave the cell empty"
        elif number != (other := number_in(cell, marks[-1])):
            problem, cure = (
                f"which could be {number:g} or {other:g}",
                "Write the numbers with a decimal point, and no commas",
            )
        else:
            continue
        name = images.items[int((images.labels == label).argmax())].name
        raise RegraftError(f"The row of {name} has the label '{cell}', {problem}. {cure}.")
    missing = np.array([number is None for number in numbers])[images.labels]
    if missing.all():
        raise RegraftError(f"No image in {images.origin} has a number. Check the label column.")
    skipped = [
        Skipped(images.items[row].name, f"its label is '{images.classes[images.labels[row]]}'")
        for row in np.flatnonzero(missing).tolist()
    ]
    spelt = images.relabelled(["" if number is None else repr(number) for number in numbers])
    return replace(spelt.subset(np.flatnonzero(~missing)), skipped=(*images.skipped, *skipped))
