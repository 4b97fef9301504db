"""From a stage's map to the features that a head or a probe reads."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Pooling = Literal["mean", "grid", "map"]
_GRID_VALUES = 9216
CELLS = ":3x3"  # a suffix to a stage's name: pool to a 3 x 3 grid, for tasks where position matters
SPREAD = ":spread"  # another: each channel's standard deviation over the map, which a small object raises


def base_stage(name: str) -> str:
    """Return a stage's name without the suffix that says how it is pooled."""
    return name.removesuffix(CELLS).removesuffix(SPREAD)


def pooled_shape(shape: tuple[int, ...], pooling: Pooling, stage: str = "") -> tuple[int, ...]:
    """Return the shape that `pool` gives one image's map of (channels, side, side)."""
    channels, side, _ = shape
    return shape if pooling == "map" else (channels * _grid_side(channels, side, pooling, stage) ** 2,)


def pool(maps: Tensor, pooling: Pooling, stage: str = "") -> Tensor:
    """Return features in float32: `mean` keeps one value per channel, `grid` about 9,000 in all, `map` everything."""
    if pooling == "map":
        return maps.float()
    if stage.endswith(SPREAD):  # the floor gives a dead channel a gradient
        return (maps.float().var(dim=(2, 3), correction=0) + 1e-8).sqrt()
    _, channels, height, width = maps.shape
    cells = _grid_side(channels, height, pooling, stage)
    if maps.is_mps and (height % cells or width % cells):  # there, adaptive pooling needs sides that divide evenly
        rows = [row.mean(dim=2) for row in _windows(maps.float(), cells, dim=2)]
        means = [cell.mean(dim=2) for row in rows for cell in _windows(row, cells, dim=2)]
        return torch.stack(means, dim=2).flatten(1)
    return F.adaptive_avg_pool2d(maps.float(), cells).flatten(1)


def _windows(maps: Tensor, count: int, dim: int) -> list[Tensor]:
    """Return the slices that adaptive pooling averages along one dimension. Neighbours may overlap."""
    length = maps.shape[dim]
    bounds = [(i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)]
    return [maps.narrow(dim, start, end - start) for start, end in bounds]


def _grid_side(channels: int, side: int, pooling: Pooling, stage: str) -> int:
    if stage.endswith(CELLS):
        return 3
    return 1 if pooling == "mean" else max(1, min(side, round(math.sqrt(_GRID_VALUES / channels))))


def joint_embedding(features: Sequence[Tensor]) -> Tensor:
    """Return the stages side by side as vectors of length 1.

    They are not standardised, as that would hide how a whole domain differs from the training images.
    """
    means = [stage if stage.ndim == 2 else stage.mean(dim=(2, 3)) for stage in features]
    return torch.cat([F.normalize(stage, dim=1) for stage in means], dim=1) / len(features) ** 0.5
