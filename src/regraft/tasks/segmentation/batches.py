"""What the heads train on: augmented tiles that are encoded once, and small crops of those."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from regraft.core import cache
from regraft.data.masks.mask_set import NO_LABEL, MaskSet
from regraft.features.tile_views import MIRRORED, Placement, TileViews, turned
from regraft.features.tiling import Tiling
from regraft.networks.augment.views import pinned, sent
from regraft.tasks.segmentation.scores import pixels_of_classes
from regraft.tasks.segmentation.settings import SegmentSettings

_ZOOMS = (0.78, 1.42)
_CROP_PATCHES = 6  # a side. The patches already know their surroundings, so a crop need not show them.
_CROPS_A_VIEW = 4  # in an epoch
_BALANCED_SHARE = 0.5  # of the crops, which are drawn from every class alike. The rest follow the pixels.


def placed_views(
    train: MaskSet, rows: np.ndarray, tiling: Tiling, settings: SegmentSettings
) -> tuple[list[Placement], np.ndarray]:
    """Return a tile for each of the sorted `rows`, around a pixel of some class, and the labels of those tiles.

    An image's first tile is plain. The others are zoomed and in other light.
    """
    side, placements = tiling.tile * tiling.stride, list[Placement]()
    tiles = cache.scratch_array((len(rows), side, side), np.uint8)
    for row, count in zip(*np.unique(rows, return_counts=True), strict=True):
        width, height = train.masks[row].size
        frame = np.array(tiling.frame(width / height))
        labels = train.labels(row, None if width < 2 * frame[0] else (2 * frame[0], 2 * frame[1]))
        present = np.flatnonzero(pixels_of_classes(labels, NO_LABEL))
        for number in range(count):
            random = np.random.default_rng([settings.seed, row, number])
            places = np.flatnonzero(labels == (random.choice(present) if len(present) else NO_LABEL))
            around = (np.add(np.unravel_index(random.choice(places), labels.shape), 0.5) / labels.shape)[::-1]
            zoom = np.exp(random.uniform(*np.log(_ZOOMS))) if number else 1
            turn = MIRRORED * int(settings.augment == "flip" and (number + row) % 2)
            placement = Placement.drawn(random, row, zoom * frame, side, around, turn=turn, relit=number > 0)
            tiles[len(placements)] = placement.mask(labels, NO_LABEL)
            placements.append(placement)
    return placements, tiles


class CropBatches:
    """A row of a batch holds one crop for each head, from the views that this head may learn from."""

    def __init__(
        self,
        views: TileViews,
        masks: np.ndarray,
        allowed: Sequence[np.ndarray],
        classes: int,
        settings: SegmentSettings,
        device: torch.device,
    ) -> None:
        self.views, self.masks, self.seed, self.device = views, masks, settings.seed, device
        self.labels = np.zeros(max(_CROPS_A_VIEW * len(masks), settings.batch_size), np.int64)  # the loop counts them
        self.turns = 8 if settings.augment == "flip" else 1
        self.tile = views.patches.shape[1]
        self.stride = masks.shape[1] // self.tile
        patch_of = np.arange(self.tile**2).reshape(self.tile, -1).repeat(self.stride, 0).repeat(self.stride, 1)
        keys = ((patch_of * (classes + 1) + mask.clip(max=classes)).ravel() for mask in masks)
        counts = [np.bincount(own, minlength=self.tile**2 * (classes + 1)).astype(np.float32) for own in keys]
        pixels = np.reshape(counts, (len(counts), -1, classes + 1))[..., :classes]  # (views, patches, classes)
        self.cumulative_chances = []
        for is_allowed in allowed:
            totals = pixels[is_allowed].sum(axis=(0, 1)).clip(min=1)
            weights = _BALANCED_SHARE / (totals * max(1, (totals > 1).sum())) + (1 - _BALANCED_SHARE) / totals.sum()
            self.cumulative_chances.append(((pixels @ weights + 1e-12) * is_allowed[:, None]).cumsum(dtype=float))

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        crops = []
        for row in rows:
            random = np.random.default_rng([self.seed, epoch, row])
            crops += [self._crop(chances, random) for chances in self.cumulative_chances]
        batch = [pinned(np.stack(field), self.device) for field in zip(*crops, strict=True)]
        return lambda: [sent(field, self.device).unflatten(0, (len(rows), -1)) for field in batch]

    def _crop(self, chances: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        views, side = self.views, min(_CROP_PATCHES, self.tile)
        place = chances.searchsorted((1 - random.random()) * chances[-1])
        view, *patch = np.unravel_index(place, views.patches.shape[:3])
        top, left = (patch - random.integers(side, size=2)).clip(0, self.tile - side)
        turn = int(
            random.integers(self.turns)
        )  # a head reads each patch by itself, so they may be turned as pixels are
        return [
            turned(array[view, top * unit : (top + side) * unit, left * unit : (left + side) * unit], turn)
            for array, unit in ((views.patches, 1), (views.pixels, self.stride), (self.masks, self.stride))
        ]
