"""Learning from unlabelled images: the head's own guesses for them become soft labels."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from regraft.base.progress import progress
from regraft.data.store import PixelStore
from regraft.learners.probe import standardised_head, tensors, verdict_of
from regraft.measure.pseudo_labels import balanced_pseudo_labels
from regraft.measure.scores import calibrating_factor
from regraft.runtime.processes import broadcast, process_count
from regraft.search.costs import MARGIN, solving_seconds, spare_seconds, width_of
from regraft.search.mix import Guesses, Mix, Proposal
from regraft.search.task import Task

_LEAST_IMAGES, _RESERVED_IMAGES = 16, 300
_ROUNDS = 3
_SHARPENING = 2.0
_SAY = 0.5  # of a sure guess, beside a label's
_STRAY_SHARE = 0.02  # an image is left out if fewer of the labelled ones lie as far from their nearest


def reserved_seconds(task: Task, pace: float) -> float:
    """What a proposal that seldom gains much must leave for this one."""
    return MARGIN * pace * min(len(task.unlabelled or ()), _RESERVED_IMAGES)


def propose(task: Task, best: Mix) -> Proposal | None:
    labelled = task.sample.labelled
    if (unlabelled := task.unlabelled) is None or not best.verdict.images or labelled.classes < task.classes:
        return None
    least = min(len(unlabelled), _LEAST_IMAGES)
    seconds = MARGIN * least * best.pace(task) + _solving(task, best, least) if task.budget else 0
    return Proposal(
        "self-training on unlabelled images", seconds, lambda: _run(task, best, unlabelled), least_gain=None
    )


def _solving(task: Task, best: Mix, images: int) -> float:
    guessing = len(task.sample.rows) + images
    return solving_seconds(len(task.train) + images, width_of(best)) + 2 * solving_seconds(guessing, width_of(best))


def _run(task: Task, best: Mix, unlabelled: PixelStore) -> Mix | None:
    (rows, labelled), features = task.sample, _affordable_features(task, best, unlabelled)
    known = [values[rows] for values in best.features(task.train)]
    head = standardised_head(known, 1)
    head.shares.copy_(best.shares)
    embeddings = torch.cat([head.embed(tensors(each)) for each in (known, features)])
    kernel, count = embeddings @ embeddings.T, len(rows)

    groups = torch.from_numpy(task.groups[rows])
    usual = kernel[:count, :count].masked_fill(groups[:, None] == groups, -1).amax(dim=1).quantile(_STRAY_SHARE)
    if not len(kept := (kernel[count:, :count].amax(dim=1) >= usual).nonzero()[:, 0]):
        return None
    used = torch.cat([torch.arange(count), count + kept])
    kernel = kernel[used[:, None], used]

    factor = _SHARPENING * calibrating_factor(best.held_out[labelled.validated], labelled.labels[labelled.validated])
    shares = torch.bincount(torch.from_numpy(task.train.images.labels)) / len(task.train)
    first = labelled.fit(embeddings[:count])
    scores: Tensor = embeddings[count + kept] @ first.weight.T + first.bias
    for _ in range(_ROUNDS):
        targets = balanced_pseudo_labels(factor * scores, shares)
        weights = _SAY * targets.amax(dim=1) ** 2
        # Each image's next guess comes from a fit without it, so that none confirms itself.
        held_out, scores = labelled.with_pseudo_labels(targets, weights).kernel_fit(kernel)[0].tensor_split([count])

    before, after = best.verdict, verdict_of(held_out, 0, labelled)
    if broadcast(before.right - after.right > 1 + math.sqrt(before.images - before.right)):
        return None
    return replace(best, guesses=Guesses([values[kept.numpy()] for values in features], targets, weights))


def _affordable_features(task: Task, best: Mix, unlabelled: PixelStore) -> list[np.ndarray]:
    """Of as many images as the time allows, in a random order."""
    order = np.random.default_rng(task.settings.seed).permutation(len(unlabelled))
    step = 2 * task.inference.workers * process_count() * task.inference.batch_size(224)
    parts: list[list[np.ndarray]] = []
    with progress("Reading unlabelled images", len(order)) as advance:
        for start in range(0, len(order), step):
            if parts and task.budget:
                needed = MARGIN * step * best.pace(task) + _solving(task, best, start + step)
                if broadcast(needed > spare_seconds(task, best)):
                    break
            parts.append(best.features(unlabelled.subset(order[start : start + step])))
            advance(len(parts[-1][0]))
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
