"""Heads: a list of stage features in, a score for each class out."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.networks.runtime.seeds import seeded


class Head(nn.Module):
    """`embed` gives one vector of `width` values an image, and `classifier` scores it."""

    classifier: nn.Module
    width: int

    def embed(self, features: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(self, features: Tensor | Sequence[Tensor]) -> Tensor:
        return self.classifier(self.embed([features] if isinstance(features, Tensor) else features))


class PlainHead(Head):
    """A linear layer on features as they come, for an encoder that trains with it."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.width, self.classifier = width, nn.Linear(width, classes)
        nn.init.zeros_(self.classifier.weight)  # so that random scores do not shake pretrained weights at first

    def embed(self, features: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(features), dim=1)


class Standardise(nn.Module):
    """Fixed statistics that give each channel mean 0 and spread 1."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(channels))

    def fit(self, features: Tensor) -> None:
        spread, mean = torch.std_mean(features, dim=(0, *range(2, features.ndim)), correction=0)
        self.mean.copy_(mean)
        # The floor keeps a channel that hardly varied in training from drowning the others later.
        self.spread.copy_(spread + 0.01 * spread.mean() + 1e-12)

    def forward(self, features: Tensor) -> Tensor:
        shape = (-1, *[1] * (features.ndim - 2))
        return (features - self.mean.view(shape)).div_(self.spread.view(shape))


class JoinedHead(Head):
    """A linear layer on several stages' vectors, each standardised and scaled to length √share.

    The dot product of two embeddings is so the mix of the stages' cosine kernels, weighted by `shares`.

    >>> JoinedHead([64, 128], classes=3)([torch.randn(5, 64), torch.randn(5, 128)]).shape
    torch.Size([5, 3])
    """

    shares: Tensor
    classifier: nn.Linear

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.standardise = nn.ModuleList(Standardise(width) for width in widths)
        self.register_buffer("shares", torch.full((len(widths),), 1 / len(widths)))
        self.width, self.classifier = sum(widths), nn.Linear(sum(widths), classes)

    def unit_vectors(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [F.normalize(standardise(f), dim=1) for standardise, f in zip(self.standardise, features, strict=True)]

    def embed(self, features: Sequence[Tensor]) -> Tensor:
        return torch.cat([v * self.shares[i].sqrt() for i, v in enumerate(self.unit_vectors(features))], dim=1)


def standardising_head(stages: Sequence[Tensor], outputs: int, kernel_weights: Tensor | None = None) -> JoinedHead:
    """Return a joined head that standardises these features, and whose linear layer is still to be fitted."""
    with seeded(0):  # a new layer draws random numbers, and the caller's generator must not move
        head = JoinedHead([stage.shape[1] for stage in stages], outputs).requires_grad_(False)
    for standardise, stage in zip(head.standardise, stages, strict=True):
        standardise.fit(stage)  # type: ignore[operator]
    if kernel_weights is not None:
        head.shares.copy_(kernel_weights)
    return head
