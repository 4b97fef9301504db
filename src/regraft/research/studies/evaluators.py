"""The ways of evaluating a trial's encoder, each with the library's own commands and measures."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from regraft.core.processes import broadcast, on_first_process
from regraft.core.run_folder import METRICS
from regraft.core.settings import DiagnoseSettings, EncoderSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.opening import open_encoder
from regraft.pipeline.distill import distill
from regraft.pipeline.evaluate import evaluate
from regraft.pipeline.fit import fit
from regraft.report.figures import picture
from regraft.research.diagnosis.channels import Channels
from regraft.research.diagnosis.examination import Examiner
from regraft.research.diagnosis.profile import FeatureMap, feature_maps
from regraft.research.encoder_folders import pretraining_classifier
from regraft.research.measures.transfer import feature_mixtureness
from regraft.research.studies.costs import seconds_for
from regraft.research.studies.trial_settings import SimulationSettings
from regraft.research.studies.trials import Trial
from regraft.tasks.whole_image.classification import Classification
from regraft.train.launching import launch

Result = dict[str, Any]  # `rows` of figures, and perhaps `maps`, `channels` and `curves`
_SEEN_CENTRES = 652  # as many as the projector paper has classes
_UNSEEN_CENTRES = 348
_WORTH_RESUMING_SECONDS = 60


def _diagnose(trial: Trial, device: str) -> Result:
    """Return a linear probe's accuracy on the frozen encoder, and the measures of transfer."""
    assert trial.train and trial.scored
    plan = trial.settings.plan
    settings = DiagnoseSettings.from_layers(trial.settings.evaluation)
    train = trial.train.images
    seen = trial.source.images.labelled() if trial.source and len(trial.source.images.classes) > 1 else None
    fabric = launch(device)
    examiner = Examiner(Classification(train.classes), train, trial.scored.images, seen, settings, fabric)
    encoder = open_encoder(EncoderSettings.from_layers(trial.encoder, {"size": settings.size, "seed": settings.seed}))
    examined = examiner.measure(encoder, plan.every_stage)

    rows: list[dict[str, Any]] = []
    for stage in examined.stages:
        figures = {"accuracy": stage.test_accuracy, "held_out_accuracy": stage.accuracy, "logme": stage.logme}
        rows.append({"stage": stage.stage, **figures} if plan.every_stage else figures)
    rows[-1] |= examined.result.measures  # they are taken from the pooled features, which come last
    if seen and seen.classes == train.classes:
        rows[-1] |= _pretraining_classifiers_accuracy(examiner, encoder, seen.classes)

    result: Result = {"rows": rows}
    if plan.maps:
        result["maps"] = [each.to_json() for each in feature_maps(examined.target, examined.seen, settings.seed)]
    if settings.channels:
        images = Channels.parse(settings.channels, [encoder]).drawn(encoder, fabric.device, settings.seed)
        result["channels"] = [(caption, picture(image).address) for caption, image in images]
    return result


def _pretraining_classifiers_accuracy(
    examiner: Examiner, encoder: Encoder, classes: tuple[str, ...]
) -> dict[str, float]:
    """Return `own_accuracy` on the scored images, or nothing if the encoder was pretrained without a classifier."""
    classifier = pretraining_classifier(encoder.spec.origin, encoder)
    if classifier is None:
        return {}
    survey, _ = examiner.survey(encoder.spec.size)
    assert survey.test is not None
    features = survey.pooled_features(encoder, survey.test)
    with torch.no_grad():
        predictions = classifier.logits(torch.from_numpy(np.asarray(features))).argmax(dim=1).numpy()
    return {"own_accuracy": float((predictions == survey.test.images.labels_among(classes)).mean())}


def _fit(trial: Trial, device: str) -> Result:
    """Return the scores of a classifier that is fitted on the encoder."""
    assert trial.train and trial.scored
    model = _fitted_model(trial, device, trial.train.images)
    scores = evaluate(model, trial.scored.images)
    training_scores = evaluate(model, trial.train.images)
    row = {
        "accuracy": scores.accuracy,
        "balanced_accuracy": scores.balanced_accuracy,
        "loss": scores.loss,
        "training_accuracy": training_scores.accuracy,
        "training_loss": training_scores.loss,
        "parameters": sum(weight.numel() for weight in model.network.head.parameters()),
    }
    result: Result = {"rows": [row]}
    if trial.settings.evaluation.get("score_each_epoch"):
        result["curves"] = on_first_process(lambda: _history(_model_folder(trial)))
    return result


def _history(folder: Path) -> list[dict[str, float]]:
    """Return a run's row for each epoch. A head that is solved in one step has none."""
    path = folder / METRICS
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def _detect(trial: Trial, device: str) -> Result:
    """Return the average precisions of a detector that is fitted on the encoder."""
    assert trial.scenes is not None
    train, scored = trial.scenes.train, trial.scenes.scored
    detector = _fitted_model(trial, device, train.images, train.path)
    scores = evaluate(detector, scored.images, scored.path) if scored else detector.validation
    figures = asdict(scores) if scores else {}
    return {"rows": [{name: value for name, value in figures.items() if "_ap" in name and isinstance(value, float)}]}


def _distill(trial: Trial, device: str) -> Result:
    """Return the accuracy of a student, and that of its teacher: the default head on the trial's encoder."""
    assert trial.source and trial.train and trial.scored
    train, scored = trial.train.images, trial.scored.images
    teacher = fit(train, task="classification", device=device, **trial.encoder)
    settings: dict[str, Any] = trial.settings.evaluation | {"device": device}
    # As test images, the scored ones are taken out of the unlabelled ones, which hold them under --validate.
    student = distill(teacher, train, unlabelled=trial.source.images, test=scored, **settings)
    assert student.test
    row = {
        "accuracy": student.test.accuracy,
        "loss": student.test.loss,
        "held_out_accuracy": student.validation and student.validation.accuracy,
        "teacher_accuracy": evaluate(teacher, scored).accuracy,
    }
    return {"rows": [row]}


def _fitted_model(trial: Trial, device: str, *data: Any) -> Any:
    """Return the model. It gets a run folder only if it is slow enough to resume, or if its history is wanted."""
    pinned = trial.settings.evaluation
    default_size = trial.encoder.get("size") if trial.scenes is None else None  # a detector's follows from its images
    settings: dict[str, Any] = pinned | trial.encoder
    settings |= {"size": pinned.get("size", default_size), "device": device}
    if trial.scenes is None:
        settings["task"] = "classification"  # or classes that are named by numbers could be taken for measurements
    elif "recipe" not in settings:
        settings.setdefault("head", "rcnn")  # the paper's detector, which trains the encoder too
    folder = _model_folder(trial)
    needs_folder = broadcast(
        pinned.get("score_each_epoch") or folder.exists() or seconds_for([trial], device) > _WORTH_RESUMING_SECONDS
    )
    return fit(*data, out=folder if needs_folder else None, resume=True, **settings)


def _model_folder(trial: Trial) -> Path:
    return trial.work / "fits" / trial.result_file.stem


def delete_model(trial: Trial) -> None:
    """Delete the model that a trial has fitted. Its figures are kept, and a study's models would fill a disk."""
    on_first_process(lambda: shutil.rmtree(_model_folder(trial), ignore_errors=True))


def _simulate(trial: Trial, device: str) -> Result:
    """Return the mixtureness of two random clouds of class centres in a plane."""
    settings = SimulationSettings.from_layers(trial.settings.evaluation)
    centres = np.random.default_rng(trial.settings.plan.seed).normal(size=(_SEEN_CENTRES + _UNSEEN_CENTRES, 2))
    seen = centres[:_SEEN_CENTRES]
    unseen = settings.spread * centres[_SEEN_CENTRES:] + (settings.distance, 0)
    classes = np.arange(len(centres))
    mixtureness = feature_mixtureness(np.concatenate([seen, unseen]), classes, classes[_SEEN_CENTRES:])
    feature_map = FeatureMap([("seen centres", seen), ("unseen centres", unseen)], seen=1)
    return {"rows": [{"mixtureness": mixtureness}], "maps": [feature_map.to_json()]}


EVALUATORS: dict[str, Callable[[Trial, str], Result]] = {
    "diagnose": _diagnose,
    "fit": _fit,
    "detect": _detect,
    "distill": _distill,
    "simulate": _simulate,
}
