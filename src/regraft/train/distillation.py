"""Feature distillation: a student encoder learns to give a teacher's embedding, through a projector."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.networks.encoders.encoder import Encoder
from regraft.networks.heads import Standardise
from regraft.networks.projector import Projector
from regraft.train.objective import Group, Objective

_COMPONENTS = 128
_MOST_IMAGES_FOR_COMPONENTS = 1000
HIDDEN = 1024
# Pretrained layers fall apart at the rate that suits a new projector.
_CONVOLUTIONS_LR_FACTOR = 0.15
_TRANSFORMER_LR_FACTOR = 0.025


def principal_components(embeddings: Tensor, most: int) -> Tensor:
    """Return the leading principal components of the standardised embeddings, as (images, at most `most`)."""
    standardise = Standardise(embeddings.shape[1])
    standardise.fit(embeddings)
    standardised = standardise(embeddings)
    sample = standardised[:: len(embeddings) // _MOST_IMAGES_FOR_COMPONENTS + 1]
    axes = torch.linalg.svd(sample, full_matrices=False).Vh[:most]
    return standardised @ axes.T


class Distillation(Objective):
    """A student's encoder, and the projector through which it learns."""

    encoder: Encoder
    projector: Projector
    is_pretrained: bool

    def train(self, mode: bool = True) -> Self:
        """A pretrained encoder keeps its BatchNorm statistics, as those of a few altered images are worse."""
        super().train(mode)
        if self.is_pretrained:
            self.encoder.eval()
        return self

    def groups(self) -> list[Group]:
        factor = 1.0
        if self.is_pretrained:
            factor = _TRANSFORMER_LR_FACTOR if self.encoder.is_transformer else _CONVOLUTIONS_LR_FACTOR
        return [Group(self.encoder.parameters(), factor), Group(self.projector.parameters())]


class FeatureDistillation(Distillation):
    """One less the cosine between the projected features of a view and its target. A view's label is its row.

    Each view is blended with another by up to `mixup`, and its target likewise (Zhang et al., 2018). A few hundred
    images are otherwise soon learnt by heart.
    """

    targets: Tensor

    def __init__(
        self, encoder: Encoder, embeddings: Tensor, *, projector: str, mixup: float, is_pretrained: bool
    ) -> None:
        super().__init__()
        targets = F.normalize(principal_components(embeddings, min(_COMPONENTS, encoder.width)), dim=1)
        self.encoder = encoder
        self.mixup = mixup
        self.is_pretrained = is_pretrained
        self.projector = Projector(encoder.width, HIDDEN, targets.shape[1], layout=projector)
        if not len(self.projector):  # a rotation into the features' space keeps every cosine between the targets
            targets = targets @ nn.init.orthogonal_(torch.empty(targets.shape[1], encoder.width))
        self.register_buffer("targets", targets)

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        shares = self.mixup * torch.rand(len(labels), device=labels.device)
        images, targets = _blended(views[0], shares), _blended(self.targets[labels], shares)
        projected = self.projector(self.encoder(images)).float()
        if not len(self.projector):  # features are mostly positive, and there is no bias to take their mean away
            projected, targets = projected - projected.mean(dim=0), targets - targets.mean(dim=0)
        return (1 - F.cosine_similarity(projected, targets)).mean()


def _blended(batch: Tensor, shares: Tensor) -> Tensor:
    """Return each row with its share of the row before it mixed in."""
    return batch.lerp(batch.roll(1, dims=0), shares.to(batch.dtype).view(-1, *[1] * (batch.ndim - 1)))
