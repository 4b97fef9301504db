"""A network that computes the same with plainer operations, so that its graph runs alike in every runtime."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.features.branch import Branch
from regraft.networks.encoders.encoder import Encoder


class PortableNetwork(nn.Module):
    """From (1, 3, height, width) floats between 0 and 1 to the named outputs, all as floats."""

    def __init__(self, network: nn.Module, names: Sequence[str], at_image_size: Callable[..., Any]) -> None:
        super().__init__()
        self.network = deepcopy(network).cpu()
        self.names, self.at_image_size = names, at_image_size
        branches: list[Any] = [module for module in self.network.modules() if isinstance(module, Branch)]
        size = max(branch.size for branch in branches)
        for branch in branches:
            branch.encoder.normalised = partial(_normalised, branch.encoder)
            if branch.size != size:
                # Most runtimes cannot resize with antialiasing.
                # But it is linear, so resizing the identity matrix gives its weights.
                identity, shape = torch.eye(size)[None, None], (size, branch.size)
                weights = F.interpolate(identity, shape, mode="bilinear", antialias=True)[0, 0]
                branch.resized = partial(_along_both_axes, weights=weights)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with _PlainOperations():
            outputs = self.at_image_size(self.network(images), *images.shape[2:])
        return tuple(outputs[name].float() for name in self.names)


def _normalised(encoder: Encoder, images: Tensor) -> Tensor:
    return (images - encoder.mean) / encoder.std


def _along_both_axes(maps: Tensor, weights: Tensor) -> Tensor:
    """Return square maps resampled by a matrix of (old side, new side)."""
    return ((maps @ weights).transpose(-2, -1) @ weights).transpose(-2, -1)


def _hardsigmoid(values: Tensor, inplace: bool = False) -> Tensor:
    """OpenCV 5.1 takes a HardSigmoid that gates another tensor for a HardSwish, and gives wrong answers."""
    return (values / 6 + 0.5).clamp(0, 1)


def _gelu(values: Tensor, approximate: str = "none") -> Tensor:
    """OpenCV 5.1 crashes on these factors in the order in which torch's exporter writes them."""
    if approximate != "none":
        return F.gelu(values, approximate=approximate)
    return values * (torch.erf(values / math.sqrt(2)) + 1) * 0.5


def _normalize(vectors: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Tensor:
    assert p == 2
    return vectors / ((vectors * vectors).sum(dim, keepdim=True) + eps**2).sqrt()


def _adaptive_avg_pool2d(maps: Tensor, output_size: Any) -> Tensor:
    """Cells that overlap would otherwise be gathered index by index."""
    if output_size in (1, (1, 1)) or not isinstance(output_size, int):
        return F.adaptive_avg_pool2d(maps, output_size)
    side, cells = int(maps.shape[-1]), output_size
    windows = [range(cell * side // cells, math.ceil((cell + 1) * side / cells)) for cell in range(cells)]
    weights = [[(place in window) / len(window) for window in windows] for place in range(side)]
    return _along_both_axes(maps, torch.tensor(weights))


def _indexed(values: Tensor, index: Any) -> Tensor:
    """OpenCV 4 cannot pick the only column of a matrix."""
    is_first_column = isinstance(index, tuple) and [type(each) for each in index] == [slice, int] and index[1] == 0
    return values[index[0]].flatten() if is_first_column and values.shape[1:] == (1,) else values[index]


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.hardsigmoid: _hardsigmoid,
    F.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    F.gelu: _gelu,
    F.normalize: _normalize,
    Tensor.__getitem__: _indexed,
}


class _PlainOperations(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
