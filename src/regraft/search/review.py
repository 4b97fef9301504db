"""What a probe on frozen features says of the labels: which look wrong, and whether more would help."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.data.folds import sample_by_class
from regraft.learners.probe import fit_probe
from regraft.measure.ridge import USUAL_PENALTY, GroupedRidgeCV
from regraft.search.mix import features_of, kernels_of
from regraft.search.task import Graft, Task, labelled_set

_MOST_DOUBTED = 0.2
_LEAST_LEAD = 0.05  # of another class over the label, where a perfect fit gives the label a lead of 1
_STIFF_PENALTY = 0.3  # so that one wrong label does not drag its neighbours along
_DRAWS = 8


class Doubt(NamedTuple):
    row: int
    likelier: int  # class


class CurvePoint(NamedTuple):
    labels: int
    accuracy: float
    spread: float  # between draws


class Review(NamedTuple):
    doubts: list[Doubt]  # most doubtful first
    curve: list[CurvePoint]


def review(task: Task, graft: Graft) -> Review:
    labels, features = task.train.images.labels, features_of(graft.frozen, task.train)
    rows, sample = task.sample
    kernel = kernels_of(features, rows).mean(dim=0)
    labelled, scores = labelled_set(labels, task.groups, task.classes), graft.training_scores
    if scores is None or len(rows) == len(labels):  # a large set is not solved again
        scores = fit_probe(features, labelled, penalties=[_STIFF_PENALTY])[1].held_out
    return Review(_doubts(scores[labelled.validated], labelled), _curve(kernel, sample, task.groups[rows]))


def _doubts(scores: Tensor, labelled: GroupedRidgeCV) -> list[Doubt]:
    """`scores` are those of the validated images."""
    rows, (best, likelier) = np.flatnonzero(labelled.validated), scores.max(dim=1)
    leads = best - scores.gather(1, labelled.labels[rows, None])[:, 0]
    worst = leads.argsort(descending=True)[: int(_MOST_DOUBTED * len(labelled.labels))].tolist()
    return [Doubt(int(rows[place]), int(likelier[place])) for place in worst if leads[place] > _LEAST_LEAD]


def _curve(kernel: Tensor, sample: GroupedRidgeCV, groups: np.ndarray) -> list[CurvePoint]:
    """Heads on random parts of the labels, each scored on the rest."""
    labels, points = sample.labels.numpy(), []
    targets = torch.nn.functional.one_hot(sample.labels).float()
    each_class = np.unique(np.geomspace(1, max(1, 0.8 * len(labels) / sample.classes), 6).astype(int))
    for count in (each_class * sample.classes).tolist():
        accuracies = []
        for seed in range(_DRAWS):
            rows = sample_by_class(labels, count, seed, least_a_class=1)
            if len(rest := np.flatnonzero(~np.isin(groups, groups[rows]))):
                weights = torch.linalg.solve(
                    kernel[rows][:, rows] + USUAL_PENALTY * torch.eye(len(rows)), targets[rows]
                )
                accuracies.append(np.mean((kernel[rest][:, rows] @ weights).argmax(dim=1).numpy() == labels[rest]))
        if accuracies:
            points.append(CurvePoint(count, float(np.mean(accuracies)), float(np.std(accuracies))))
    return points
