"""Numbers as people and spreadsheets write them: with either decimal mark, thousands separators and one unit."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.core.errors import RegraftError, quoted
from regraft.core.text import HALF_WIDTH
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.tables.columns import Columns
from regraft.tasks.labels import LabelReader

_LARGEST_VALUE = 1e30  # models compute in float32
_FEWEST_WHOLE_NUMBERS = 4  # that occur once; fewer are classes
_MISSING = re.compile(r"n/?a|n\.a\.|nan|none|null|[-–—?]|#[\w/]+[!?]?", re.IGNORECASE)  # the last: a formula's error
_WITH_UNIT = re.compile(
    r"(?P<sign>[+-]?)(?P<currency>[A-Z]{0,2}[$€£¥₹] ?|[A-Z]{3} |)"
    r"(?P<digits>[+-]?[\d.,]+(?:[ '’][\d.,]+)*(?:[eE][+-]?\d+)?) ?"
    r"(?P<unit>(?:(?:[^\W\d_]|[%‰°$€£¥₹])\D{0,12}[23]?)?)"
)
_OTHER_MEASURE = re.compile(r"[<>~≈]? ?\d[\d.,]*(?: ?[:/–-] ?\d[\d.,]*)*")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED = r"[+-]?[1-9]\d{{0,2}}({0}\d{{3}})+({1}\d*)?"  # with this thousands separator and this decimal mark


class NumberLabels(LabelReader):
    def columns(self, named: Columns) -> Columns:
        return replace(named, holds_numbers=True)

    def suits(self, train: ImageSet) -> bool:
        """Return whether most labels are numbers that occur once, and some have fractions. Whole ones stop."""
        single = _single_numbers(train) if train.cells else []
        if single and any(not number.is_integer() for reading in _readings(train) for number in reading.values()):
            return True
        if len(single) >= _FEWEST_WHOLE_NUMBERS:
            raise RegraftError(
                f"The labels in {train.origin} are whole numbers, such as {quoted(single[0])}, and most occur once. "
                "Add --task regression to predict a number, or --task classification if each is a class."
            )
        counts = train.label_counts() if train.cells else {}
        others = [cell for cell, count in counts.items() if count == 1 and _OTHER_MEASURE.fullmatch(cell)]
        if len(others) >= max(_FEWEST_WHOLE_NUMBERS, len(counts) / 2):
            raise RegraftError(
                f"The labels in {train.origin} look like times, fractions or ranges, such as {quoted(others[0])}, and "
                "most occur once. Write each as one number, or add --task classification if each is a class."
            )
        return False

    def for_training(self, images: ImageSet) -> ImageSet:
        images = _with_numbers(images)
        if len(images.classes) < 2:
            raise RegraftError(f"Every image in {images.origin} has the value {images.classes[0]}. Add some others.")
        return images

    def for_scoring(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        return _with_numbers(images)

    def for_updating(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        return _with_numbers(images)

    def class_counts(self, images: ImageSet) -> dict[str, int]:
        return {}


def are_numbers(images: ImageSet) -> bool:
    """Return whether the commas and spaces in these labels belong to numbers, and so part no tags."""
    return bool(_single_numbers(images)) or (images.has_semicolons and all(map(_is_number, images.classes)))


def _single_numbers(images: ImageSet) -> list[str]:
    """Return the labels that are numbers and occur once, if most labels are such."""
    counts = {cell: count for cell, count in images.label_counts().items() if not _MISSING.fullmatch(cell)}
    single = [cell for cell, count in counts.items() if count == 1 and _is_number(cell)]
    return single if len(single) > len(counts) / 2 else []


def _is_number(cell: str) -> bool:
    found = _WITH_UNIT.fullmatch(cell.translate(HALF_WIDTH))
    return found is not None and any(_number_in(found["digits"], mark) is not None for mark in ".,")


def _readings(images: ImageSet) -> list[dict[str, float]]:
    """Return the number in each cell that has the column's unit, under each decimal mark that fits most cells."""
    cells = sorted(images.cells or images.classes)
    matches = {cell: found for cell in cells if (found := _WITH_UNIT.fullmatch(cell.translate(HALF_WIDTH)))}
    units = {cell: (found["currency"].strip() + found["unit"]).lower() for cell, found in matches.items()}
    usual = Counter(units.values()).most_common(1)
    digits = {cell: found["sign"] + found["digits"] for cell, found in matches.items() if units[cell] == usual[0][0]}
    marks = ".," if images.has_semicolons or any("," in own for own in digits.values()) else "."
    readings = [
        {cell: number for cell, own in digits.items() if (number := _number_in(own, mark)) is not None}
        for mark in marks
    ]
    return [reading for reading in readings if len(reading) == max(map(len, readings))]


def _number_in(digits: str, decimal_mark: str) -> float | None:
    thousands = "[ '’.]" if decimal_mark == "," else "[ '’,]"
    if re.fullmatch(_GROUPED.format(thousands, re.escape(decimal_mark)), digits):
        digits = re.sub(thousands, "", digits)
    elif decimal_mark == "," and "." in digits:
        return None
    digits = digits.replace(decimal_mark, ".")
    return float(digits) if _PLAIN.fullmatch(digits) and math.isfinite(float(digits)) else None


def _with_numbers(images: ImageSet) -> ImageSet:
    """Return the images that have a number, each spelt as Python does. Text that is no number stops the command."""
    images = images.labelled()
    readings = _readings(images)
    numbers = readings[0]
    for label, cell in enumerate(images.classes):
        number = numbers.get(cell)
        if number is None and _MISSING.fullmatch(cell):
            continue
        if number is None or abs(number) > _LARGEST_VALUE:
            like = f" like {quoted(next(iter(numbers)))}" if numbers else ""
            problem = f"is not a number{like if number is None else f' below {_LARGEST_VALUE:g}'}"
            cure = "Write every number in the same way and unit, or leave the cell empty"
        elif number != (other := readings[-1].get(cell, number)):
            problem = f"could be {number:g} or {other:g}"
            cure = "Remove the separators of thousands, or if this is a fraction, add a 0 at its end"
        else:
            continue
        name = images.items[int((images.labels == label).argmax())].name
        raise RegraftError(f"The row of {name} has the label {quoted(cell)}, which {problem}. {cure}.")
    missing = np.array([cell not in numbers for cell in images.classes])[images.labels]
    if missing.all():
        raise RegraftError(f"No image in {images.origin} has a number. Check the label column.")
    skipped = [
        Skipped(images.items[row].name, f"its label is {quoted(images.classes[images.labels[row]])}")
        for row in np.flatnonzero(missing).tolist()
    ]
    spelt = images.relabelled([repr(numbers[cell]) if cell in numbers else "" for cell in images.classes]).as_cells()
    return replace(spelt.subset(np.flatnonzero(~missing)), skipped=(*images.skipped, *skipped))
