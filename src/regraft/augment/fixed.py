"""Test-time augmentation: deterministic views of an image, over which a model can average its features."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def _zoomed(images: Tensor) -> Tensor:
    """Return the central three quarters of each side, enlarged to the full size."""
    side = images.shape[2]
    margin = side // 8
    return F.interpolate(images[..., margin : side - margin, margin : side - margin], (side, side), mode="bilinear")


FIXED_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda images: images,
    "mirrored": lambda images: images.flip(3),
    "zoomed": _zoomed,
}
