"""From a stage's map to the features that a head or a probe reads."""

import math
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Pooling = Literal["mean", "grid", "map"]
_GRID_VALUES = 9216
CELLS = ":3x3"  # after a stage's name: its mean in each of nine cells, for tasks where position matters


def pooled_shape(shape: tuple[int, ...], pooling: Pooling, stage: str = "") -> tuple[int, ...]:
    channels, side, _ = shape
    return shape if pooling == "map" else (channels * _cells(channels, side, pooling, stage) ** 2,)


def pool(maps: Tensor, pooling: Pooling, stage: str = "") -> Tensor:
    """`mean` keeps a value a channel, `grid` about 9,000 values in all, and `map` everything."""
    if pooling == "map":
        return maps.float()
    return F.adaptive_avg_pool2d(maps.float(), _cells(maps.shape[1], maps.shape[2], pooling, stage)).flatten(1)


def _cells(channels: int, side: int, pooling: Pooling, stage: str) -> int:
    if stage.endswith(CELLS):
        return 3
    return 1 if pooling == "mean" else max(1, min(side, round(math.sqrt(_GRID_VALUES / channels))))
