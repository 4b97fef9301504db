"""Whole images with a vector for each patch, as the heads of `fit` read them."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.core.settings import FitSettings
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.files import UnreadableError
from regraft.data.images.items import FileItem
from regraft.features.branch import Branch
from regraft.features.tiled import TiledBranch
from regraft.features.tiling import Tiling
from regraft.networks.augment.views import as_images
from regraft.networks.encoders.opening import open_encoder, resized_encoder
from regraft.networks.patches import patch_side, patch_stages
from regraft.networks.runtime.inference import Inference

KEPT_FRAMES = 8
_STAGES, _COARSEST_PATCH, _BEST_PATCH = 4, 32, 15


class Frame(NamedTuple):
    pixels: Tensor  # (1, 3, height, width), from 0 to 1
    patches: Tensor  # (1, channels, rows, columns)


class Frames:
    """`plan` gives the tiling for patches of some side. `of` remembers the last few frames."""

    def __init__(self, settings: FitSettings, scale: DepthScale, plan: Callable[[int], Tiling]) -> None:
        encoder = open_encoder(replace(settings, size=None))
        stages = patch_stages(encoder, None, _STAGES, _COARSEST_PATCH)
        tiling = plan(min((patch_side(encoder, each) for each in stages), key=lambda side: abs(side - _BEST_PATCH)))
        encoder = resized_encoder(encoder, settings, tiling.tile * tiling.stride)
        self.branch = TiledBranch(Branch(encoder, stages, "map"), tiling)
        self.inference = Inference.on(settings.device)
        self.of = lru_cache(maxsize=KEPT_FRAMES)(self._encoded)
        self._scale = scale

    def _encoded(self, item: FileItem) -> Frame:
        def encode(frames: Tensor) -> Tensor:
            return self.branch.tiling.mapped(self.branch.of_tiles, frames).float()

        (result,) = self.branch.each_frame(set_of(item), self._scale, self.inference, self.branch, encode)
        if isinstance(result, str):
            raise UnreadableError(result)
        image, patches = result
        return Frame(as_images(torch.tensor(image.pixels[None], device=patches.device)), patches)


def set_of(*items: FileItem) -> ImageSet:
    return ImageSet.of(items[0].name, items, [None] * len(items))
