"""Masks in COCO's three forms: polygons, and run-length encoding (RLE) as numbers or as text."""

from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

RLE = dict[str, Any]
Outline = list[list[float]] | RLE
_FURTHEST = 2  # in sides of the image: the rasteriser's memory grows with a polygon's length


def checked_outline(segmentation: Any, width: int, height: int) -> Outline:
    """Return a COCO segmentation without its polygons of under three points.

    Raise ValueError for a damaged one, which could crash the C code of pycocotools.
    """
    if isinstance(segmentation, dict):
        runs = segmentation["counts"]
        runs = _runs_in(runs) if isinstance(runs, str) else [int(run) for run in runs]
        if list(segmentation["size"]) != [height, width] or min(runs) < 0 or sum(runs) != width * height:
            raise ValueError("its mask has another size than its image")
        return _as_text(_coco_mask().frPyObjects({"size": [height, width], "counts": runs}, height, width))
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    points = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
    if not all(np.isfinite(each).all() for each in points):
        raise ValueError("its polygon holds a point that is no number")
    reach = _FURTHEST * max(width, height)
    return [each.clip(-reach, reach).ravel().tolist() for each in points if len(each) >= 3]


def _runs_in(text: str) -> list[int]:
    """Return the run lengths in COCO's compressed text.

    A character holds five bits of a signed number, low bits first, and a sixth that says whether more follow. From the
    fourth run on, the number is the difference from the run two before.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value |= (bits & 31) << shift
        shift += 5
        if not 0 <= bits < 64 or shift > 60:
            raise ValueError("its mask is damaged")
        if not bits & 32:
            value -= (bits & 16) << (shift - 4)  # the highest bit is the sign
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def box_outline(x: float, y: float, width: float, height: float) -> Outline:
    """Return a box as a polygon."""
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def as_rle(outline: Outline, width: int, height: int) -> RLE:
    """Return polygons as one mask of an image of that size."""
    if isinstance(outline, dict):
        return outline
    return _as_text(_coco_mask().merge(_coco_mask().frPyObjects(outline, height, width)))


def encoded(mask: np.ndarray) -> RLE:
    """Return a (height, width) mask of 0 and 1 as compressed run lengths."""
    return _as_text(_coco_mask().encode(np.asfortranarray(mask, np.uint8)))


def pasted(chances: np.ndarray, corners: np.ndarray, zoom: np.ndarray, size: tuple[int, int], offset: float = 0) -> RLE:
    """Return the mask of an image of `size`, from a grid of probabilities between a box's two corners.

    `corners` is (2, 2), in the pixels of the network's input. `zoom` takes those to the image's, for x and for y.
    The grid lies `offset` pixels below and to the right of the box.
    torchvision's own pasting rounds the box outwards to whole pixels, which spoils the masks of small objects.
    """
    mask = np.zeros(size[::-1], np.uint8, order="F")
    (left, top), (right, bottom) = np.ceil(corners * zoom - 0.5).clip(0, size).astype(int)
    start, end = (corners + offset) * zoom
    across = _cell_weights(np.arange(left, right), start[0], end[0], chances.shape[1])
    down = _cell_weights(np.arange(top, bottom), start[1], end[1], chances.shape[0])
    mask[top:bottom, left:right] = (across @ chances.T @ down.T > 0.5).T  # in the mask's own order in memory
    return encoded(mask)


def _cell_weights(pixels: np.ndarray, start: float, end: float, cells: int) -> np.ndarray:
    """Return (pixels, cells) weights for linear interpolation along one side. The outer cells extend outwards."""
    places = ((pixels + 0.5 - start) / (end - start) * cells - 0.5).clip(0, cells - 1)
    return np.maximum(0, 1 - abs(places[:, None] - np.arange(cells))).astype(np.float32)


def decoded(rle: RLE) -> np.ndarray:
    """Return the mask as a (height, width) array of 0 and 1."""
    runs = _runs_in(rle["counts"])
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(rle["size"][::-1]).T


def area(rle: RLE) -> int:
    """Return the number of pixels in a mask."""
    return int(_coco_mask().area(rle))


def bounding_box(rle: RLE) -> tuple[float, float, float, float]:
    """Return the x, y, width and height of the smallest box around a mask."""
    x, y, width, height = _coco_mask().toBbox(rle).tolist()
    return x, y, width, height


def _coco_mask() -> ModuleType:
    """Import pycocotools at its first use. Cluster images often lack it, and whole images need none of it."""
    return import_module("pycocotools.mask")


def _as_text(rle: Any) -> RLE:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}
