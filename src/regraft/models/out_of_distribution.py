"""Telling when an image is unlike those that a model was trained on."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_REFERENCES = 1000
_FALSE_ALARMS = 0.05


def joint_embedding(features: Sequence[Tensor]) -> Tensor:
    """Vectors of length 1 to compare images by. Standardising them would hide how a whole domain differs."""
    return torch.cat([F.normalize(each, dim=1) for each in features], dim=1) / len(features) ** 0.5


class OutOfDistributionDetector(nn.Module):
    """An image is unfamiliar if it is further from every reference than nearly all held-out images are.

    `compared` are the places of the features that images are compared by, or None for the head's embedding.
    """

    references: Tensor
    furthest: Tensor

    def __init__(self, references: Tensor, compared: Sequence[int] | None = None) -> None:
        super().__init__()
        self.compared = compared
        self.register_buffer("references", F.normalize(references, dim=1))
        self.register_buffer("furthest", torch.tensor(2.0))

    def distances(self, embeddings: Tensor) -> Tensor:
        return 1 - F.normalize(embeddings, dim=1) @ self.references.T

    def calibrate(self, embeddings: Tensor, is_copy: Tensor) -> None:
        """`is_copy` is (embeddings, references): an image does not vouch for itself."""
        nearest = self.distances(embeddings).masked_fill(is_copy, 2).amin(dim=1).sort().values
        self.furthest.copy_(nearest[min(len(nearest), math.ceil((len(nearest) + 1) * (1 - _FALSE_ALARMS))) - 1])

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.distances(embeddings).amin(dim=1) > self.furthest
