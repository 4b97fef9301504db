"""The one probe: how well a ridge head on some features predicts the labels of images that it was not fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from regraft.data.folds import Folds, sample_by_class
from regraft.data.image_set import ImageSet
from regraft.features.extraction import tensors
from regraft.features.ridge import PENALTIES, GroupedRidgeCV, RidgeFit
from regraft.networks.heads import JoinedHead, standardising_head
from regraft.tasks.whole_image.task import CVScore, ImageTask


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe:
    """Some labelled images with their folds, ready to have features scored on them.

    It may cover only some `rows` of a larger set. Its methods always take the features of that whole set.
    """

    task: ImageTask
    targets: Tensor  # (images, outputs)
    weights: Tensor
    folds: Folds
    rows: np.ndarray
    offsets: Tensor | None = None  # a prior's scores, as (images, outputs)

    @classmethod
    def of(cls, task: ImageTask, images: ImageSet, folds: Folds) -> "Probe":
        weights = task.label_weights(images)[images.labels]
        return cls(task=task, targets=task.targets(images), weights=weights, folds=folds, rows=np.arange(len(images)))

    def subset(self, places: np.ndarray) -> "Probe":
        return Probe(
            task=self.task,
            targets=self.targets[places],
            weights=self.weights[places] / self.weights[places].mean(),
            folds=self.folds.subset(places),
            rows=self.rows[places],
            offsets=None if self.offsets is None else self.offsets[places],
        )

    def without(self, places: np.ndarray) -> "Probe":
        return self.subset(np.setdiff1d(np.arange(len(self.rows)), places))

    def sample(self, most: int, seed: int) -> "Probe":
        """Return a probe on at most `most` of the images, spread evenly over the strata."""
        return self if len(self.rows) <= most else self.subset(sample_by_class(self.folds.strata, most, seed))

    @cached_property
    def ridge(self) -> GroupedRidgeCV:
        return GroupedRidgeCV(self.targets, self.folds.ids, self.weights, self.folds.validated, self.offsets)

    def fit_head(
        self,
        features: Sequence[np.ndarray],
        kernel_weights: Tensor | None = None,
        penalties: Sequence[float] = PENALTIES,
    ) -> tuple[JoinedHead, RidgeFit]:
        """Return a linear head on the joined stages, and the ridge regression that gave it."""
        stages = tensors(features, self._selection)
        head = standardising_head(stages, self.targets.shape[1], kernel_weights)
        fit = self.ridge.fit(head.embed(stages), penalties)
        head.classifier.load_state_dict({"weight": fit.weight, "bias": fit.bias})
        return head, fit

    def kernels(self, features: Sequence[np.ndarray]) -> Tensor:
        """Return the cosines between the images that a joined head would see, as (stages, images, images)."""
        stages = tensors(features, self._selection)
        return torch.stack([vectors @ vectors.T for vectors in standardising_head(stages, 1).unit_vectors(stages)])

    def score_stage(self, features: np.ndarray) -> CVScore:
        fit = self.fit_head([features])[1]
        return self.score(fit.out_of_fold, fit.error)

    def score(self, out_of_fold: Tensor, error: float) -> CVScore:
        validated = self.folds.validated
        if not validated.any():
            return CVScore(None, None, 0, error)
        value, interval = self.task.metric(
            out_of_fold[validated], self.targets[validated], self.folds.groups[validated]
        )
        return CVScore(value, self.task.widened(value, interval), int(validated.sum()), error)

    @property
    def _selection(self) -> np.ndarray | slice:
        """The rows, as a slice if they are the leading ones, which spares a copy of the features."""
        return slice(len(self.rows)) if np.array_equal(self.rows, np.arange(len(self.rows))) else self.rows
