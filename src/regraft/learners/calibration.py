"""The last step of every learner of whole images: from a trained head to a model whose confidence can be trusted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.features.branch import Branch
from regraft.learners.context import FitContext
from regraft.models.model import Model, Network
from regraft.models.out_of_distribution import OutOfDistributionDetector
from regraft.networks.heads import Head
from regraft.tasks.task import Evaluation

_MOST_THRESHOLD_IMAGES = 2000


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
) -> tuple[Model[Any, Any], Evaluation[Any, Any] | None]:
    """Return the finished model, and its outputs and metrics on the held-out training images, if there are any.

    `references` are images that the head was trained on. `scores` are those of `held_out`, each from a head that was
    not trained on that image.
    """
    task, groups = context.task, context.folds.groups
    ood_detector = OutOfDistributionDetector(references.embeddings, compared)
    rows, embeddings = held_out if len(held_out.rows) else references
    stride = len(rows) // _MOST_THRESHOLD_IMAGES + 1
    same_group = groups[rows[::stride], None] == groups[references.rows]
    ood_detector.calibrate(embeddings[::stride], torch.from_numpy(same_group))

    calibration, evaluation = task.new_calibration(), None
    if len(held_out.rows):
        images = context.train.images.subset(held_out.rows)
        calibration.fit(scores, task.targets(images))
        outputs = {name: values.numpy() for name, values in calibration(scores).items()}
        evaluation = Evaluation(images, outputs, task.metrics(images, outputs, groups[held_out.rows]))

    network = Network(branches, head, calibration, ood_detector)
    scale = context.train.scale
    return Model(
        task, network, head=context.settings.head, cut=cut, scale=scale, inference=context.inference
    ), evaluation
