"""`update`: a fitted model and new labelled images in, a model of the old and the new ones out.

It is `fit`, on a training set in which stand-ins take the place of the old images. Each has what is needed to find its
copies, and the learner takes its features from the run instead of from the encoder.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.core.files import PathLike
from regraft.core.folders import current_file
from regraft.core.keywords import ClassWeight
from regraft.core.progress import collected_warnings, say
from regraft.core.recipes import pinned_settings
from regraft.core.run_folder import LEARNT, PLAN, WEIGHTS
from regraft.core.settings import FitSettings
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.images.items import RANDOM, ways_picked
from regraft.data.learnt import Learnt
from regraft.data.sources import Data, training_split
from regraft.data.store import build_store
from regraft.networks.runtime.inference import Inference
from regraft.pipeline.fit import finish_run, most_unlabelled
from regraft.pipeline.joining import Joined, joined_images
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.pipeline.reading import Request, read_images, read_labels
from regraft.pipeline.running import started_job, training_data
from regraft.report.page import Report, Section, Table
from regraft.tasks.changes import Changes
from regraft.tasks.entry import Ability, OneLabelEntry
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.learner import Fitted, TrainingData, Updater
from regraft.tasks.task import Evaluation, outputs_of_row

_THRESHOLDS = {"recall", "false_alarms"}
_NO_IMAGES = ImageSet.of("no data", [], [])
_LISTED_CLASSES = 1000


def update(
    model: ModelOrFolder,
    data: Data = None,
    labels: object = None,
    *,
    drop: str | int | Iterable[str | int] = (),
    out: PathLike | None = None,
    test: Data = None,
    unlabelled: Data = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    groups: Iterable[object] | None = None,
    class_weight: ClassWeight | None = None,
    normal: str | int | None = None,
    recall: float | None = None,
    false_alarms: float | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Any:
    """Teach a model more images, new classes or corrections, without the images that it was fitted to.

    Args:
        model: A model of classes, tags, a number or anomalies, or the folder that `fit` or `update` wrote it to. It is
            not changed, unless that folder is also `out`.
        data, labels: Labelled images in any form that `fit` takes. One that the model knows takes its new label.
        drop: A class or tag to forget, or several.
        out: The folder to write the new model and its report to. Without it, nothing is written.
        test: Labelled images to score once, at the end. Copies of old and of new training images are left out.
        unlabelled: More images of the same kind, which the model also learns from.
        image_column, label_column: A table's columns, where their names leave it unclear.
        group_column: A table's column of patients or parts. Old and new images of one are held out together.
        groups: The same for images in memory: a patient or part for each.
        class_weight: As in `fit`, in place of the one that the model has.
        normal, recall, false_alarms: As in `fit`. Without `data`, they only set the threshold anew.
        device: Where to run: "auto", "cpu", "cuda", "cuda:1" or "mps".
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.

    Returns:
        A new model of the same task. Its `changes` say what it has learnt, and how each old class has fared.

    Raises:
        RegraftError: The model cannot be updated, or the data does not suit it. The message names the cure.

    >>> import regraft
    >>> model = regraft.update("model", "photos/test")
    >>> model.changes.added, model.validation.images
    (18, 54)
    """
    settings = {"normal": normal, "recall": recall, "false_alarms": false_alarms, "device": device}
    names = [str(drop)] if isinstance(drop, str | int) else list(map(str, drop))
    return run_update(model, Request.of(locals()), names)


def run_update(model: ModelOrFolder, request: Request, drop: Sequence[str]) -> FittedModel[Any, Any]:
    given = pinned_settings("update", FitSettings, None, request.settings)
    has_data = request.source.data is not None
    if not has_data and (request.source.labels is not None or request.source.columns.group):
        raise RegraftError("The labels or groups are of no images. Name the folder of the new images after the model.")
    if not (has_data or drop or given.keys() & _THRESHOLDS or request.unlabelled is not None or request.class_weight):
        raise RegraftError("There is nothing to update. Name new labelled images, or give --drop or --recall.")
    # The model is opened under the lock, as it may be the one in --out.
    with started_job(request, given, FitSettings.from_layers(given)) as job, collected_warnings() as warnings:
        old = opened(model, str(job.fabric.device))
        entry, learnt = _updatable(old)
        pinned = _pinned(old, learnt, given)
        settings = entry.settings(pinned)
        job = replace(
            job, settings=settings, pinned=pinned, inference=Inference.on(job.fabric.device, settings.precision)
        )

        if not has_data:
            request = replace(request, source=replace(request.source, data=_NO_IMAGES))
        elif not entry.takes(request.source):
            raise RegraftError(f"This data does not suit a {entry.model_kind}. Give it {entry.labels_needed}.")
        labels = read_labels(request, [entry])
        if has_data:
            say(labels.understood)
        joined = joined_images(entry, old, learnt, training_split(labels.splits) if has_data else None, drop)
        train = entry.for_training(joined.images, settings)
        class_weight = request.class_weight or _kept_weights(learnt, entry.classes(train, settings))
        task = entry.imported("task").of(train, settings, class_weight)
        learner: Updater = entry.imported("updater")(job, task, old, learnt)

        images = read_images(
            request, labels, train, task.classes, settings, lambda _, __, own: build_store(own, learnt.side, old.scale)
        )
        pool = learnt.images.subset(np.flatnonzero(learnt.images.labels == UNLABELLED))
        if labels.unlabelled:
            pool = ImageSet.joined([pool, labels.unlabelled], labels.unlabelled.origin)
        data = training_data(task, images, pool, most_unlabelled(entry, learner, images) if pool else 0, settings.seed)
        if job.run:
            job.run.begin("update", settings, **data.fingerprints(), model=old.checksum(), task=entry.name)

        fitted = learner.fit(data)
        fitted.model.changes = changes = _with_scores(joined, old, learnt, fitted, data)
        fitted = replace(fitted, report=partial(_with_changes, fitted.report, changes))
        finish_run(job, "update", images, fitted, class_weight, warnings)
    return fitted.model


def _updatable(model: FittedModel[Any, Any]) -> tuple[OneLabelEntry, Learnt]:
    """Return the model's task and what its run has kept, or stop and say why it cannot be updated."""
    entry, path = model.task_definition.entry, model.path
    entry.require(Ability.UPDATE)
    assert isinstance(entry, OneLabelEntry)
    if model.learnt:
        return entry, model.learnt
    folder = path and (path.parent if path.name == WEIGHTS else path)
    if folder and (folder / PLAN).is_file():
        raise RegraftError(f"{model.name} is a student, which cannot be updated. Update or `fit` its teacher instead.")
    if model.head not in (heads := entry.imported("updater").heads):
        raise RegraftError(
            f"{model.name} has the head {model.head}, and only these can be updated: {some(heads)}. {limits.FIT_AGAIN}"
        )
    if not (folder and (file := current_file(folder, LEARNT)).is_file()):
        raise RegraftError(
            f"{model.name} cannot be updated without the {LEARNT} in the folder of its run. A model's file alone has "
            "none, nor has a run of an earlier release, or one whose features were too many to keep. "
            "Name the run's folder, or run `regraft fit` once more, on the old and the new images together."
        )
    return entry, Learnt.read(file, model.checksum())


def _pinned(old: FittedModel[Any, Any], learnt: Learnt, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the model's fit, with any that the user has given now."""
    replaced = _THRESHOLDS if given.keys() & _THRESHOLDS else ()
    pinned = {name: value for name, value in learnt.choices["settings"].items() if name not in replaced}
    if alarm := old.task_definition.alarm:  # a new class must not change which one is normal
        pinned["normal"] = alarm.normal
    return pinned | dict(given)


def _kept_weights(learnt: Learnt, classes: Sequence[str]) -> ClassWeight | None:
    weights = learnt.choices["class_weight"]
    return {name: own for name, own in weights.items() if name in classes} if isinstance(weights, dict) else weights


def _with_scores(
    joined: Joined, old: FittedModel[Any, Any], learnt: Learnt, fitted: Fitted, data: TrainingData[ImageSet]
) -> Changes:
    """Return the changes with both models' scores on the old images that both have held out."""
    if (held_out := fitted.held_out) is None:
        return joined.changes
    rows = data.train.labelled.rows_of(held_out.labelled.items)
    old_rows = learnt.rows_of(data.train.store)[rows]
    is_compared = np.isin(old_rows, np.setdiff1d(learnt.held_out, joined.corrected))
    if any(ways := ways_picked(held_out.labelled.items)):  # as for the stated figure
        is_compared &= np.array(ways) == RANDOM
    if not len(places := np.flatnonzero(is_compared)):
        return joined.changes
    images, groups = replace(held_out.labelled.subset(places), skipped=()), data.folds.groups[rows[places]]
    before = outputs_of_row(learnt.answers, np.searchsorted(learnt.held_out, old_rows[places]))
    after = outputs_of_row(held_out.arrays(), places)
    return replace(
        joined.changes,
        before=old.task_definition.metrics(images, before, groups),
        after=fitted.model.task_definition.metrics(images, after, groups),
    )


def _with_changes(own: Callable[[Evaluation[Any] | None], Report], changes: Changes, evaluation: Any) -> Report:
    report, (header, rows) = own(evaluation), changes.table()
    reading = " ".join([*changes.summary(), "Pictures of old images are blurred or left out below."])
    if rows:
        reading += " The table scores the same old images, held out, before → after."
    table = Table([name.capitalize() for name in header], rows[:_LISTED_CLASSES]) if rows else None
    sections = [Section("What changed", reading, table=table)]
    if changes.corrections:
        table = Table(("File", "Was", "Is"), changes.corrections[:_LISTED_CLASSES], 3, shown=5)
        sections.append(Section("Corrections", "Each of these old images has given way to a copy.", table=table))
    return replace(report, sections=[*sections, *report.sections])
