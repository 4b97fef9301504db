"""Self-training: the head's own answers for unlabelled images become soft labels, which it then learns from too.

Pseudo-labels carry every label that they came from. So the whole procedure is repeated without each fold's labels, and
only those nested scores say whether it helps, set the confidence, and give the accuracy that is stated.
"""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from regraft.core.processes import on_first_process, process_count
from regraft.core.progress import progress, say, warn
from regraft.core.text import counted
from regraft.data.store import PixelStore
from regraft.features.extraction import Features, tensors
from regraft.features.ridge import GroupedRidgeCV
from regraft.networks.heads import standardising_head
from regraft.networks.pooling import joint_embedding
from regraft.tasks.learner import MARGIN, OPERATIONS_A_SECOND
from regraft.tasks.whole_image.classification import Classification
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.learners.costs import solving_seconds
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.learners.ridge import TAUGHT_SHARE, Candidate, PseudoLabels
from regraft.tasks.whole_image.out_of_distribution import MOST_REFERENCES, OutOfDistributionDetector
from regraft.tasks.whole_image.search.proposal import Proposal, is_clearly_higher, spare_seconds, width_of
from regraft.tasks.whole_image.task import Calibration

_MOST_LABELS = 2000  # with more, the unlabelled images add little, and the nested folds cost minutes
_LEAST_IMAGES = 16
_ROUNDS = 3
_FOLDS = 10
_FOLDS_OF_MANY_LABELS = 4
_MANY_LABELS = 400
_NO_WEIGHT = 1e-6  # an image with this weight is scored by a fit, and has no say in it
_USUAL_QUANTILE = 0.75  # of the labelled images' novelty
_LEAST_NATIVE_SHARE = 0.5
_FOREIGN_QUANTILE = 0.98


def takes_unlabelled(labels: int) -> bool:
    """Return whether unlabelled images are of use beside so many labels, and warn if not."""
    if labels > _MOST_LABELS:
        warn(f"With over {_MOST_LABELS:,} labels, unlabelled images add too little for their cost, and are not used.")
    return labels <= _MOST_LABELS


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    if (unlabelled := context.unlabelled) is None:
        return None
    if not context.folds.validated.any():
        warn("The unlabelled images are not used: with one label a class, nothing could check that they help.")
        return None
    seconds = _seconds_for(context, best, min(len(unlabelled), _LEAST_IMAGES)) if context.budget else 0
    run = partial(_run, context, unlabelled)
    return Proposal("learning from the unlabelled images", seconds, run, None, is_nested=False)


def _run(context: FitContext, unlabelled: PixelStore, best: Candidate) -> Candidate | None:
    probe, labelled = best.with_prior(context, context.probe), context.features(best.branches)
    shuffled = unlabelled.subset(np.random.default_rng(context.settings.seed).permutation(len(unlabelled)))
    features = _affordable_features(context, best, shuffled)
    compared = [[own[place] for place in best.compared_stages] for own in (labelled, features)]
    native = on_first_process(lambda: _native_rows(probe, *compared))
    if not len(native):
        warn("The unlabelled images are not used, as most of them are unlike the labelled ones. Check their folder.")
        return None
    say(f"Using {len(native):,} of {counted(len(unlabelled), 'unlabelled image')}.")
    features = [stage[native] for stage in features]
    offsets = best.name_prior(features) if best.name_prior else None

    # Adapted features have seen every label too, so the nested folds do without them.
    kernel = _kernel(labelled, features, best.kernel_weights, best.frozen_stages)
    calibration, validated = context.task.new_calibration(), best.probe.folds.validated
    calibration.fit(best.out_of_fold[validated], best.probe.targets[validated])
    alone, taught = torch.empty(probe.targets.shape), torch.empty(probe.targets.shape)
    for rows in probe.folds.merged(_fold_count(context)):
        weights = probe.weights.index_fill(0, torch.from_numpy(rows), _NO_WEIGHT)
        before, after, _, _ = _self_train(probe, weights, kernel, calibration, offsets)
        alone[rows], taught[rows] = before[rows], before[rows].lerp(after[rows], TAUGHT_SHARE)
    if _is_clearly_worse(probe, taught, alone):
        return None

    if len(best.frozen_stages) < len(labelled):
        kernel = _kernel(labelled, features, best.kernel_weights, list(range(len(labelled))))
    _, _, targets, weights = _self_train(probe, probe.weights, kernel, calibration, offsets)
    pseudo_labels = PseudoLabels(shuffled.subset(native), features, targets, weights)
    return replace(best, probe=probe, out_of_fold=taught, pseudo_labels=pseudo_labels)


def _native_rows(probe: Probe, labelled: Features, unlabelled: Features) -> np.ndarray:
    """Return the unlabelled images that look like the labelled ones, or none if most of them do not.

    Where most are foreign, so are many of those that slip through, and they would outnumber the rest.
    """
    references = probe.sample(MOST_REFERENCES, seed=0)
    embeddings, groups = joint_embedding(tensors(labelled, references.rows)), references.folds.groups
    detector = OutOfDistributionDetector.fitted(embeddings)
    usual = detector.held_out_novelty(embeddings, groups, groups)
    novelty = detector.novelty(joint_embedding(tensors(unlabelled)))
    native_share = (novelty <= usual.quantile(_USUAL_QUANTILE)).float().mean() / _USUAL_QUANTILE
    return np.flatnonzero((novelty <= usual.quantile(_FOREIGN_QUANTILE)) & (native_share >= _LEAST_NATIVE_SHARE))


def _kernel(labelled: Features, unlabelled: Features, weights: Tensor, stages: list[int]) -> Tensor:
    """Return the joined head's kernel on some stages, for the labelled images followed by the unlabelled ones."""
    known, unknown = (tensors([features[place] for place in stages]) for features in (labelled, unlabelled))
    head = standardising_head(known, 1, weights[stages] / weights[stages].sum())
    embeddings = torch.cat([head.embed(known), head.embed(unknown)])
    return embeddings @ embeddings.T


def _self_train(
    probe: Probe, label_weights: Tensor, kernel: Tensor, calibration: Calibration, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the labelled images' out-of-fold scores before and after, and the last pseudo-labels and weights."""
    count, ridge = len(probe.rows), GroupedRidgeCV(probe.targets, probe.folds.ids, label_weights, None, probe.offsets)
    targets = torch.zeros(len(kernel) - count, probe.targets.shape[1])
    weights = torch.full((len(targets),), _NO_WEIGHT)
    before = scores = ridge.with_pseudo_labels(targets, weights, offsets).fit_kernel(kernel)[0]
    for _ in range(_ROUNDS):
        # Each image's scores come from a fit without it, so that no pseudo-label confirms itself.
        targets, weights = cast(Classification, probe.task).pseudo_labels(scores[count:], calibration, probe.targets)
        scores = ridge.with_pseudo_labels(targets, weights, offsets).fit_kernel(kernel)[0]
    return before[:count], scores[:count], targets, weights


def _is_clearly_worse(probe: Probe, scores: Tensor, baseline: Tensor) -> bool:
    """Return whether the calibrated Brier score has risen by more than its standard error."""
    validated, briers = probe.folds.validated, []
    for own in (scores[validated], baseline[validated]):
        calibration = probe.task.new_calibration()
        calibration.fit(own, probe.targets[validated])
        briers.append((calibration(own)["probabilities"] - probe.targets[validated]).square().sum(dim=1))
    return is_clearly_higher(briers[0], briers[1], standard_errors=1)


def _fold_count(context: FitContext) -> int:
    return _FOLDS_OF_MANY_LABELS if len(context.train) > _MANY_LABELS else _FOLDS


def _seconds_for(context: FitContext, best: Candidate, images: int, extracted: int = 0) -> float:
    total = len(context.train) + images
    extracting = MARGIN * (images - extracted) * context.seconds_per_image(*best.branches)
    inversions = (_fold_count(context) + 1) * (_ROUNDS + 1)
    return extracting + 2 * solving_seconds(total, width_of(best)) + inversions * 3 * total**3 / OPERATIONS_A_SECOND


def _affordable_features(context: FitContext, best: Candidate, unlabelled: PixelStore) -> Features:
    """Return the features of as many of the first images as the time allows."""
    order = np.arange(len(unlabelled))
    step = 2 * context.inference.workers * process_count() * context.inference.batch_size(224)
    parts: list[Features] = []
    with progress("Reading unlabelled images", len(order)) as advance:
        for start in range(0, len(order), step):
            if parts and context.budget:
                needed = _seconds_for(context, best, start + step, extracted=start)
                if needed > spare_seconds(context, best):
                    break
            parts.append(context.extractor(best.branches, unlabelled.subset(order[start : start + step])))
            advance(len(parts[-1][0]))
    return [np.concatenate(stage) for stage in zip(*parts, strict=True)]
