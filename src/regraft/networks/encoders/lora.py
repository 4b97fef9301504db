"""LoRA: adapting a transformer through low-rank updates to its attention, which are then merged into its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_RANK = 8


class _LowRankUpdate(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(_RANK, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, _RANK))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def attention_layers(network: nn.Module) -> list[nn.Linear]:
    return [each for name, each in network.named_modules() if name.endswith(".qkv") and isinstance(each, nn.Linear)]


@contextmanager
def lora(network: nn.Module) -> Iterator[None]:
    """Inside the block, the low-rank updates are the network's only parameters that train."""
    layers = attention_layers(network.requires_grad_(False))
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", _LowRankUpdate(layer).to(layer.weight.device))
    try:
        yield
    finally:
        for layer in layers:
            parametrize.remove_parametrizations(layer, "weight")
        network.requires_grad_(False)
