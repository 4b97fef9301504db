"""Turning YOLO's label files into COCO's annotations.

A line is a class number, then a box's centre, width and height, or a polygon's points, as shares of the image's sides.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.files import read_text
from regraft.core.text import canonical
from regraft.data.folders import walk
from regraft.data.image_set import Skipped
from regraft.data.objects.yolo_layout import NAME_LISTS, YAML_SUFFIXES, YoloSplit, read_settings

_FURTHEST_SHARE = 2  # a box may overhang its image, but a number beyond this counts pixels


def read_labels(
    split: YoloSplit, images: Sequence[Path], sizes: Mapping[int, tuple[int, int]]
) -> tuple[dict[str, dict[str, Any]], list[Skipped]]:
    """Return COCO annotations in pixels, by the line that each is from, and what was skipped.

    An image's id is its place in `images`. `sizes` has the width and height of the readable ones.
    """
    has_keypoints = _has_keypoints(split)
    files = [split.label_file(image) for image in images]
    annotations, skipped = {}, _files_without_an_image(split, files)
    coordinates = []
    for image_id, size in sizes.items():
        file = files[image_id]
        lines = read_text(file, limits.COCO_BYTES, "text").splitlines() if file else []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            place = canonical(f"line {number} of {file}")
            try:
                category, shares = _parsed(line, has_keypoints)
            except ValueError:
                skipped.append(Skipped(place, "it is not a class number followed by a box or a polygon"))
                continue
            coordinates.append(shares)
            annotations[place] = {"image_id": image_id, "category_id": category} | _in_pixels(shares, size)
    _check_convention(coordinates, next(iter(annotations), ""))
    return annotations, skipped


def _parsed(line: str, has_keypoints: bool) -> tuple[int, np.ndarray]:
    """Return a line's class and coordinates, without any keypoints or confidence that follow them."""
    category, *numbers = map(float, line.split())
    if not category.is_integer() or len(numbers) < 4 or not np.isfinite(numbers).all():
        raise ValueError(line)
    count = 4 if has_keypoints else len(numbers) // 2 * 2
    return int(category), np.array(numbers[:count])


def _in_pixels(shares: np.ndarray, size: tuple[int, int]) -> dict[str, Any]:
    points = shares.reshape(-1, 2) * size
    if len(points) == 2:
        centre, sides = points
        return {"bbox": [*(centre - sides / 2), *sides]}
    corner = points.min(axis=0)  # a rotated box comes as its four corners, so this is its hull too
    return {"bbox": [*corner, *(points.max(axis=0) - corner)], "segmentation": [points.ravel().tolist()]}


def _check_convention(coordinates: Sequence[np.ndarray], example: str) -> None:
    """Stop if the numbers are pixels, or if the boxes are two corners."""
    if sum(numbers.max() > _FURTHEST_SHARE for numbers in coordinates) > len(coordinates) / 2:
        raise RegraftError(
            f"The labels are in pixels (see {example}), and YOLO's run from 0 to 1. "
            "Divide each x and width by the image's width, and each y and height by its height."
        )
    boxes = np.array([numbers for numbers in coordinates if len(numbers) == 4]).reshape(-1, 4)
    first, second = boxes[:, :2], boxes[:, 2:]
    overhangs = (first - second / 2 < -0.05).any(axis=1)
    if len(boxes) >= 3 and (second > first).all() and (second <= 1).all() and overhangs.mean() >= 0.5:
        raise RegraftError(
            f"The boxes look like two corners (see {example}), and YOLO's are a centre, a width and a height. "
            "Convert them, or export them again in YOLO's format."
        )


def _has_keypoints(split: YoloSplit) -> bool:
    file = split.names_file
    return file is not None and file.suffix.lower() in YAML_SUFFIXES and "kpt_shape" in read_settings(file)


def _files_without_an_image(split: YoloSplit, used: Sequence[Path | None]) -> list[Skipped]:
    known = {os.path.abspath(file) for file in used if file}
    return [
        Skipped(canonical(file), "no image has its name")
        for folder in split.label_folders()
        for file in walk(folder)
        if file.endswith(".txt") and os.path.abspath(file) not in known and os.path.basename(file) not in NAME_LISTS
    ]
