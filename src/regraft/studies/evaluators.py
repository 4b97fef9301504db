"""Judging a job's encoder with the library's own commands and measures."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from regraft.base.settings import DiagnoseSettings, EncoderSettings
from regraft.commands.evaluate import evaluate
from regraft.commands.fit import fit
from regraft.diagnosis.channels import Channels
from regraft.diagnosis.examination import Examiner
from regraft.diagnosis.profile import FeatureMap, feature_maps
from regraft.measure.transfer import feature_mixtureness
from regraft.models.encoders import open_encoder, pretraining_classifier
from regraft.report.figures import picture
from regraft.runtime.processes import broadcast, launch, on_first_process
from regraft.studies.costs import seconds_for
from regraft.studies.jobs import Job
from regraft.studies.trial import Simulation
from regraft.tasks.classification import Classification

Result = dict[str, Any]  # `rows` of figures, and perhaps `maps` and `channels`
_SEEN_CENTRES, _UNSEEN_CENTRES = 652, 348
_WORTH_RESUMING_SECONDS = 60


def _diagnose(job: Job, device: str) -> Result:
    assert job.train and job.scored
    plan, settings = job.trial.plan, DiagnoseSettings.from_layers(job.trial.judging)
    is_labelled = job.source is not None and len(job.source.images.classes) > 1
    seen = job.source.images.labelled() if job.source and is_labelled else None
    fabric = launch(device)
    examiner = Examiner(
        Classification(job.train.images.classes), job.train.images, job.scored.images, seen, settings, fabric
    )
    encoder = open_encoder(EncoderSettings.from_layers(job.encoder, {"size": settings.size, "seed": settings.seed}))
    examined = examiner.measure(encoder, plan.every_stage)
    figures = dict(examined.result.measures)

    classifier = pretraining_classifier(encoder.spec.origin, encoder)
    if classifier and seen and seen.classes == job.train.images.classes:
        survey, _ = examiner.survey(encoder.spec.size)
        assert survey.test is not None
        features = survey.pooled_features(encoder, survey.test)
        with torch.no_grad():
            guesses = classifier.logits(torch.from_numpy(np.asarray(features))).argmax(dim=1).numpy()
        figures["own_accuracy"] = float((guesses == survey.test.images.labels_among(seen.classes)).mean())

    rows: list[dict[str, Any]] = [{"stage": each.stage} if plan.every_stage else {} for each in examined.stages]
    for row, each in zip(rows, examined.stages, strict=True):
        row |= {"accuracy": each.test_accuracy, "held_out_accuracy": each.accuracy, "logme": each.logme}
    rows[-1] |= figures  # they are of the pooled features
    result: Result = {"rows": rows}
    if plan.maps:
        result["maps"] = [_stored(each) for each in feature_maps(examined.target, examined.seen, settings.seed)]
    if settings.channels:
        drawn = Channels.parse(settings.channels, [encoder]).drawn(encoder, fabric.device, settings.seed)
        result["channels"] = [(caption, picture(image).address) for caption, image in drawn]
    return result


def _fit(job: Job, device: str) -> Result:
    assert job.train and job.scored
    model = _fitted(job, device, job.train.images)
    scored, trained = (evaluate(model, each.images) for each in (job.scored, job.train))
    row = {name: getattr(scored, name) for name in ("accuracy", "balanced_accuracy", "loss")}
    row |= {"training_accuracy": trained.accuracy, "training_loss": trained.loss}
    return {"rows": [row | {"parameters": sum(weight.numel() for weight in model._network.head.parameters())}]}


def _detect(job: Job, device: str) -> Result:
    assert job.scenes is not None
    train, scored = job.scenes.train, job.scenes.scored
    detector = _fitted(job, device, train.images, train.path)
    scores = evaluate(detector, scored.images, scored.path) if scored else detector.validation
    figures = asdict(scores) if scores else {}
    return {"rows": [{name: value for name, value in figures.items() if "_ap" in name and value is not None}]}


def _fitted(job: Job, device: str, *data: Any) -> Any:
    size = job.encoder.get("size") if job.scenes is None else None  # a detector's follows from its scenes
    settings = job.trial.judging | job.encoder
    settings |= {"size": job.trial.judging.get("size", size), "device": device}
    is_long = broadcast(_run_folder(job).exists() or seconds_for([job], device) > _WORTH_RESUMING_SECONDS)
    return fit(*data, out=_run_folder(job) if is_long else None, resume=True, **settings)


def _run_folder(job: Job) -> Path:
    return job.work / "fits" / job.result_file.stem


def _simulate(job: Job, device: str) -> Result:
    clouds = Simulation.from_layers(job.trial.judging)
    seen, unseen = np.split(
        np.random.default_rng(job.trial.plan.seed).normal(size=(_SEEN_CENTRES + _UNSEEN_CENTRES, 2)), [_SEEN_CENTRES]
    )
    unseen = clouds.spread * unseen + (clouds.distance, 0)
    classes = np.arange(len(seen) + len(unseen))
    mixtureness = feature_mixtureness(np.concatenate([seen, unseen]), classes, classes[len(seen) :])
    drawn = FeatureMap([("seen centres", seen), ("unseen centres", unseen)], 1)
    return {"rows": [{"mixtureness": mixtureness}], "maps": [_stored(drawn)]}


def _stored(drawn: FeatureMap) -> dict[str, Any]:
    rounded: Any = [(name, points.astype(float).round(2).tolist()) for name, points in drawn.classes]
    return asdict(replace(drawn, classes=rounded))


def tidy(job: Job) -> None:
    """A sweep's models would fill a disk, and their figures are kept."""
    on_first_process(lambda: shutil.rmtree(_run_folder(job), ignore_errors=True))


EVALUATORS: dict[str, Callable[[Job, str], Result]] = {
    "diagnose": _diagnose,
    "fit": _fit,
    "detect": _detect,
    "simulate": _simulate,
}
