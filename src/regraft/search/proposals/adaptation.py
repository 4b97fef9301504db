"""A low-rank adaptation of the encoder, trained through the projector, which takes on the specialisation instead.

Adapted features have seen their labels. So two trial runs each train on half of the images and are judged on the rest,
and only if they win is a third run trained on all.
"""

from dataclasses import replace

import numpy as np
import torch

from regraft.augment.presets import Preset, View
from regraft.augment.views import Viewer
from regraft.base.settings import PretrainSettings
from regraft.learners.probe import verdict_of
from regraft.models.encoders import open_encoder
from regraft.networks.lora import attention_layers, lora
from regraft.objectives.softmax import Softmax
from regraft.runtime.processes import broadcast
from regraft.runtime.seeds import seeded
from regraft.search.costs import adding_seconds, spare_seconds
from regraft.search.mix import Mix, Proposal, kernels_of
from regraft.search.proposals.self_training import reserved_seconds
from regraft.search.sources import Reader, Source
from regraft.search.task import Task
from regraft.train.batches import LiveViews
from regraft.train.loop import Loop

NAME = "low-rank adaptation through the projector"
_ROOM_BELOW = 0.9  # above this accuracy, held-out images hold too few mistakes to show a gain
_LEAST_GAIN = 0.005
_SHARE, _SIZE_SHARE = 0.2, 0.75
_BATCH, _STEPS = 16, 90  # on all images; a trial run takes half as many
_TRAINING_OVER_INFERENCE = 3.2
_CROPS = Preset(View(crop="random", crop_area=(0.5, 1.0)))  # no flip, turn or colour change, which can alter a label


def propose(task: Task, best: Mix) -> Proposal | None:
    rows, labelled = task.sample
    halves = [np.flatnonzero(labelled.folds % 2 == half) for half in (0, 1)]
    is_open = task.settings.head == "joined" and not task.settings.scratch and not task.settings.cut
    if not is_open or not attention_layers(task.encoder) or (best.verdict.accuracy or 1) >= _ROOM_BELOW:
        return None
    if len(rows) < len(task.train) or min(map(len, halves)) < _BATCH:
        return None
    pace = task.reader.pace(task.train) * _SIZE_SHARE**2
    seconds = 2 * _STEPS * _BATCH * _TRAINING_OVER_INFERENCE * pace + 3 * adding_seconds(task, best, pace)
    return Proposal(
        NAME, seconds + reserved_seconds(task, best.pace(task) + pace), lambda: _run(task, best, halves), _LEAST_GAIN
    )


def _run(task: Task, best: Mix, halves: list[np.ndarray]) -> Mix:
    rows, labelled = task.sample
    frozen, held_out = (
        torch.tensordot(best.shares, kernels_of(best.features(task.train), rows), dims=1),
        best.held_out.clone(),
    )
    for trained, judged in (halves, halves[::-1]):
        adapted = kernels_of(_adapted(task, best, trained, _STEPS // 2)(task.train), rows).mean(dim=0)
        held_out[judged] = labelled.kernel_fit(frozen.lerp(adapted, _SHARE))[0][judged]
    verdict = verdict_of(held_out, labelled.error_of(held_out), labelled)
    if broadcast(verdict.error >= (1 - _LEAST_GAIN) * best.verdict.error):
        return replace(best, verdict=verdict)
    source = _adapted(task, best, rows, _STEPS)
    shares = torch.cat([best.shares * (1 - _SHARE), torch.full((len(source.stages),), _SHARE / len(source.stages))])
    source(task.train)
    return Mix([*best.sources, source], shares, held_out, verdict)


def _adapted(task: Task, best: Mix, rows: np.ndarray, steps: int) -> Source:
    assert task.budget is not None
    own = task.settings
    settings = PretrainSettings(
        encoder=own.encoder,
        size=own.size or task.encoder.scaled_size(_SIZE_SHARE),
        projector_hidden=1024,
        optimiser="adamw",
        lr=2e-3,
        weight_decay=0.05,
        clip_gradients=1.0,
        batch_size=_BATCH,
        epochs=max(1, round(steps / (len(rows) // _BATCH))),
        warmup_epochs=2,
        seed=own.seed,
        precision=own.precision,
    )
    encoder, store = open_encoder(settings), task.train.subset(rows)
    views = LiveViews(Viewer(store, encoder.spec.size, task.fabric.device), _CROPS, 1, own.seed)
    after = adding_seconds(task, best, task.reader.pace(task.train))
    budget = task.budget.less(task.budget.left - spare_seconds(task, best) + after)
    with seeded(own.seed, 1), lora(encoder):
        Loop(Softmax(encoder, settings, task.classes, len(store)), views, settings, task.fabric, budget=budget).train()
    return Source(Reader(encoder, encoder.stages, task.inference, adapted=True), encoder.stages)
