"""The target network of BYOL, MoCo and SupCon: an exponential moving average of the one that trains."""

import copy

import torch
from torch import Tensor, nn


class Target(nn.Module):
    """A copy that gets no gradients. Its BatchNorm uses each batch's statistics, and keeps its own running ones."""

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
        """Move the parameters towards the online network's, by a fraction of 1 − `momentum`."""
        online: list[Tensor] = [*encoder.parameters(), *projector.parameters()]
        torch._foreach_lerp_(list(self.parameters()), online, 1 - momentum)
