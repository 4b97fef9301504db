"""What a probe on frozen features says of the labels: which look wrong, and whether more of them would help."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.features.extraction import tensors
from regraft.features.ridge import USUAL_PENALTY
from regraft.networks.heads import standardising_head
from regraft.tasks.whole_image.learners.context import FitContext, FitResult
from regraft.tasks.whole_image.learners.probe import Probe

_STIFF_PENALTY = 1.0  # so that one wrong label does not drag its neighbours along
_MOST_IMAGES_TO_INVERT = 2500
_DRAWS = 8
_CURVE_POINTS = 6
_SMALLEST_SHARE = 0.05
_LARGEST_SHARE = 0.8


class Doubt(NamedTuple):
    row: int  # among the training images
    likelier: str  # label


class CurvePoint(NamedTuple):
    labels: int
    score: float
    spread: float  # the standard deviation between draws


def doubtful_labels(context: FitContext, result: FitResult) -> list[Doubt]:
    """Return the training images whose labels the other labels contradict, most doubtful first."""
    images = context.train.images
    probe = replace(context.probe, weights=context.task.review_weights(images)[images.labels])
    rows = np.flatnonzero(probe.folds.validated)
    if not len(rows):
        return []
    if len(images) <= _MOST_IMAGES_TO_INVERT:  # for one penalty, that is several times quicker than a decomposition
        stages = tensors(result.frozen_features)
        embeddings = standardising_head(stages, 1).embed(stages)
        scores = probe.ridge.fit_kernel(embeddings @ embeddings.T, _STIFF_PENALTY)[0]
    else:
        scores = probe.fit_head(result.frozen_features, penalties=[_STIFF_PENALTY])[1].out_of_fold
    targets = probe.targets
    if len(rows) < len(scores):
        scores, targets = scores[rows], targets[rows]
    return [Doubt(int(rows[place]), label) for place, label in context.task.doubts(scores, targets)]


def learning_curve(context: FitContext, result: FitResult) -> list[CurvePoint]:
    """Return the score of heads that are fitted on more and more of the labels, each measured on the rest.

    Every draw takes the same share of each stratum, and so does what it leaves. An even draw would use up a rare class,
    and the line would then show a change of the scored images, not of the model.
    """
    sample = context.sample
    kernel, images = sample.kernels(result.frozen_features).mean(dim=0), len(sample.rows)
    least = min(_LARGEST_SHARE, max(_SMALLEST_SHARE, len(np.unique(sample.folds.strata)) / images))
    points: dict[int, CurvePoint] = {}
    for share in np.geomspace(least, _LARGEST_SHARE, _CURVE_POINTS):
        draws = [split for seed in range(_DRAWS) if len((split := sample.folds.split(1 - share, seed))[1])]
        if draws:
            scores = [_score(sample, kernel, *draw) for draw in draws]
            labels = round(float(np.mean([len(rows) for rows, _ in draws])))
            points[labels] = CurvePoint(labels, float(np.mean(scores)), float(np.std(scores)))
    return list(points.values())


def _score(sample: Probe, kernel: Tensor, rows: np.ndarray, rest: np.ndarray) -> float:
    targets, weights = sample.targets[rows].float(), sample.weights[rows]
    mean = weights @ targets / weights.sum()
    coefficients = torch.linalg.solve(kernel[rows][:, rows] + torch.diag(USUAL_PENALTY / weights), targets - mean)
    scores = kernel[rest][:, rows] @ coefficients + mean
    return sample.task.metric(scores, sample.targets[rest], sample.folds.groups[rest])[0]
