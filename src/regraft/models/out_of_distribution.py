"""Telling when an image is unlike those that a model was trained on, which `predict` calls `unfamiliar`."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_REFERENCES = 1000
_FALSE_ALARMS = 0.05


def joint_embedding(features: Sequence[Tensor]) -> Tensor:
    """Return the stages side by side as vectors of length 1.

    They are not standardised, as that would hide how a whole domain differs from the training images.
    """
    return torch.cat([F.normalize(stage, dim=1) for stage in features], dim=1) / len(features) ** 0.5


class OutOfDistributionDetector(nn.Module):
    """An image is unfamiliar if it is further from its nearest reference than nearly all held-out images are.

    `references` are the embeddings of some training images. `compared` lists the stages that make up an embedding, by
    their places among those of all branches; None stands for the head's own embedding.
    """

    references: Tensor
    furthest: Tensor

    def __init__(self, references: Tensor, compared: Sequence[int] | None = None) -> None:
        super().__init__()
        self.compared = compared
        self.register_buffer("references", F.normalize(references, dim=1))
        self.register_buffer("furthest", torch.tensor(2.0))

    def embed(self, features: Sequence[Tensor], head_embeddings: Tensor) -> Tensor:
        if self.compared is None:
            return F.normalize(head_embeddings, dim=1)
        return joint_embedding([features[place] for place in self.compared])

    def forward(self, embeddings: Tensor) -> Tensor:
        return self._distances(embeddings).amin(dim=1) > self.furthest

    def calibrate(self, embeddings: Tensor, same_group: Tensor) -> None:
        """Set the threshold. `same_group` is (embeddings, references), so that no image vouches for its own copy."""
        nearest = self._distances(embeddings).masked_fill(same_group, 2).amin(dim=1).sort().values
        self.furthest.copy_(nearest[min(len(nearest), math.ceil((len(nearest) + 1) * (1 - _FALSE_ALARMS))) - 1])

    def _distances(self, embeddings: Tensor) -> Tensor:
        return 1 - F.normalize(embeddings, dim=1) @ self.references.T

    def to_json(self) -> dict[str, Any]:
        return {"references": len(self.references), "compared": self.compared}

    @classmethod
    def from_json(cls, stored: dict[str, Any], stage_widths: Sequence[int], head_width: int) -> Self:
        compared = stored.get("compared")
        width = head_width if compared is None else sum(stage_widths[place] for place in compared)
        return cls(torch.zeros(stored["references"], width), compared)
