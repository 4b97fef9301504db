"""The box of a COCO annotation: its hull if it is rotated, and a check that it is written in COCO's convention."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import RegraftError
from regraft.core.progress import warn

Box = tuple[float, float, float, float]  # x and y of the top left corner, width, height

_COCO_BOX = "COCO's boxes are the x and y of the top left corner, then the width and the height, in pixels"
_OTHER_CONVENTIONS = {  # each gives the left, top, right and bottom of (boxes, 4)
    "two corners": lambda boxes: boxes,
    "a centre and a size": lambda boxes: np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]),
}


class StatedBox(NamedTuple):
    """A box's four numbers as written, and whatever else can tell what they mean."""

    numbers: Sequence[float]
    image_size: tuple[int, int]
    area: float  # NaN if it is not stated
    mask_box: Box | None


def rotation_of(annotation: Mapping[str, Any]) -> float:
    """Return the degrees by which a box is turned about its centre. CVAT keeps them among the attributes."""
    attributes = annotation.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    degrees = degrees or annotation.get("rotation") or 0
    try:
        return float(degrees)
    except (TypeError, ValueError):  # an attribute of the user's own, such as "left"
        return 0


def upright_box(numbers: Sequence[float], degrees: float, mask_box: Box | None) -> Box:
    """Return the smallest upright box around an object. Raise ValueError if the numbers do not make one."""
    if mask_box and (degrees or len(numbers) != 4):
        return mask_box
    if len(numbers) == 8:  # four corners
        xs, ys = numbers[::2], numbers[1::2]
        return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
    if len(numbers) != 4:
        raise ValueError(f"its box has {len(numbers)} numbers")
    x, y, width, height = numbers
    if not degrees or min(width, height) <= 0:
        return x, y, width, height
    cos, sin = (abs(round(function(math.radians(degrees)), 12)) for function in (math.cos, math.sin))
    hull_width, hull_height = width * cos + height * sin, width * sin + height * cos
    return x + (width - hull_width) / 2, y + (height - hull_height) / 2, hull_width, hull_height


def check_convention(stated: Sequence[StatedBox], origin: object) -> None:
    """Stop, naming the convention, if a file's boxes are not written as COCO's are."""
    if sum(len(box.numbers) == 5 and not box.mask_box for box in stated) > len(stated) / 2:
        raise RegraftError(
            f"The boxes in {origin} have five numbers, and tools disagree on what those mean. {_COCO_BOX}. "
            'Keep those four, and give any angle in degrees as "attributes": {"rotation": 30}.'
        )
    stated = [box for box in stated if len(box.numbers) == 4 and all(map(math.isfinite, box.numbers))]
    if not stated:
        return
    boxes = np.array([box.numbers for box in stated])
    is_share = (np.abs(boxes) <= 1.001).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1) & (boxes % 1 > 0).any(axis=1)
    if is_share.mean() > 0.5:
        raise RegraftError(
            f"The boxes in {origin} run from 0 to 1, as shares of the image. {_COCO_BOX}. "
            "Multiply each x and width by the image's width, and each y and height by its height."
        )
    has_mask = np.array([box.mask_box is not None for box in stated])
    if has_mask.mean() > 0.5:
        convention = _convention_by_masks(boxes[has_mask], np.array([box.mask_box for box in stated if box.mask_box]))
    else:
        convention = "two corners" if _are_corners(boxes, stated, origin) else None
    if convention:
        raise RegraftError(
            f"The boxes in {origin} are written as {convention}. {_COCO_BOX}. Convert them, or export them again."
        )


def _corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _convention_by_masks(boxes: np.ndarray, mask_boxes: np.ndarray) -> str | None:
    """Return the other convention under which most boxes fit their masks, if they do not under COCO's."""

    def fit(corners: np.ndarray) -> np.ndarray:
        tolerance = 1.5 + 0.1 * np.tile(mask_boxes[:, 2:], 2)
        return (np.abs(corners - _corners(mask_boxes)) <= tolerance).all(axis=1)

    misfits = ~fit(_corners(boxes))
    return next((name for name, read in _OTHER_CONVENTIONS.items() if (fit(read(boxes)) & misfits).mean() > 0.5), None)


def _are_corners(boxes: np.ndarray, stated: Sequence[StatedBox], origin: object) -> bool:
    """Return whether the boxes are two corners, going by their stated areas, or else by how they overhang."""
    first, second = boxes[:, :2], boxes[:, 2:]
    sizes, areas = np.array([box.image_size for box in stated]), np.array([box.area for box in stated])
    if ((second > first) & (second <= sizes + 2)).all(axis=1).mean() < 0.98:
        return False
    fits_coco = np.isclose(second.prod(axis=1), areas, rtol=0.02)
    fits_corners = np.isclose((second - first).prod(axis=1), areas, rtol=0.02)
    if (fits_corners & ~fits_coco).mean() > 0.5:
        return True
    overhangs = (first + second > sizes * 1.02 + 1).any(axis=1)
    if overhangs.sum() < 3 or overhangs.mean() < 0.25:
        return False
    if fits_coco.mean() > 0.5:  # but a converter may have worked out the areas from the wrong numbers
        warn(f"Many boxes in {origin} overhang their images, and are clipped. Check that they are not two corners.")
        return False
    return True
