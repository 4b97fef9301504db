"""What a probe on frozen features says of the labels: which look wrong, and whether more of them would help."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.data.folds import sample_by_class
from regraft.learners.context import FitContext, FitResult
from regraft.learners.probe import Probe
from regraft.measure.ridge import USUAL_PENALTY

_STIFF_PENALTY = 0.3  # so that one wrong label does not drag its neighbours along
_DRAWS = 8
_CURVE_POINTS = 6


class Doubt(NamedTuple):
    row: int  # among the training images
    likelier: str  # label


class CurvePoint(NamedTuple):
    labels: int
    score: float
    spread: float  # the standard deviation between draws


def doubtful_labels(context: FitContext, result: FitResult) -> list[Doubt]:
    """Return the training images whose labels the other labels contradict, most doubtful first."""
    probe = context.probe
    rows = np.flatnonzero(probe.folds.validated)
    if not len(rows):
        return []
    scores = probe.fit_head(result.frozen_features, penalties=[_STIFF_PENALTY])[1].out_of_fold
    return [Doubt(int(rows[place]), label) for place, label in context.task.doubts(scores[rows], probe.targets[rows])]


def learning_curve(context: FitContext, result: FitResult) -> list[CurvePoint]:
    """Return the score of heads that are fitted on more and more of the labels, each measured on the rest."""
    sample = context.sample
    kernel, strata = sample.kernels(result.frozen_features).mean(dim=0), sample.folds.strata
    count = len(np.unique(strata))
    points = []
    for each_stratum in np.unique(np.geomspace(1, max(1, 0.8 * len(strata) / count), _CURVE_POINTS).astype(int)):
        draws = (sample_by_class(strata, each_stratum * count, seed, least_a_class=1) for seed in range(_DRAWS))
        if scores := [score for rows in draws if (score := _score_on_the_rest(sample, kernel, rows)) is not None]:
            points.append(CurvePoint(int(each_stratum * count), float(np.mean(scores)), float(np.std(scores))))
    return points


def _score_on_the_rest(sample: Probe, kernel: Tensor, rows: np.ndarray) -> float | None:
    groups = sample.folds.groups
    if not len(rest := np.flatnonzero(~np.isin(groups, groups[rows]))):
        return None
    targets = sample.targets[rows].float()
    coefficients = torch.linalg.solve(kernel[rows][:, rows] + USUAL_PENALTY * torch.eye(len(rows)), targets)
    return sample.task.metric(kernel[rest][:, rows] @ coefficients, sample.targets[rest], groups[rest])[0]
