"""LoRA on the encoder, trained through the projector so that the projector takes on the specialisation.

Adapted features have seen their labels. So two trial runs each train on half of the images and are scored on the rest,
and only if they win is a third run trained on all.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.core.settings import PretrainSettings
from regraft.features.branch import Branch
from regraft.networks.augment.presets import Preset, View
from regraft.networks.augment.views import Viewer
from regraft.networks.encoders.lora import attention_layers, lora
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.projector import Projector
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.whole_image.learners.context import FitContext, lowest
from regraft.tasks.whole_image.learners.ridge import Candidate
from regraft.tasks.whole_image.learners.supervised_loss import Supervised
from regraft.tasks.whole_image.search.proposal import (
    Proposal,
    adding_seconds,
    has_room_to_gain,
    outer_folds,
    reserved_seconds,
    spare_seconds,
)
from regraft.train.batches import LiveViews
from regraft.train.loop import Loop

# The adapted branch's possible weights in the joined head. A high one helps where the frozen encoder does badly.
_KERNEL_WEIGHTS = (0.2, 0.5, 0.8)
_BATCH_SIZE = 16
_PROJECTOR_HIDDEN = 1024
_TRAINING_OVER_INFERENCE = 3.2  # the cost of a training step, in forward passes
_CROPS = Preset(View(crop="random", crop_area=(0.5, 1.0)))  # no flip, turn or colour change, which can alter a label


class Plan(NamedTuple):
    size_factor: float  # of the encoder's image size
    steps: int  # on all images; a trial run takes half as many


THOROUGH, BRIEF = Plan(0.75, 90), Plan(0.44, 45)  # the brief one takes a sixth of the time


def propose(context: FitContext, best: Candidate, *, least_gain: float = 0.005) -> Proposal | None:
    settings, sample = context.settings, context.sample
    if settings.head != "joined" or settings.scratch or settings.cut or not attention_layers(context.encoder):
        return None
    halves = [np.flatnonzero(sample.folds.ids % 2 == half) for half in (0, 1)]
    if len(sample.rows) < len(context.train) or min(map(len, halves)) < _BATCH_SIZE:
        return None
    if not has_room_to_gain(context, best):
        return None
    plan = THOROUGH if _seconds(context, best, THOROUGH) < spare_seconds(context, best) else BRIEF
    name, run = "retraining part of the network on your images", partial(_run, context, halves, plan, least_gain)
    return Proposal(name, _seconds(context, best, plan), run, least_gain, is_nested=False)


def _seconds(context: FitContext, best: Candidate, plan: Plan) -> float:
    pace = context.seconds_per_image(context.branch) * (1 if context.settings.size else plan.size_factor**2)
    training = 2 * plan.steps * _BATCH_SIZE * _TRAINING_OVER_INFERENCE * pace
    return training + 3 * adding_seconds(context, best, pace) + reserved_seconds(context, best, pace)


def _run(context: FitContext, halves: list[np.ndarray], plan: Plan, least_gain: float, best: Candidate) -> Candidate:
    sample = best.probe
    frozen = torch.tensordot(best.kernel_weights, sample.kernels(context.features(best.branches)), dims=1)
    trials = [best.out_of_fold.clone() for _ in _KERNEL_WEIGHTS]
    for trained, scored in (halves, halves[::-1]):
        branch = adapted_branch(context, best, trained, plan._replace(steps=plan.steps // 2))
        adapted = sample.kernels(context.features([branch])).mean(dim=0)
        for weight, scores in zip(_KERNEL_WEIGHTS, trials, strict=True):
            scores[scored] = sample.ridge.fit_kernel(frozen.lerp(adapted, weight))[0][scored]
    tried = replace(best, out_of_fold=_nested_scores(best, trials))
    if not lowest([(1 - least_gain) * best.error, tried.error]):
        return tried  # the search drops it, and reports this score

    branch = adapted_branch(context, best, sample.rows, plan)
    context.features([branch])  # now, so that the time is counted for this attempt
    return joined(tried, branch, _KERNEL_WEIGHTS[lowest([sample.ridge.error_of(scores) for scores in trials])])


def _nested_scores(best: Candidate, trials: list[Tensor]) -> Tensor:
    """Return each outer fold's scores from the trial that does best on the other folds."""
    nested = best.out_of_fold.clone()
    for rows in outer_folds(best.probe):
        others = best.probe.without(rows)
        nested[rows] = trials[lowest([others.ridge.error_of(scores[others.rows]) for scores in trials])][rows]
    return nested


def joined(best: Candidate, branch: Branch, weight: float) -> Candidate:
    added_weights = torch.full((len(branch.stages),), weight / len(branch.stages))
    kernel_weights = torch.cat([best.kernel_weights * (1 - weight), added_weights])
    return replace(best, branches=[*best.branches, branch], kernel_weights=kernel_weights)


def adapted_branch(context: FitContext, best: Candidate, rows: np.ndarray, plan: Plan) -> Branch:
    assert context.budget is not None
    task, seed = context.task, context.settings.seed
    settings = PretrainSettings(
        encoder=context.settings.encoder,
        size=context.settings.size or context.encoder.scaled_size(plan.size_factor),
        optimiser="adamw",
        lr=2e-3,
        weight_decay=0.05,
        clip_gradients=1.0,
        batch_size=_BATCH_SIZE,
        epochs=max(1, round(plan.steps / (len(rows) // _BATCH_SIZE))),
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
    return Branch(context.compacted(encoder), encoder.stages, is_adapted=True)
