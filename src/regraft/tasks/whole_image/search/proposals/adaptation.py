"""LoRA on the encoder, trained through the projector so that the projector takes on the specialisation.

Adapted features have seen their labels. So two trial runs each train on half of the images and are scored on the rest,
and only if they win is a third run trained on all.
"""

from dataclasses import replace

import numpy as np
import torch

from regraft.core.processes import broadcast
from regraft.core.settings import PretrainSettings
from regraft.features.branch import Branch
from regraft.networks.augment.presets import Preset, View
from regraft.networks.augment.views import Viewer
from regraft.networks.encoders.lora import attention_layers, lora
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.projector import Projector
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.learners.ridge import Candidate
from regraft.tasks.whole_image.learners.supervised_loss import Supervised
from regraft.tasks.whole_image.search.proposal import (
    Proposal,
    adding_seconds,
    has_room_to_gain,
    reserved_seconds,
    spare_seconds,
)
from regraft.train.batches import LiveViews
from regraft.train.loop import Loop

_LEAST_GAIN = 0.005
# The adapted branch's possible weights in the joined head. A high one helps where the frozen encoder does badly.
_KERNEL_WEIGHTS = (0.2, 0.5, 0.8)
_SIZE_FACTOR = 0.75
_BATCH_SIZE = 16
_STEPS = 90  # on all images; a trial run takes half as many
_PROJECTOR_HIDDEN = 1024
_TRAINING_OVER_INFERENCE = 3.2  # the cost of a training step, in forward passes
_CROPS = Preset(View(crop="random", crop_area=(0.5, 1.0)))  # no flip, turn or colour change, which can alter a label


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    settings, sample = context.settings, context.sample
    if settings.head != "joined" or settings.scratch or settings.cut or not attention_layers(context.encoder):
        return None
    halves = [np.flatnonzero(sample.folds.ids % 2 == half) for half in (0, 1)]
    if len(sample.rows) < len(context.train) or min(map(len, halves)) < _BATCH_SIZE:
        return None
    if not has_room_to_gain(context, best):
        return None
    pace = context.seconds_per_image(context.branch) * _SIZE_FACTOR**2
    training = 2 * _STEPS * _BATCH_SIZE * _TRAINING_OVER_INFERENCE * pace
    seconds = training + 3 * adding_seconds(context, best, pace) + reserved_seconds(context, best, pace)
    return Proposal(
        "retraining part of the network on your images", seconds, lambda: _run(context, best, halves), _LEAST_GAIN
    )


def _run(context: FitContext, best: Candidate, halves: list[np.ndarray]) -> Candidate:
    sample = best.probe
    frozen = torch.tensordot(best.kernel_weights, sample.kernels(context.features(best.branches)), dims=1)
    trials = {weight: best.out_of_fold.clone() for weight in _KERNEL_WEIGHTS}
    for trained, scored in (halves, halves[::-1]):
        branch = _adapted_branch(context, best, trained, _STEPS // 2)
        adapted = sample.kernels(context.features([branch])).mean(dim=0)
        for weight, out_of_fold in trials.items():
            out_of_fold[scored] = sample.ridge.fit_kernel(frozen.lerp(adapted, weight))[0][scored]
    errors = {weight: sample.ridge.error_of(scores) for weight, scores in trials.items()}
    best_weight = broadcast(min(errors, key=errors.__getitem__))
    out_of_fold = trials[best_weight]
    score = sample.score(out_of_fold, errors[best_weight])
    if broadcast(score.error >= (1 - _LEAST_GAIN) * best.score.error):
        return replace(best, score=score)  # the search drops it, and reports this score

    branch = _adapted_branch(context, best, sample.rows, _STEPS)
    context.features([branch])  # now, so that the time is counted for this attempt
    return replace(_joined(best, branch, best_weight), out_of_fold=out_of_fold, score=score)


def _joined(best: Candidate, branch: Branch, weight: float) -> Candidate:
    added_weights = torch.full((len(branch.stages),), weight / len(branch.stages))
    kernel_weights = torch.cat([best.kernel_weights * (1 - weight), added_weights])
    return replace(best, branches=[*best.branches, branch], kernel_weights=kernel_weights)


def _adapted_branch(context: FitContext, best: Candidate, rows: np.ndarray, steps: int) -> Branch:
    assert context.budget is not None
    task, seed = context.task, context.settings.seed
    settings = PretrainSettings(
        encoder=context.settings.encoder,
        size=context.settings.size or context.encoder.scaled_size(_SIZE_FACTOR),
        optimiser="adamw",
        lr=2e-3,
        weight_decay=0.05,
        clip_gradients=1.0,
        batch_size=_BATCH_SIZE,
        epochs=max(1, round(steps / (len(rows) // _BATCH_SIZE))),
        warmup_epochs=2,
        seed=seed,
        precision=context.settings.precision,
    )
    encoder, store = open_encoder(settings), context.train.subset(rows)
    views = LiveViews(Viewer(store, encoder.spec.size, context.fabric.device), _CROPS, 1, seed)
    afterwards = adding_seconds(context, best, context.seconds_per_image(context.branch))
    budget = context.budget.less(context.budget.left - spare_seconds(context, best) + afterwards)
    with seeded(seed, 1), lora(encoder):
        projector = Projector(encoder.width, _PROJECTOR_HIDDEN)
        head = torch.nn.Sequential(projector, torch.nn.Linear(projector.out_features, task.output_count))
        objective = Supervised(encoder, head, torch.ones(len(store.images.classes)), loss=task.loss(store.images))
        Loop(objective, views, settings, context.fabric, budget=budget).train()
    return Branch(encoder, encoder.stages, is_adapted=True)
