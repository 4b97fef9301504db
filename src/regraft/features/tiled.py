"""A branch that reads whole frames in their own aspect ratio, tile by tile, and gives a vector for each patch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, UnreadableError, read_all
from regraft.features.branch import Branch
from regraft.features.tiling import Tiling
from regraft.networks.augment.views import as_images
from regraft.networks.patches import centred_patches, joined_maps
from regraft.networks.runtime.inference import Inference

Result = TypeVar("Result")
_MOST_GROWTH = 50  # of a thin image's frame over the usual area, which bounds the memory that it takes


class TiledBranch(nn.Module):
    def __init__(self, branch: Branch, tiling: Tiling) -> None:
        super().__init__()
        if branch.size != tiling.tile * tiling.stride:
            raise ValueError("the tiles do not have the encoder's size")
        self.branch = branch
        self.tiling = tiling
        self.widths = [shape[0] for shape in branch.shapes]

    def forward(self, frames: Tensor) -> Tensor:
        """Return (frames, patches, channels), row by row, for frames of a size that the tiling has given."""
        return centred_patches(self.tiling.mapped(self.of_tiles, frames))

    def of_tiles(self, tiles: Tensor) -> Tensor:
        """Return the joined stages of some tiles, as (tiles, channels, rows, columns)."""
        return joined_maps(self.branch(tiles), self.tiling.tile)

    def grid(self, aspect: float) -> tuple[int, int]:
        """Return the rows and columns of patches in an image of that width over height."""
        width, height = self.tiling.frame(aspect)
        return height // self.tiling.stride, width // self.tiling.stride

    def each_frame(
        self,
        images: ImageSet,
        scale: DepthScale,
        inference: Inference,
        network: nn.Module,
        work: Callable[[Tensor], Result],
    ) -> Iterator[tuple[Decoded, Result] | str]:
        """Yield each image with `work` of its frame, as a batch of one, or the reason why it cannot be read."""

        def compute(image: Decoded | str) -> tuple[Decoded, Result] | str:
            if isinstance(image, str):
                return image
            return image, work(as_images(torch.from_numpy(np.array(image.pixels)[None]).to(inference.device)))

        def frame(aspect: float) -> tuple[int, int]:
            size = self.tiling.frame(aspect)
            if math.prod(size) > _MOST_GROWTH * math.prod(self.tiling.usual_frame):
                raise UnreadableError(f"it is {max(aspect, 1 / aspect):.0f} times as long as wide: cut it into pieces")
            return size

        decoded = read_all(images.items, max(self.tiling.usual_frame), scale, keep_aspect=frame)
        return inference.run(network, compute, list(decoded) if len(images) == 1 else decoded)

    def to_json(self) -> dict[str, Any]:
        return {"branch": self.branch.to_json(), "tiling": asdict(self.tiling)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TiledBranch":
        return cls(Branch.from_json(stored["branch"]), Tiling.from_json(stored["tiling"]))
