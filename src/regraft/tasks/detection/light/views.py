"""The size that images are read at, and the tiles of them that are learnt from, with their objects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from regraft.core.progress import warn
from regraft.core.settings import TrainSettings
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation, Scene, SceneSet
from regraft.features.tile_views import MIRRORED, Placement, turned
from regraft.features.tiling import Tiling
from regraft.tasks.detection.light.loss import CROWD

_USUAL_SIZE, _ONE_TILE = 448, 560  # pixels
_MOST_SIZE, _MOST_SIZE_WITH_TIME = 1344, 2688
_GOOD_SIDE, _LEAST_SIDE = 24, 16  # of the small objects, in pixels of the frame
_MOST_ENLARGEMENT = 1.5
_SQUARE_UP_TO = 1.5  # the aspect ratio of images that are read as one square tile
_STRETCH = 80  # percent. Such a tile then takes any image up to 16:9.
_ZOOMS = (0.8, 1.4)
_MASK_CELLS = 32


class ViewObjects(NamedTuple):
    boxes: np.ndarray  # (objects, 4), in the view's pixels. They may overhang it.
    classes: np.ndarray
    masks: np.ndarray  # (objects, cells, cells) from 0 to 255, over the boxes. Without outlines there is one cell.


def size_for(train: SceneSet, has_time: bool) -> int:
    """Return the side of a square with the frames' area: the usual one, or more if the objects are small in it."""
    sides = [math.sqrt(math.prod(each.box[2:]) / math.prod(s.size)) for s in train.scenes for each in s.targets]
    small = float(np.quantile(sides, 0.1))  # as a share of the image's side
    finest = _MOST_ENLARGEMENT * float(np.median([math.sqrt(math.prod(scene.size)) for scene in train.scenes]))
    good, needed = (min(finest, side / small) for side in (_GOOD_SIDE, _LEAST_SIDE))
    most = _MOST_SIZE_WITH_TIME if has_time else _MOST_SIZE
    if needed > 1.25 * most:
        warn(f"Some objects are so small that they may be lost at {most} px. Give --size {min(4096, round(needed))}.")
    if needed > 1.15 * _ONE_TILE:  # a second tile adds much work, and the first few pixels do not repay it
        return round(min(most, needed))
    return round(np.clip(good, min(_USUAL_SIZE, 2 * finest), _ONE_TILE))


def usual_aspect(train: SceneSet) -> float:
    """Return the geometric mean of width over height, which lies between upright and lying images."""
    return math.exp(np.mean([math.log(scene.size[0] / scene.size[1]) for scene in train.scenes]))


def tiling_for(train: SceneSet, size: int, stride: int) -> Tiling:
    """Return one square tile where that distorts little, as it shows every object whole and wastes no overlap."""
    aspect = usual_aspect(train)
    if size <= _ONE_TILE and max(aspect, 1 / aspect) <= _SQUARE_UP_TO:
        side = max(4, round(size / stride))
        return Tiling(stride=stride, tile=side, rows=side, columns=side, stretch=_STRETCH)
    return Tiling.planned(max(size, 4 * stride), aspect, stride)


def placements_for(
    train: SceneSet, rows: np.ndarray, frames: Sequence[tuple[int, int]], side: int, settings: TrainSettings
) -> list[Placement]:
    """Return a tile for each of the sorted `rows`, around one of its objects. An image's first tile is plain."""
    placements, augment, seed = [], settings.augment, settings.seed
    for number, row in enumerate(rows.tolist()):
        scene, turn, random = train.scenes[row], number - rows.searchsorted(row), np.random.default_rng([seed, number])
        is_varied, around = bool(turn) and "scale" in augment, random.random(2)
        zooms = np.exp(is_varied * (random.uniform(*np.log(_ZOOMS)) + random.uniform(-0.1, 0.1, 2)))
        if scene.targets:
            x, y, width, height = scene.targets[random.integers(len(scene.targets))].box
            around = np.array([x + width / 2, y + height / 2]) / scene.size
        mirrors = MIRRORED * ("flip" in augment and turn % 2)
        placements.append(
            Placement.drawn(random, row, zooms * frames[row], side, around, turn=mirrors, relit=is_varied)
        )
    return placements


def objects_in(placement: Placement, scene: Scene, classes: Sequence[str], has_masks: bool) -> ViewObjects:
    """Return the objects that a tile shows. What lies past the image's edges is ignored, as crowds are."""
    past_edges = [(1, 0, 99, 99), (0, 1, 99, 99)]
    boxes = np.reshape([each.box for each in scene.annotations], (-1, 2, 2)) / scene.size
    corners = placement.points(np.concatenate([boxes, np.reshape(past_edges, (2, 2, 2))]).cumsum(axis=1))
    corners = np.sort(corners, axis=1).reshape(-1, 4)
    shown = np.flatnonzero((corners[:, 2:] > 0).all(axis=1) & (corners[:, :2] < placement.side).all(axis=1))
    numbers, cells = np.full(len(shown), CROWD), _MASK_CELLS if has_masks else 1
    grids = np.zeros((len(shown), cells, cells), np.uint8)
    for place, index in enumerate(shown[shown < len(boxes)]):
        if not (each := scene.annotations[index]).is_crowd:
            numbers[place] = classes.index(each.label)
            grids[place] = turned(_mask_in_box(each), placement.turn) if has_masks else 0
    return ViewObjects(corners[shown], numbers, grids)


def _mask_in_box(annotation: Annotation) -> np.ndarray:
    assert annotation.mask is not None
    x, y, width, height = annotation.box
    left, top = int(x), int(y)
    part = Image.fromarray(
        255 * masks.decoded(annotation.mask)[top : math.ceil(y + height), left : math.ceil(x + width)]
    )
    box = x - left, y - top, min(part.width, x + width - left), min(part.height, y + height - top)
    return np.asarray(part.resize((_MASK_CELLS, _MASK_CELLS), Image.Resampling.BILINEAR, box))
