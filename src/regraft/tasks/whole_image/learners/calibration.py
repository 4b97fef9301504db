"""The last step of every learner of whole images: from a trained head to a model whose confidence can be trusted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from regraft.data.folds import Folds
from regraft.data.images.items import RANDOM, ways_picked
from regraft.features.branch import Branch
from regraft.networks.heads import Head
from regraft.tasks.task import Evaluation, Outputs, outputs_of_row
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.network import Network
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector
from regraft.tasks.whole_image.task import ImageTask

_MOST_THRESHOLD_IMAGES = 2000
_CALIBRATION_FOLDS = 5
_MOST_CALIBRATION_VALUES = 5_000_000


class Embedded(NamedTuple):
    """Some training images, as the out-of-distribution detector compares them."""

    rows: np.ndarray
    embeddings: Tensor


def calibrated_model(
    context: FitContext,
    *,
    branches: Sequence[Branch],
    head: Head,
    cut: str,
    references: Embedded,
    compared: Sequence[int] | None,
    held_out: Embedded,
    scores: Tensor,
    is_cross_validated: bool,
) -> tuple[Model[Any, Any], Evaluation[Any] | None]:
    """Return the finished model, and its outputs and metrics on the held-out training images, if there are any.

    `references` are images that the head was trained on. `scores` are those of `held_out`, each from a head that was
    not trained on that image.
    """
    task, groups = context.task, context.folds.groups
    ood_detector = OutOfDistributionDetector.fitted(references.embeddings, compared)
    rows, embeddings = held_out if len(held_out.rows) else references
    stride = len(rows) // _MOST_THRESHOLD_IMAGES + 1
    ood_detector.set_threshold(
        ood_detector.held_out_novelty(embeddings[::stride], groups[rows[::stride]], groups[references.rows])
    )

    calibration, evaluation, point = task.new_calibration(), None, None
    if len(held_out.rows):
        images, folds = context.train.images.subset(held_out.rows), context.folds.subset(held_out.rows)
        targets = context.probe.targets[held_out.rows]
        calibration.fit(scores, targets)
        point = calibration.set_threshold(scores, targets, folds.groups)
        outputs = _cross_fitted_outputs(task, scores, targets, folds)

        def evaluated(rows: np.ndarray) -> Evaluation[Any]:
            own, own_outputs = images.subset(rows), outputs_of_row(outputs, rows)
            metrics = task.metrics(own, own_outputs, folds.groups[rows])
            return Evaluation(own, own_outputs, task.cross_validated(metrics) if is_cross_validated else metrics)

        drawn = np.flatnonzero([way == RANDOM for way in ways_picked(images.items)])
        evaluation = replace(evaluated(np.arange(len(images))), at_random=evaluated(drawn) if len(drawn) else None)

    if task.alarm and point is None:
        raise task.alarm.lacks_held_out_images()

    network = Network(branches, head, calibration, ood_detector)
    model: Model[Any, Any] = Model(
        task, network, head=context.settings.head, cut=cut, scale=context.train.scale, inference=context.inference
    )
    model.held_out, model.operating_point = evaluation, point
    return model, evaluation


def _cross_fitted_outputs(task: ImageTask, scores: Tensor, targets: Tensor, folds: Folds) -> Outputs:
    """Return each image's outputs under a calibration that was fitted without it.

    A threshold or an interval would otherwise be scored on the very images that set it.
    """
    outputs: Outputs = {}
    for rows in folds.merged(_CALIBRATION_FOLDS):
        others = np.setdiff1d(np.arange(len(scores)), rows)
        others = others[:: others.size * scores.shape[1] // _MOST_CALIBRATION_VALUES + 1]
        calibration = task.new_calibration()
        if len(others):
            calibration.fit(scores[others], targets[others])
            calibration.set_threshold(scores[others], targets[others], folds.groups[others])
        for name, values in calibration(scores[rows]).items():
            if name not in outputs:
                outputs[name] = np.empty((len(scores), *values.shape[1:]), values.numpy().dtype)
            outputs[name][rows] = values.numpy()
    return outputs
