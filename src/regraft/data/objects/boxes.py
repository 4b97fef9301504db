"""A box from its numbers, and the check that a set of boxes is written in the convention that its format states."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regraft.core.errors import RegraftError
from regraft.data.objects.stated import CENTRE_AND_SIZE, CORNER_AND_SIZE, TWO_CORNERS, Shape

Box = tuple[float, float, float, float]  # x and y of the top left corner, width, height

_CORNERS = {  # each gives the two corners from the first and the second pair of numbers
    CORNER_AND_SIZE: lambda first, second: (first, first + second),
    TWO_CORNERS: lambda first, second: (first, second),
    CENTRE_AND_SIZE: lambda first, second: (first - second / 2, first + second / 2),
}
_SMALLEST_SIDE = 1e-2  # in pixels


class StatedBox(NamedTuple):
    """A shape in pixels, and whatever else can tell what its box's numbers mean."""

    shape: Shape
    image_size: tuple[int, int]
    mask_box: Box | None


def upright_box(stated: StatedBox) -> Box | None:
    """Return the smallest upright box around an object, clipped to its image, or None if nothing is left."""
    shape = stated.shape
    x, y, width, height = shape.box if len(shape.box) == 4 else stated.mask_box or (0, 0, 0, 0)
    if len(shape.box) > 4 or (shape.box and shape.convention == TWO_CORNERS):
        xs, ys = shape.box[::2], shape.box[1::2]
        x, y, width, height = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
    elif shape.box and shape.convention == CENTRE_AND_SIZE:
        x, y = x - width / 2, y - height / 2
    if shape.degrees and min(width, height) > 0:
        cos, sin = (abs(round(function(math.radians(shape.degrees)), 12)) for function in (math.cos, math.sin))
        hull_width, hull_height = width * cos + height * sin, width * sin + height * cos
        x, y, width, height = x + (width - hull_width) / 2, y + (height - hull_height) / 2, hull_width, hull_height
    left, right = max(0, x), min(stated.image_size[0], x + width)
    top, bottom = max(0, y), min(stated.image_size[1], y + height)
    return (left, top, right - left, bottom - top) if min(right - left, bottom - top) >= _SMALLEST_SIDE else None


def check_convention(stated: Sequence[StatedBox], origin: object) -> None:
    """Stop, naming the convention, if the boxes are not written as their format says."""
    for convention in _CORNERS:
        own = [box for box in stated if len(box.shape.box) == 4 and box.shape.convention == convention]
        if not own:
            continue
        boxes, subject = np.array([box.shape.box for box in own]), f"The boxes in {origin}"
        is_share = (np.abs(boxes) <= 1.001).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1) & (boxes % 1 > 0).any(axis=1)
        if is_share.mean() > 0.5:
            raise RegraftError(
                f"{subject} run from 0 to 1, as shares of the image (see {own[is_share.argmax()].shape.place}). "
                "Multiply each x and width by the image's width, and each y and height by its height."
            )
        other = _convention_by_masks(own, convention) or _convention_by_numbers(own, convention, subject)
        if other:
            raise RegraftError(
                f"{subject} are written as {other} (see {own[0].shape.place}), where this format has {convention}. "
                "Convert them, or export them again."
            )


def _corners(boxes: np.ndarray, convention: str) -> np.ndarray:
    return np.hstack(_CORNERS[convention](boxes[:, :2], boxes[:, 2:]))


def _convention_by_masks(stated: Sequence[StatedBox], convention: str) -> str | None:
    """Return the other convention under which most boxes fit their masks, if they do not under the stated one."""
    pairs = np.array([(box.shape.box, box.mask_box) for box in stated if box.mask_box])
    if len(pairs) <= len(stated) / 2:
        return None
    truth, tolerance = _corners(pairs[:, 1], CORNER_AND_SIZE), 1.5 + 0.1 * np.tile(pairs[:, 1, 2:], 2)
    fits = {name: (np.abs(_corners(pairs[:, 0], name) - truth) <= tolerance).all(axis=1) for name in _CORNERS}
    return next((name for name, own in fits.items() if (own & ~fits[convention]).mean() > 0.5), None)


def _convention_by_numbers(stated: Sequence[StatedBox], convention: str, subject: str) -> str | None:
    """Return the other convention that the order of the corners, the stated areas or the overhangs point to."""
    boxes, sizes = np.array([box.shape.box for box in stated]), np.array([box.image_size for box in stated])
    first, second = boxes[:, :2], boxes[:, 2:]
    if convention == TWO_CORNERS:
        return CORNER_AND_SIZE if _are_many((second - first).min(axis=1) < 0) else None
    if ((second > first) & (second <= sizes + 2)).all(axis=1).mean() < 0.98:
        return None
    areas = np.array([box.shape.area for box in stated])
    fits_size = np.isclose(second.prod(axis=1), areas, rtol=0.02)
    if (np.isclose((second - first).prod(axis=1), areas, rtol=0.02) & ~fits_size).mean() > 0.5:
        return TWO_CORNERS
    start, end = _CORNERS[convention](first, second)
    if not _are_many((np.maximum(-start, end - sizes) > 0.02 * sizes + 1).any(axis=1)):
        return None
    if fits_size.mean() > 0.5:  # but a converter may have worked out the areas from the wrong numbers
        raise RegraftError(
            f"{subject} often overhang their images, and would all fit as two corners. If they are corners, convert "
            f"them to {convention}. If not, clip them to their images."
        )
    return TWO_CORNERS


def _are_many(flags: np.ndarray) -> bool:
    return bool(flags.sum() >= 3 and flags.mean() >= 0.25)
