"""An estimate of how long a study's remaining work takes here, from timing each network on a few random images."""

import time
from collections.abc import Sequence
from functools import cache

import torch

from regraft.core.processes import process_count
from regraft.core.settings import DiagnoseSettings, DistillSettings, EncoderSettings, FitSettings
from regraft.features.branch import Branch
from regraft.networks.encoders.encoder import PIXELS, Encoder, EncoderSpec
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.head_names import head_family
from regraft.networks.runtime.inference import Inference
from regraft.research.diagnosis.linear_evaluation import PROTOCOLS
from regraft.research.objectives.table import OBJECTIVES
from regraft.research.studies.trials import Trial
from regraft.tasks.detection.settings import DetectSettings
from regraft.tasks.whole_image.learners.table import learner_for
from regraft.tasks.whole_image.model import head_on

_PASSES_A_STEP = 3  # a training step costs about three forward passes
_DETECTOR_FACTOR = 3  # a detector costs about three times as much as its encoder
_TIMED_BATCHES = 3  # for each worker
_LARGEST_TIMED_BATCH = 64
_FEW_IMAGES = 200  # a trial with fewer is timed on single images, or the timing would take longer than the trial


def seconds_for(trials: Sequence[Trial], device: str) -> float:
    """Return the estimated time for the trials, their sweeps and the encoders that they still lack."""
    inference = Inference.on(device)
    # Work that several trials share is counted once.
    pretrainings = {trial.encoder_folder: trial for trial in trials if trial.lacks_encoder}
    evaluations = {
        each.result_file: each
        for trial in trials
        for each in (*trial.candidates, trial)
        if not each.result_file.exists()
    }
    seconds = sum(_pretraining_seconds(trial, inference) for trial in pretrainings.values())
    seconds += sum(_evaluation_seconds(trial, inference) for trial in evaluations.values())
    return seconds / process_count()


def _pretraining_seconds(trial: Trial, inference: Inference) -> float:
    assert trial.source
    has_two_views = OBJECTIVES[trial.pretraining.objective].view_count > 1
    passes = 2 * (_PASSES_A_STEP + 1) if has_two_views else _PASSES_A_STEP  # the target network adds a pass a view
    images = len(trial.source.images)
    encoder = EncoderSettings.from_layers(trial.settings.architecture)
    return images * trial.pretraining.epochs * passes * _encoder_seconds(encoder, images, inference)


def _evaluation_seconds(trial: Trial, inference: Inference) -> float:
    if trial.candidates:  # it is not known yet which point of the sweep will be chosen
        return max(_evaluation_seconds(trial.with_evaluation(point), inference) for point in trial.settings.sweep)
    evaluator, pinned = trial.settings.plan.judge, trial.settings.evaluation
    if evaluator == "simulate":
        return 0
    architecture = trial.settings.architecture if trial.encoder_folder else trial.encoder | {"scratch": True}
    if evaluator == "distill":
        return _distilling_seconds(trial, EncoderSettings.from_layers(architecture), inference)
    encoder = EncoderSettings.from_layers(architecture, {"size": pinned.get("size")})
    if trial.scenes is not None:
        images = len(trial.scenes)
        passes = DetectSettings.from_layers(pinned).epochs * _PASSES_A_STEP * _DETECTOR_FACTOR
        return images * passes * _encoder_seconds(encoder, images, inference)
    if evaluator == "diagnose":
        return _diagnosis_seconds(trial, encoder, inference)
    return _fitting_seconds(trial, encoder, inference)


def _diagnosis_seconds(trial: Trial, encoder: EncoderSettings, inference: Inference) -> float:
    assert trial.train and trial.scored
    settings = DiagnoseSettings.from_layers(trial.settings.evaluation)
    protocol = PROTOCOLS.get(settings.protocol)
    augmented_views = protocol.training.epochs if protocol and protocol.training_view else 0
    train = len(trial.train.images)
    counts = (1 + augmented_views) * [train] + [len(each.images) for each in (trial.scored, trial.source) if each]
    passes = sum(min(count, settings.max_images) for count in counts)
    return passes * _encoder_seconds(encoder, train, inference)


def _distilling_seconds(trial: Trial, teacher: EncoderSettings, inference: Inference) -> float:
    """The teacher is counted in every trial, though those of one seed share its features through the cache."""
    assert trial.source and trial.train and trial.scored
    settings = DistillSettings.from_layers(trial.settings.evaluation)
    student = EncoderSettings(encoder=settings.encoder, scratch=True, size=settings.size or teacher.size)
    views = (len(trial.source.images) + len(trial.train.images)) * (1 + settings.cached_views)
    teacher_seconds, student_seconds = (_encoder_seconds(own, views, inference) for own in (teacher, student))
    seconds = (views + len(trial.scored.images)) * (teacher_seconds + student_seconds)
    seconds += views * settings.epochs * _PASSES_A_STEP * student_seconds
    return min(seconds, settings.time or seconds)


def _fitting_seconds(trial: Trial, encoder: EncoderSettings, inference: Inference) -> float:
    assert trial.train and trial.scored
    pinned = trial.settings.evaluation
    family = head_family(pinned.get("head", FitSettings.head))
    _, settings = learner_for(pinned)
    train = len(trial.train.images)
    encoder_seconds = _encoder_seconds(encoder, train, inference)
    seconds = encoder_seconds * (2 * train + len(trial.scored.images))
    if family == "finetune":
        seconds += train * settings.epochs * _PASSES_A_STEP * encoder_seconds
    if family == "transformer":
        views = 0 if settings.cut == PIXELS else settings.cached_views or settings.epochs
        head_seconds = _seconds_per_image(encoder, settings.head, settings.cut, train < _FEW_IMAGES, inference)
        head_seconds *= 1 - settings.drop_tokens
        seconds += train * (views * encoder_seconds + settings.epochs * _PASSES_A_STEP * head_seconds)
    return min(seconds, settings.time or seconds)


def _encoder_seconds(settings: EncoderSettings, images: int, inference: Inference) -> float:
    return _seconds_per_image(settings, None, None, images < _FEW_IMAGES, inference)


@cache
def _seconds_per_image(
    settings: EncoderSettings, head: str | None, cut: str | None, is_rough: bool, inference: Inference
) -> float:
    """Return the time of one image's forward pass through the encoder, or through a head on its map at `cut`."""
    encoder = Encoder(EncoderSpec(PIXELS, settings.size or 32)) if cut == PIXELS else open_encoder(settings)
    branch = Branch(encoder, [(cut or encoder.stages[-2]) if head else PIXELS], "map")
    network = head_on([branch], head, 10) if head else encoder
    batch_size = 1 if is_rough else min(_LARGEST_TIMED_BATCH, inference.batch_size(112 if head else branch.size))
    batch = torch.rand(batch_size, *branch.shapes[0], device=inference.device)
    timed = _TIMED_BATCHES * inference.workers  # as many run first, to warm the threads up
    ends = [time.perf_counter() for _ in inference.run(network, lambda each: network(each).cpu(), [batch] * 2 * timed)]
    return (ends[-1] - ends[timed - 1]) / (timed * len(batch))
