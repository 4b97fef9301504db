"""Test-time augmentation: deterministic views of an image, over which a model can average its features."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def _zoomed(images: Tensor) -> Tensor:
    """Return the central three quarters of each side, enlarged to the full size."""
    side = images.shape[2]
    margin = side // 8
    return F.interpolate(images[..., margin : side - margin, margin : side - margin], (side, side), mode="bilinear")


def _plain(images: Tensor) -> Tensor:
    return images


def _mirrored(images: Tensor) -> Tensor:
    return images.flip(3)


def _turned(images: Tensor) -> Tensor:
    """Return the images a quarter turn on, which leaves an overhead or microscope image as true as it was."""
    return images.mT.flip(2)


# Named functions, as scikit-learn pickles a fitted model to pass it between processes.
FIXED_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": _plain,
    "mirrored": _mirrored,
    "zoomed": _zoomed,
    "turned": _turned,
}
