"""The slowly moving copy of a network that BYOL, MoCo and SupCon compare it with."""

import copy

import torch
from torch import Tensor, nn


class Target(nn.Module):
    """It trains by averaging parameters alone. Its BatchNorm runs on the batch, and keeps statistics of its own."""

    def __init__(self, encoder: nn.Module, projector: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(nn.Sequential(encoder, projector)).requires_grad_(False)

    def train(self, mode: bool = True) -> "Target":
        for module in self.modules():  # an encoder would hold layers without gradients in evaluation mode
            module.training = mode
        return self

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    @torch.no_grad()
    def follow(self, encoder: nn.Module, projector: nn.Module, momentum: float) -> None:
        online: list[Tensor] = [*encoder.parameters(), *projector.parameters()]
        torch._foreach_lerp_(list(self.parameters()), online, 1 - momentum)
