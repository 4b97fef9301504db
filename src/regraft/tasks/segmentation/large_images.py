"""Images far larger than those of training, which show either the same in more detail, or more at the same scale.

The first kind is shrunk as any image is. The second, such as a map after training on its tiles, is read tile by tile
at the scale of training. The encoder tells them apart: the right reading looks more like the training images.
"""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, read_image
from regraft.features.tiling import spans
from regraft.networks.augment.views import as_images
from regraft.networks.runtime.inference import Inference
from regraft.tasks.segmentation.network import SegmentationNetwork
from regraft.tasks.segmentation.task import mask_from
from regraft.tasks.training_sides import TrainingSides


class _Span(NamedTuple):
    """A tile along one side of the original image, in its pixels."""

    read: slice
    kept: slice  # within `read`


def mask_of_wider_scene(
    content: Any,
    shrunk: Decoded,
    network: SegmentationNetwork,
    sides: TrainingSides,
    scale: DepthScale,
    inference: Inference,
) -> np.ndarray | None:
    """Return an image's mask at the scale of training, or None if it should be shrunk. The memory stays bounded."""
    tiling, side = network.branch.tiling, network.branch.branch.size
    patches_a_pixel = math.sqrt(tiling.rows * tiling.columns) / sides.median
    across, down = (_spans(length, round(length * patches_a_pixel), tiling.tile) for length in shrunk.size)
    original, places = (
        read_image(content, max(shrunk.size), scale, keep_aspect=True).pixels,
        list(product(down, across)),
    )

    def batch(pixels: np.ndarray) -> Tensor:
        tile = Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)
        return as_images(torch.from_numpy(np.array(tile)[None]).to(inference.device))

    def tile_at(place: tuple[_Span, _Span]) -> np.ndarray:
        return original[place[0].read, place[1].read]

    def mask_at(place: tuple[_Span, _Span]) -> np.ndarray:
        probabilities = network(batch(pixels := tile_at(place)))["probabilities"][0].cpu().numpy()
        return mask_from(probabilities, (pixels.shape[1], pixels.shape[0]))[place[0].kept, place[1].kept]

    top, left = ((length - side) // 2 for length in shrunk.pixels.shape[:2])
    samples = [shrunk.pixels[top : top + side, left : left + side]]
    samples += [tile_at((down[len(down) * n // 4], across[len(across) * n // 4])) for n in (1, 2, 3)]
    whole, *parts = inference.run(network, lambda pixels: float(network.strangeness(batch(pixels))), samples)
    if np.mean(parts) >= whole:
        return None
    masks = list(inference.run(network, mask_at, places))
    return np.block([masks[start : start + len(across)] for start in range(0, len(masks), len(across))])


def _spans(pixels: int, patches: int, tile: int) -> list[_Span]:
    """Return the tiles of a side. As within a frame, each pixel is taken from the one where it is most central."""
    patches, found = max(patches, tile), []
    for start, kept in spans(patches, tile):
        first, low, high, last = (round((start + n) * pixels / patches) for n in (0, kept.start, kept.stop, tile))
        found.append(_Span(slice(first, last), slice(low - first, high - first)))
    return found
