"""Views without chance, which a model can average its features over."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def _zoomed(images: Tensor) -> Tensor:
    """The middle three quarters."""
    side = images.shape[2]
    margin = side // 8
    return F.interpolate(images[..., margin : side - margin, margin : side - margin], (side, side), mode="bilinear")


FIXED_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda images: images,
    "mirrored": lambda images: images.flip(3),
    "zoomed": _zoomed,
}
