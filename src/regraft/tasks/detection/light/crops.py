"""The batches of the light detector: crops of encoded views, around objects of every class and around none."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from regraft.core.processes import process_count
from regraft.core.settings import TrainSettings
from regraft.features.tile_views import TileViews
from regraft.networks.augment.views import pinned, sent
from regraft.tasks.detection.light.loss import BOX_UNITS_A_PIXEL, PADDING
from regraft.tasks.detection.light.views import ViewObjects

_ROWS_AN_EPOCH = 40  # for each process
_PATCHES_A_ROW = 400
_CROP_SIDES = (10, 14, 20)  # patches. A larger crop is the whole view.
_ROOM = 1.3  # a crop's side, in sides of the object that it must hold
_WIDER_SHARE = 0.15  # of the batches, whose crops are large whatever the objects, to show what lies around them
_ANYWHERE_SHARE = 0.25  # of the crops


class CropBatches:
    """A row of a batch holds some crops for each head, from the views that this head may learn from."""

    def __init__(
        self,
        views: TileViews,
        objects: Sequence[ViewObjects],
        allowed: Sequence[np.ndarray],
        settings: TrainSettings,
        device: torch.device,
    ) -> None:
        self.views, self.objects, self.seed, self.device = views, objects, settings.seed, device
        self.labels = np.zeros(
            max(_ROWS_AN_EPOCH * process_count(), settings.batch_size), np.int64
        )  # the loop counts them
        self.tile = views.patches.shape[1]
        self.stride = views.pixels.shape[1] // self.tile
        self.allowed = [np.flatnonzero(each) for each in allowed]
        self.view_of = np.repeat(np.arange(len(objects)), [len(own.classes) for own in objects])
        self.boxes = np.concatenate([own.boxes for own in objects]).clip(0, views.pixels.shape[1]) / self.stride
        self.extents = (self.boxes[:, 2:] - self.boxes[:, :2]).max(axis=1)
        classes, self.chances = np.concatenate([own.classes for own in objects]), []
        for is_allowed in allowed:  # a rare class is drawn more often than its objects' share, though not evenly
            is_drawn = is_allowed[self.view_of] & (classes >= 0)
            counts = np.bincount(classes.clip(min=0), is_drawn).clip(min=1)
            self.chances.append(is_drawn / np.sqrt(counts[classes.clip(min=0)]))

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        batch = []
        for head, chances in enumerate(self.chances):
            random = np.random.default_rng([self.seed, epoch, rows[0], head])
            side = self._side(chances, random)
            count = len(rows) * max(1, round(_PATCHES_A_ROW / max(side, _CROP_SIDES[0]) ** 2))
            fitting = chances * ((_ROOM * self.extents <= side) | (side == self.tile))
            crops = [self._crop(head, fitting, side, random) for _ in range(count)]
            most = max(1, *(len(crop[3]) for crop in crops))
            for field, arrays in enumerate(zip(*crops, strict=True)):
                stack = np.stack(arrays) if field < 2 else _padded(arrays, most, PADDING if field == 3 else 0)
                batch.append(pinned(stack.reshape(len(rows), -1, *stack.shape[1:]), self.device))
        return lambda: [sent(field, self.device) for field in batch]

    def _side(self, chances: np.ndarray, random: np.random.Generator) -> int:
        """Return a side that holds an object drawn by chance. Small objects thus get many small crops."""
        needed = _ROOM * random.choice(self.extents, p=chances / chances.sum()) if chances.any() else 0
        if random.random() < _WIDER_SHARE:
            needed = max(needed, _CROP_SIDES[-1])
        return min(self.tile, next((side for side in _CROP_SIDES if side >= needed), self.tile))

    def _crop(self, head: int, chances: np.ndarray, side: int, random: np.random.Generator) -> list[np.ndarray]:
        view, start = random.choice(self.allowed[head]), random.integers(self.tile - side, size=2, endpoint=True)
        if chances.any() and random.random() > _ANYWHERE_SHARE:
            chosen = random.choice(len(chances), p=chances / chances.sum())
            view, ends = self.view_of[chosen], (self.boxes[chosen, 2:] - side, self.boxes[chosen, :2])
            start = random.uniform(*np.sort(ends, axis=0)).round().astype(int).clip(0, self.tile - side)
        (left, top), own, stride = start, self.objects[view], self.stride
        boxes = own.boxes - np.tile(start, 2) * stride
        inside = np.flatnonzero((boxes[:, 2:] > 0).all(axis=1) & (boxes[:, :2] < side * stride).all(axis=1))
        return [
            self.views.patches[view, top : top + side, left : left + side],
            self.views.pixels[view, top * stride : (top + side) * stride, left * stride : (left + side) * stride],
            (boxes[inside] * BOX_UNITS_A_PIXEL).astype(np.int32),
            own.classes[inside],
            own.masks[inside],
        ]


def _padded(arrays: Sequence[np.ndarray], length: int, filling: int) -> np.ndarray:
    stack = np.full((len(arrays), length, *arrays[0].shape[1:]), filling, arrays[0].dtype)
    for padded, array in zip(stack, arrays, strict=True):
        padded[: len(array)] = array
    return stack
