"""Masks in COCO's three forms: polygons, and run lengths as numbers or as text."""

from typing import Any

import numpy as np

from regraft.base.extras import require_extra

require_extra("detect")

from pycocotools import mask as coco_mask  # noqa: E402

RLE = dict[str, Any]
Outline = list[list[float]] | RLE
_FURTHEST = 2  # in sides of the image: the rasteriser's memory grows with a polygon's length
_TARGET_OFFSET = 0.5  # torchvision cuts the masks that it trains on half a pixel below and to the right of their boxes


def checked_outline(segmentation: Any, width: int, height: int) -> Outline:
    """Without polygons of under three points. Raises ValueError for what the C library must not be given."""
    if isinstance(segmentation, dict):
        runs = segmentation["counts"]
        runs = _runs_in(runs) if isinstance(runs, str) else [int(run) for run in runs]
        if list(segmentation["size"]) != [height, width] or min(runs) < 0 or sum(runs) != width * height:
            raise ValueError("its mask has another size than its image")
        return _as_text(coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width))
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    points = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
    if not all(np.isfinite(each).all() for each in points):
        raise ValueError("its polygon holds a point that is no number")
    reach = _FURTHEST * max(width, height)
    return [each.clip(-reach, reach).ravel().tolist() for each in points if len(each) >= 3]


def _runs_in(text: str) -> list[int]:
    """Five bits a character, low ones first; from the fourth on, a run is told relative to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if not 0 <= bits < 64 or shift > 60:
            raise ValueError("its mask is damaged")
        if not bits & 32:
            value -= (bits & 16) << shift - 4
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def box_outline(x: float, y: float, width: float, height: float) -> Outline:
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def as_rle(outline: Outline, width: int, height: int) -> RLE:
    if isinstance(outline, dict):
        return outline
    return _as_text(coco_mask.merge(coco_mask.frPyObjects(outline, height, width)))


def encoded(mask: np.ndarray) -> RLE:
    return _as_text(coco_mask.encode(np.asfortranarray(mask, np.uint8)))


def pasted(chances: np.ndarray, corners: np.ndarray, zoom: np.ndarray, size: tuple[int, int]) -> RLE:
    """A grid of probabilities between a box's two corners, as a mask of the image that is `zoom` times as large.

    torchvision's own pasting rounds the box outwards to whole pixels, which spoils the masks of small objects.
    """
    mask = np.zeros(size[::-1], np.uint8, order="F")
    (left, top), (right, bottom) = np.ceil(corners * zoom - 0.5).clip(0, size).astype(int)
    start, end = (corners + _TARGET_OFFSET) * zoom
    across = _cell_weights(np.arange(left, right), start[0], end[0], chances.shape[1])
    down = _cell_weights(np.arange(top, bottom), start[1], end[1], chances.shape[0])
    mask[top:bottom, left:right] = (across @ chances.T @ down.T > 0.5).T  # in the mask's own order in memory
    return encoded(mask)


def _cell_weights(pixels: np.ndarray, start: float, end: float, cells: int) -> np.ndarray:
    """(pixels, cells): linear interpolation along one side. Past the outer cells' centres, those cells hold."""
    places = ((pixels + 0.5 - start) / (end - start) * cells - 0.5).clip(0, cells - 1)
    return np.maximum(0, 1 - abs(places[:, None] - np.arange(cells))).astype(np.float32)


def decoded(rle: RLE) -> np.ndarray:
    """(height, width) of 0 and 1."""
    runs = _runs_in(rle["counts"])
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(rle["size"][::-1]).T


def area(rle: RLE) -> int:
    return int(coco_mask.area(rle))


def _as_text(rle: Any) -> RLE:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}
