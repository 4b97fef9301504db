"""Telling when an image is unlike those that a model was trained on, which `predict` calls `unfamiliar`.

An image's novelty is the part of its embedding that the embeddings of some training images cannot explain: the
posterior variance of a Gaussian process with the cosine kernel. The distance to the nearest of them says less, as the
images of a varied class are all far from each other.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.networks.pooling import joint_embedding

MOST_REFERENCES = 1000
FALSE_ALARMS = 0.05
_NOISE = 0.1  # the Gaussian process's, beside a prior variance of 1


class OutOfDistributionDetector(nn.Module):
    """An image is unfamiliar if it is more novel than nearly all held-out training images are.

    `references` are the embeddings of some training images. `compared` lists the stages that make up an embedding, by
    their places among those of all branches; None stands for the head's own embedding.
    """

    references: Tensor
    inverse_kernel: Tensor | None  # without one, novelty is the distance to the nearest reference
    furthest: Tensor

    def __init__(self, references: Tensor, compared: Sequence[int] | None = None) -> None:
        super().__init__()
        self.compared = compared
        self.register_buffer("references", F.normalize(references, dim=1))
        self.register_buffer("inverse_kernel", None)
        self.register_buffer("furthest", torch.tensor(2.0))

    @classmethod
    def fitted(cls, references: Tensor, compared: Sequence[int] | None = None) -> Self:
        """Return a detector that can measure novelty, and whose threshold is still to be set."""
        detector = cls(references, compared)
        kernel = detector.references.double() @ detector.references.double().T
        detector.inverse_kernel = torch.linalg.inv(kernel + _NOISE * torch.eye(len(kernel))).float()
        return detector

    def embed(self, features: Sequence[Tensor], head_embeddings: Tensor) -> Tensor:
        if self.compared is None:
            return F.normalize(head_embeddings, dim=1)
        return joint_embedding([features[place] for place in self.compared])

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.novelty(embeddings) > self.furthest

    def novelty(self, embeddings: Tensor) -> Tensor:
        cosines = F.normalize(embeddings, dim=1) @ self.references.T
        if self.inverse_kernel is None:
            return 1 - cosines.amax(dim=1)
        return 1 - (cosines @ self.inverse_kernel * cosines).sum(dim=1)

    def held_out_novelty(self, embeddings: Tensor, groups: np.ndarray, reference_groups: np.ndarray) -> Tensor:
        """Return the novelty that each training image would have if no image of its group were a reference."""
        assert self.inverse_kernel is not None
        novelty = self.novelty(embeddings)
        coefficients = F.normalize(embeddings, dim=1) @ self.references.T @ self.inverse_kernel
        for group in np.intersect1d(groups, reference_groups):
            rows, removed = np.flatnonzero(groups == group), np.flatnonzero(reference_groups == group)
            own = coefficients[rows][:, removed]
            # Removing some references gives back the variance that they explained, by the inverse of a block matrix.
            novelty[rows] += (torch.linalg.solve(self.inverse_kernel[removed][:, removed], own.T).T * own).sum(dim=1)
        return novelty

    def set_threshold(self, held_out_novelty: Tensor) -> None:
        """Set it at the conformal quantile, which a new image of the same kind passes with the chance FALSE_ALARMS."""
        count = len(held_out_novelty)
        self.furthest.copy_(held_out_novelty.kthvalue(min(count, math.ceil((count + 1) * (1 - FALSE_ALARMS)))).values)

    def to_json(self) -> dict[str, Any]:
        novelty = "nearest" if self.inverse_kernel is None else "variance"
        return {"references": len(self.references), "compared": self.compared, "novelty": novelty}

    @classmethod
    def from_json(cls, stored: dict[str, Any], stage_widths: Sequence[int], head_width: int) -> Self:
        compared, count = stored["compared"], stored["references"]
        if not 0 < count <= MOST_REFERENCES:
            raise ValueError(f"there cannot be {count} references")
        width = head_width if compared is None else sum(stage_widths[place] for place in compared)
        detector = cls(torch.zeros(count, width), compared)
        if stored["novelty"] == "variance":
            detector.inverse_kernel = torch.zeros(count, count)
        return detector
