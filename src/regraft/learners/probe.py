"""The fast probe: how well a linear head on some features tells the classes apart, on images that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regraft.measure.ridge import PENALTIES, GroupedRidgeCV, Ridge
from regraft.measure.scores import wilson_interval
from regraft.networks.heads import JoinedHead


@dataclass(frozen=True)
class CVScore:
    """Some features' result on held-out training images."""

    right: int
    images: int
    error: float  # smoother than the accuracy, so choices go by it; lower is better

    @property
    def accuracy(self) -> float | None:
        return self.right / self.images if self.images else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return wilson_interval(self.right, self.images) if self.images else None


def tensors(features: Sequence[np.ndarray]) -> list[Tensor]:
    return [torch.from_numpy(np.asarray(array)) for array in features]


def standardised_head(features: Sequence[np.ndarray], classes: int) -> JoinedHead:
    head = JoinedHead([array.shape[1] for array in features], classes).requires_grad_(False)
    for standardise, values in zip(head.standardise, tensors(features), strict=True):
        standardise.fit(values)  # type: ignore[operator]
    return head


def fit_probe(
    features: Sequence[np.ndarray],
    labelled: GroupedRidgeCV,
    shares: Tensor | None = None,
    penalties: Sequence[float] = PENALTIES,
) -> tuple[JoinedHead, Ridge]:
    head = standardised_head(features, labelled.classes)
    if shares is not None:
        head.shares.copy_(shares)
    ridge = labelled.fit(head.embed(tensors(features)), penalties)
    head.classifier.load_state_dict({"weight": ridge.weight, "bias": ridge.bias})
    return head, ridge


def verdict_of(held_out: Tensor, error: float, labelled: GroupedRidgeCV) -> CVScore:
    is_right = (held_out.argmax(dim=1) == labelled.labels).numpy()
    return CVScore(int(is_right[labelled.validated].sum()), int(labelled.validated.sum()), error)


def probe(features: np.ndarray, labelled: GroupedRidgeCV) -> CVScore:
    ridge = fit_probe([features], labelled)[1]
    return verdict_of(ridge.held_out, ridge.error, labelled)
