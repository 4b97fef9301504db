"""Zoomed, turned and relit tiles of whole frames, each encoded once, for a head that learns where things are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from regraft.core import cache
from regraft.core.errors import RegraftError
from regraft.core.processes import process_count, rank
from regraft.core.progress import progress
from regraft.data.images.reader import UnreadableError, read_image
from regraft.data.store import PixelStore
from regraft.features.extraction import fill_in_from_other_processes
from regraft.features.tiled import TiledBranch
from regraft.networks.augment.views import as_images
from regraft.networks.runtime.inference import Inference

MIRRORED, UPSIDE_DOWN, TRANSPOSED = 1, 2, 4  # the bits of a `turn`, which are applied in this order


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a tile lies in its image: the image is resized to `size`, a square is cut out, and that is turned."""

    row: int  # of the image
    size: tuple[int, int]  # width and height
    corner: tuple[int, int]  # left and top of the square, in pixels of that size
    side: int
    turn: int = 0
    light: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # the gamma, and the gains of red, green and blue

    @classmethod
    def drawn(
        cls,
        random: np.random.Generator,
        row: int,
        size: np.ndarray,
        side: int,
        around: np.ndarray,
        *,
        turn: int = 0,
        relit: bool = False,
    ) -> Self:
        """Return a random tile that holds the point `around`, given as shares of the image's width and height."""
        whole = np.round(size).clip(1).astype(int)
        point = (np.asarray(around) * whole).astype(int)
        low, high = np.clip([point - side + 1, point], 0, (whole - side).clip(0))
        left, top = random.integers(low, high, endpoint=True)
        light = np.append(random.uniform(-0.25, 0.25), random.uniform(-0.15, 0.15) + random.uniform(-0.04, 0.04, 3))
        return cls(
            row=int(row),
            size=(int(whole[0]), int(whole[1])),
            corner=(int(left), int(top)),
            side=side,
            turn=turn,
            light=tuple(np.exp(relit * light).tolist()),
        )

    def points(self, shares: np.ndarray) -> np.ndarray:
        """Return the x and y in the tile's pixels of (..., 2) points, given as shares of the image's sides."""
        points = shares * self.size - self.corner
        points = np.where([self.turn & MIRRORED, self.turn & UPSIDE_DOWN], self.side - points, points)
        return points[..., ::-1] if self.turn & TRANSPOSED else points

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Return the tile of an RGB image of any size, as (side, side, 3). Past its edges the image is reflected."""
        part = self._part(image, Image.Resampling.BICUBIC)
        tile = np.pad(part, [*((0, self.side - length) for length in part.shape[:2]), (0, 0)], "symmetric")
        table = (255 * np.linspace(0, 1, 256)[:, None] ** self.light[0] * self.light[1:]).round().clip(0, 255)
        return turned(table.astype(np.uint8)[tile, np.arange(3)], self.turn)

    def mask(self, mask: np.ndarray, outside: int) -> np.ndarray:
        """Return the tile of a mask of any size, as (side, side). Past its edges it holds `outside`."""
        part = self._part(Image.fromarray(mask), Image.Resampling.NEAREST)
        missing = [(0, self.side - length) for length in part.shape]
        return turned(np.pad(part, missing, constant_values=outside), self.turn)

    def _part(self, image: Image.Image, resampling: Image.Resampling) -> np.ndarray:
        end = np.minimum(np.add(self.corner, self.side), self.size)
        box = np.array([self.corner, end]) / self.size * image.size
        return np.asarray(image.resize((end - self.corner).tolist(), resampling, tuple(box.ravel().tolist())))


def turned(grid: np.ndarray, turn: int) -> np.ndarray:
    """Return an array of (rows, columns, ...) flipped and transposed, as the bits of `turn` say."""
    grid = grid[:: -1 if turn & UPSIDE_DOWN else 1, :: -1 if turn & MIRRORED else 1]
    return grid.swapaxes(0, 1) if turn & TRANSPOSED else grid


class TileViews(NamedTuple):
    """Some tiles with their features. Large arrays are mapped from a temporary file."""

    patches: np.ndarray  # (views, tile, tile, channels), in float16
    pixels: np.ndarray  # (views, side, side, 3), in bytes

    def standardising(self, views: np.ndarray | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return the mean of each channel in some of the views, and the factor that gives it a spread of about 1."""
        sample = torch.from_numpy(np.array(self.patches[:, ::3, ::3][views])).flatten(0, 2).float()
        spread, mean = torch.std_mean(sample, dim=0, correction=0)
        return mean, 1 / (spread + 0.05 * spread.mean() + 1e-6)


def encoded_views(
    store: PixelStore, placements: Sequence[Placement], branch: TiledBranch, inference: Inference
) -> TileViews:
    """Return the tile of each placement. Sort them by `row`, so each image is read once. Processes share the work."""
    count, tile, side = len(placements), branch.tiling.tile, branch.branch.size
    views = TileViews(
        patches=cache.scratch_array((count, tile, tile, sum(branch.widths)), np.float16),
        pixels=cache.scratch_array((count, side, side, 3), np.uint8),
    )

    def cut(own: range) -> Iterator[int]:
        for row, numbers in groupby(own, key=lambda number: placements[number].row):
            image = _read(store, row, max(each.size for each in placements if each.row == row))
            for number in numbers:
                views.pixels[number] = placements[number].pixels(image)
                yield number

    def encode(number: int) -> None:
        patches = branch.of_tiles(as_images(torch.from_numpy(views.pixels[number][None]).to(inference.device)))
        views.patches[number] = patches[0].permute(1, 2, 0).half().cpu().numpy()

    own = range(rank(), count, process_count())
    with progress("Extracting patches", len(own)) as advance:
        for _ in inference.run(branch, encode, cut(own)):
            advance(1)
    for array in views if process_count() > 1 else ():
        fill_in_from_other_processes(array)
    return views


def _read(store: PixelStore, row: int, size: tuple[int, int]) -> Image.Image:
    item = store.images.items[row]
    try:
        return Image.fromarray(read_image(item.content(), max(size), store.scale, lambda _: size).pixels)
    except UnreadableError as error:
        raise RegraftError(f"{item.name} changed during the run ({error}). Restore it.") from None
