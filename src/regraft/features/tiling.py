"""How a frame of any shape is cut into square tiles for an encoder, and how their maps are joined again."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

_LARGEST_TILE = 448  # pixels. Attention costs grow with the square of a tile's area.
_SMALLEST_TILE = 224  # unless the frame is narrower. A smaller one shows too little around each patch.
_OVERLAP = 4  # patches, so that none is read at a tile's edge unless that is the frame's
_WASTE_FOR_A_LARGER_TILE = 1.15
_TILES_AT_ONCE = 4
_MOST_PATCHES = 4_000_000


@dataclass(frozen=True)
class Tiling:
    """The usual frame as `rows` by `columns` of patches of `stride` pixels, in tiles of `tile` patches a side."""

    stride: int
    tile: int
    rows: int
    columns: int
    # Whether other shapes are squeezed to the usual area. A stored memory of patches may have been learnt so.
    keeps_area: int = field(default=0, repr=False, kw_only=True)
    # The percentage by which an image may be stretched to get the usual frame.
    stretch: int = field(default=0, repr=False, kw_only=True)

    @classmethod
    def planned(cls, size: int, aspect: float, stride: int) -> Self:
        """Return the tiling of frames with that aspect ratio and the area of a square of `size`.

        >>> Tiling.planned(448, aspect=0.4, stride=14)
        Tiling(stride=14, tile=20, rows=51, columns=20)
        """
        patches = max(1, round(size / stride)) ** 2
        short = max(1, round(math.sqrt(patches / max(aspect, 1 / aspect))))
        long = max(short, round(patches / short))
        rows, columns = (short, long) if aspect >= 1 else (long, short)
        largest = min(short, max(1, _LARGEST_TILE // stride))
        tiles = range(min(largest, max(1, _SMALLEST_TILE // stride)), largest + 1)
        work = {tile: len(_starts(rows, tile)) * len(_starts(columns, tile)) * tile**2 for tile in tiles}
        tile = max(tile for tile in tiles if work[tile] <= _WASTE_FOR_A_LARGER_TILE * min(work.values()))
        return cls(stride=stride, tile=tile, rows=rows, columns=columns)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        tiling = cls(**{name: int(value) for name, value in stored.items()})
        if not (0 < tiling.tile <= min(tiling.rows, tiling.columns) and tiling.rows * tiling.columns <= _MOST_PATCHES):
            raise ValueError(f"there can be no {tiling}")
        return tiling

    @property
    def usual_frame(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return self.columns * self.stride, self.rows * self.stride

    @property
    def usual_aspects(self) -> tuple[float, float]:
        """The least and the most width over height that get the usual frame, whose sides are whole patches."""
        rounding = math.exp(1 / self.tile + 0.05) if self.keeps_area else 1 + 1.5 / min(self.rows, self.columns)
        rounding = max(rounding, 1 + self.stretch / 100)
        return self.columns / self.rows / rounding, self.columns / self.rows * rounding

    @property
    def overlap(self) -> int:
        return _overlap(self.tile)

    def frame(self, aspect: float) -> tuple[int, int]:
        """Return the width and height to resize an image to, which keep its aspect ratio.

        It gets the usual area, or more if its shorter side would then be less than a tile.

        >>> Tiling.planned(448, aspect=1.0, stride=14).frame(2.0)
        (896, 448)
        """
        aspect = float(np.float32(aspect))  # as the pixel store holds it
        if self.usual_aspects[0] <= aspect <= self.usual_aspects[1]:
            return self.usual_frame
        elongation = max(aspect, 1 / aspect)
        short = max(self.tile, round(math.sqrt(self.rows * self.columns / elongation)))
        long = max(short, self.rows * self.columns / short) if self.keeps_area else short * elongation
        sides = round(long) * self.stride, short * self.stride
        return sides if aspect >= 1 else sides[::-1]

    def mapped(self, encode: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
        """Return one map for each frame, in which every patch comes from the tile where it is most central.

        `encode` turns (tiles, 3, side, side) into (tiles, channels, tile, tile).
        """
        side, stride = self.tile * self.stride, self.stride
        down, across = (spans(int(length) // stride, self.tile) for length in frames.shape[2:])
        tiles = [
            frames.narrow(2, top * stride, side).narrow(3, left * stride, side)
            for (top, _), (left, _) in product(down, across)
        ]
        maps: list[Tensor] = []
        for start in range(0, len(tiles), _TILES_AT_ONCE):
            batch = tiles[start : start + _TILES_AT_ONCE]
            maps += encode(torch.cat(batch)).unflatten(0, (len(batch), -1)).unbind()
        in_turn = iter(maps)
        strips = [torch.cat([next(in_turn)[:, :, rows, columns] for _, columns in across], dim=3) for _, rows in down]
        return torch.cat(strips, dim=2)


def _overlap(tile: int) -> int:
    return min(_OVERLAP, tile // 4)


def _starts(length: int, tile: int) -> list[int]:
    """Return where evenly spaced tiles start, along a side of `length` patches."""
    steps = math.ceil((length - tile) / (tile - _overlap(tile)))
    return [round(step * (length - tile) / max(1, steps)) for step in range(steps + 1)]


def spans(length: int, tile: int) -> list[tuple[int, slice]]:
    """Return each tile's start, and the part of it that is kept."""
    starts = _starts(length, tile)
    cuts = [0, *((first + tile + second) // 2 for first, second in pairwise(starts)), length]
    return [
        (start, slice(low - start, high - start)) for start, (low, high) in zip(starts, pairwise(cuts), strict=True)
    ]
