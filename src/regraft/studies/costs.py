"""What a study's remaining work will take here, from timing each of its networks on a few random images."""

import time
from collections.abc import Sequence
from functools import cache

import torch
from torch import nn

from regraft.base.settings import DetectSettings, DiagnoseSettings, EncoderSettings, FitSettings
from regraft.diagnosis.linear_evaluation import PROTOCOLS
from regraft.features.branch import Branch
from regraft.learners.table import learner_for
from regraft.models.encoders import open_encoder
from regraft.models.model import head_on
from regraft.networks.encoder import PIXELS, Encoder, EncoderSpec
from regraft.networks.head_table import head_family
from regraft.objectives.table import OBJECTIVES
from regraft.runtime.inference import Inference
from regraft.runtime.processes import process_count
from regraft.studies.jobs import Job

_STEP = 3  # a training step costs about three forward passes
_DETECTOR = 3  # and a detector about three times its encoder
_TIMED_BATCHES = 3


def seconds_for(jobs: Sequence[Job], device: str) -> float:
    inference = Inference.on(device)
    encoders = {job.encoder_folder: job for job in jobs if job.lacks_encoder}
    pretraining = sum(_pretraining(job, inference) for job in encoders.values())
    return (pretraining + sum(_judging(job, inference) for job in jobs)) / process_count()


def _pretraining(job: Job, inference: Inference) -> float:
    assert job.source
    passes = _STEP if OBJECTIVES[job.pretraining.objective].view_count == 1 else 2 * (_STEP + 1)
    shape = EncoderSettings.from_layers(job.trial.architecture)
    return len(job.source.images) * job.pretraining.epochs * passes * _encoder_pace(shape, inference)


def _judging(job: Job, inference: Inference) -> float:
    judge, pinned = job.trial.plan.judge, job.trial.judging
    encoder = job.trial.architecture if job.encoder_folder else job.encoder | {"scratch": True}
    shape = EncoderSettings.from_layers(encoder, {"size": pinned.get("size")})
    if job.scenes is not None:
        epochs = DetectSettings.from_layers(pinned).epochs
        return len(job.scenes) * epochs * _STEP * _DETECTOR * _encoder_pace(shape, inference)
    if not (job.train and job.scored):
        return 0
    train, scored, pace = len(job.train.images), len(job.scored.images), _encoder_pace(shape, inference)
    if judge == "diagnose":
        chosen = DiagnoseSettings.from_layers(pinned)
        protocol = PROTOCOLS.get(chosen.protocol)
        views = protocol.training.epochs if protocol and protocol.training_view else 0
        counts = (1 + views) * [train] + [scored, len(job.source.images) if job.source else 0]
        return pace * sum(min(count, chosen.max_images) for count in counts)
    family = head_family(pinned.get("head", FitSettings.head))
    settings = learner_for(pinned)[1]
    seconds = pace * (2 * train + scored)
    if family == "finetune":
        seconds += train * settings.epochs * _STEP * pace
    if family == "transformer":
        views = 0 if settings.cut == PIXELS else settings.cached_views or settings.epochs
        head = _head_pace(shape, settings.head, settings.cut, inference)
        seconds += train * (views * pace + settings.epochs * _STEP * head)
    return min(seconds, settings.time or seconds)


@cache
def _encoder_pace(shape: EncoderSettings, inference: Inference) -> float:
    encoder = open_encoder(shape)
    return _pace(encoder, (3, encoder.spec.size, encoder.spec.size), inference.batch_size(encoder.spec.size), inference)


@cache
def _head_pace(shape: EncoderSettings, name: str, cut: str | None, inference: Inference) -> float:
    encoder = Encoder(EncoderSpec(PIXELS, shape.size or 32)) if cut == PIXELS else open_encoder(shape)
    branch = Branch(encoder, [cut or encoder.stages[-2]], "map")
    return _pace(head_on([branch], name, 10), branch.shapes[0], inference.batch_size(112), inference)


def _pace(network: nn.Module, shape: tuple[int, ...], images: int, inference: Inference) -> float:
    """Seconds for one image's forward pass. The first half only warms up, which takes a thread several batches."""
    batch, half = torch.rand(min(images, 64), *shape, device=inference.device), _TIMED_BATCHES * inference.workers
    ends = [time.perf_counter() for _ in inference.run(network, lambda own: network(own).cpu(), [batch] * 2 * half)]
    return (ends[-1] - ends[half - 1]) / (half * len(batch))
