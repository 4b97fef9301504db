"""Self-training: the head's own answers for unlabelled images become soft labels, which it then learns from too."""

import math
from dataclasses import replace

import numpy as np
import torch

from regraft.base.progress import progress
from regraft.data.store import PixelStore
from regraft.features.extraction import Features, tensors
from regraft.learners.context import FitContext
from regraft.learners.costs import MARGIN, solving_seconds
from regraft.learners.probe import standardising_head
from regraft.learners.ridge import Candidate, PseudoLabels
from regraft.runtime.processes import broadcast, process_count
from regraft.search.proposal import Proposal, spare_seconds, width_of

_LEAST_IMAGES = 16
_ROUNDS = 3
_STRAY_SHARE = 0.02


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    if (unlabelled := context.unlabelled) is None or not best.score.images:
        return None
    seconds = _seconds_for(context, best, min(len(unlabelled), _LEAST_IMAGES)) if context.budget else 0
    return Proposal("learning from the unlabelled images", seconds, lambda: _run(context, best, unlabelled), None)


def _seconds_for(context: FitContext, best: Candidate, images: int, extracted: int = 0) -> float:
    width = width_of(best)
    extracting = MARGIN * (images - extracted) * context.seconds_per_image(*best.branches)
    solving = solving_seconds(len(context.train) + images, width)
    return extracting + solving + 2 * solving_seconds(len(context.sample.rows) + images, width)


def _run(context: FitContext, best: Candidate, unlabelled: PixelStore) -> Candidate | None:
    sample, features = context.sample, _affordable_features(context, best, unlabelled)
    known = tensors(context.features(best.branches), sample.rows)
    head = standardising_head(known, 1, best.kernel_weights)
    embeddings = torch.cat([head.embed(known), head.embed(tensors(features))])
    kernel, count = embeddings @ embeddings.T, len(sample.rows)

    groups = torch.from_numpy(sample.folds.groups)
    usual = kernel[:count, :count].masked_fill(groups[:, None] == groups, -1).amax(dim=1).quantile(_STRAY_SHARE)
    if not len(kept := (kernel[count:, :count].amax(dim=1) >= usual).nonzero()[:, 0]):
        return None
    used = torch.cat([torch.arange(count), count + kept])
    kernel = kernel[used[:, None], used]

    calibration, validated = context.task.new_calibration(), sample.folds.validated
    calibration.fit(best.out_of_fold[validated], sample.targets[validated])
    first = sample.ridge.fit(embeddings[:count])
    scores = embeddings[count + kept] @ first.weight.T + first.bias
    for _ in range(_ROUNDS):
        targets, weights = context.task.pseudo_labels(scores, calibration, context.probe.targets)
        out_of_fold, scores = (
            sample.ridge.with_pseudo_labels(targets, weights).fit_kernel(kernel)[0].tensor_split([count])
        )

    before, after = best.score.value or 0, sample.score(out_of_fold, 0).value or 0
    if broadcast((before - after) * count > 1 + math.sqrt(count * (1 - before))):
        return None
    return replace(best, pseudo_labels=PseudoLabels([stage[kept.numpy()] for stage in features], targets, weights))


def _affordable_features(context: FitContext, best: Candidate, unlabelled: PixelStore) -> Features:
    """Return the features of as many of the images as the time allows, in a random order."""
    order = np.random.default_rng(context.settings.seed).permutation(len(unlabelled))
    step = 2 * context.inference.workers * process_count() * context.inference.batch_size(224)
    parts: list[Features] = []
    with progress("Reading unlabelled images", len(order)) as advance:
        for start in range(0, len(order), step):
            if parts and context.budget:
                needed = _seconds_for(context, best, start + step, extracted=start)
                if broadcast(needed > spare_seconds(context, best)):
                    break
            parts.append(context.extractor(best.branches, unlabelled.subset(order[start : start + step])))
            advance(len(parts[-1][0]))
    return [np.concatenate(stage) for stage in zip(*parts, strict=True)]
