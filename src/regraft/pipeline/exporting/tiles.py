"""Frames and tiles inside a graph, for a network that keeps each image's aspect ratio."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from regraft.features.tiled import TiledBranch
from regraft.features.tiling import Tiling


def tiling_of(network: nn.Module) -> Tiling | None:
    """Return how the network frames an image, or None if it takes every image at one size."""
    return next((module.tiling for module in network.modules() if isinstance(module, TiledBranch)), None)


class GraphTiling(Tiling):
    """The same rules in operations on tensors, which a graph applies to whatever shape it is given."""

    def frame_for(self, width: int, height: int) -> tuple[int, int]:
        aspect = (_number(width) / _number(height)).float().double()
        elongation = aspect.maximum(1 / aspect)
        short = (_number(self.rows * self.columns) / elongation).sqrt().round().maximum(_number(self.tile))
        long = (short.maximum(self.rows * self.columns / short) if self.keeps_area else short * elongation).round()
        least, most = (torch.tensor(each, dtype=torch.float64) for each in self.usual_aspects)
        is_usual, is_wide = (least <= aspect) & (aspect <= most), aspect >= 1
        columns = torch.where(is_usual, self.columns, torch.where(is_wide, long.long(), short.long()))
        rows = torch.where(is_usual, self.rows, torch.where(is_wide, short.long(), long.long()))
        return _size(columns, self.tile) * self.stride, _size(rows, self.tile) * self.stride

    def mapped(self, encode: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
        side = self.tile * self.stride
        (down, rows), (across, columns) = (self._indices(length // self.stride) for length in frames.shape[2:])
        grid = (frames.shape[0], down.shape[0], across.shape[0])
        tiles = frames.index_select(2, down.flatten()).index_select(3, across.flatten())
        tiles = tiles.reshape(grid[0], frames.shape[1], grid[1], side, grid[2], side).permute(0, 2, 4, 1, 3, 5)
        maps = encode(tiles.flatten(0, 2)).unflatten(0, grid).permute(0, 3, 1, 4, 2, 5)
        return maps.flatten(4, 5).flatten(2, 3).index_select(2, rows).index_select(3, columns)

    def _indices(self, length: int) -> tuple[Tensor, Tensor]:
        """Return, along one side, the pixels of each tile, and where each patch is among the tiles' maps."""
        room = _number(length - self.tile)
        steps = (room / (self.tile - self.overlap)).ceil()
        starts = (torch.arange(_size(steps.long() + 1, 1)) * room / steps.maximum(_number(1))).round().long()
        places = torch.arange(length)
        # A patch passes to the next tile in the middle of their overlap. The first tile's turn starts at 0.
        cuts = (starts.roll(1) + self.tile + starts) // 2 * (starts > 0)
        owners = (places[:, None] >= cuts).sum(dim=1) - 1
        pixels = starts[:, None] * self.stride + torch.arange(self.tile * self.stride)
        return pixels, owners * self.tile + places - starts.index_select(0, owners)


def _number(size: int) -> Tensor:
    return torch.scalar_tensor(size, dtype=torch.float64)


def _size(number: Tensor, least: int) -> int:
    """Return a tensor as a size, of which the exporter then knows that it is at least `least`."""
    size = number.item()
    torch._check(size >= least)  # noqa: SLF001 (torch documents it under this name)
    return size  # type: ignore[return-value]
