"""`distill`: a fitted model and its images in, a small and fast model out."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from regraft.core.budget import Budget
from regraft.core.distill_settings import DistillKeywords, DistillSettings
from regraft.core.errors import RegraftError, some
from regraft.core.files import PathLike
from regraft.core.processes import on_first_process
from regraft.core.progress import collected_warnings, say, warn
from regraft.core.recipes import pinned_settings
from regraft.core.run_folder import claimed_run
from regraft.core.settings import FitSettings
from regraft.data.folds import Folds, make_folds
from regraft.data.image_set import ImageSet
from regraft.data.sources import Data
from regraft.data.store import PixelStore, build_store
from regraft.data.tables.columns import Columns
from regraft.features.extraction import FeatureExtractor
from regraft.networks.augment.presets import preset_named
from regraft.networks.head_names import head_family
from regraft.networks.runtime.inference import Inference
from regraft.pipeline.distill_plan import Plan, choose_student, distilling_fingerprints
from regraft.pipeline.distill_report import compared, measured_side, write_report
from regraft.pipeline.fit_data import check_groups, read_splits, scored_splits, unlabelled_sample
from regraft.pipeline.fit_request import FitRequest
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.report.distill_page import Comparison
from regraft.tasks.anomaly.distilling import distill_anomalies
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.task import Evaluation, LabelledData
from regraft.tasks.whole_image.distilling.student import Student, graft_head, train_student
from regraft.tasks.whole_image.distilling.transfer_set import MOST_IMAGES, transfer_set
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.task import ImageTask
from regraft.train.launching import launch

_TIMED_DEFAULTS = {"cached_views": 16, "epochs": 40}  # these are upper limits, for a machine that has time to spare
_UNLABELLED_WITHOUT_LIMIT = 2000
_UNLABELLED_A_SECOND = 5
_LEAST_IMAGES = 4


def distill(
    model: ModelOrFolder,
    data: Data,
    labels: object = None,
    *,
    out: PathLike | None = None,
    unlabelled: Data = None,
    test: Data = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    groups: Iterable[object] | None = None,
    recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Unpack[DistillKeywords],
) -> Model[Any, Any]:
    """Train a small, fast model, the student, to answer as a fitted one does, the teacher.

    Args:
        model: The teacher, or its folder: a model of classes, tags, a number or anomalies.
        data, labels: The labelled images that it was fitted to, in any form that `fit` takes.
        out: The folder to write the student and its report to. Without it, nothing is written.
        unlabelled: More images of the same kind. The more there are, the closer the student comes to the teacher.
        test: Labelled images to score both models on. They steer no choice.
        image_column, label_column: A table's columns, where their names leave it unclear.
        group_column: A table's column of patients or parts. The images of each are held out together.
        groups: The same for images in memory: a patient or part for each.
        recipe: A TOML file of settings. Keywords win over it.
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.
        **settings: Any setting of docs/distilling.md. The usual ones are `time`, such as "10m"; and either `latency`,
            such as "10ms", or `encoder` and `size`.

    Returns:
        The student, an ordinary model of the teacher's task. Its `validation` and `test` hold its own scores.

    Raises:
        RegraftError: The model is a detector, the data does not suit it, or no student meets the latency.

    >>> import regraft
    >>> student = regraft.distill("model", "photos/train", encoder="resnet10-narrow", scratch=True, epochs=1)
    >>> student.classes
    ('across', 'checks', 'down')
    """
    source = LabelledData(data, labels, Columns(image_column, label_column, group_column))
    request: dict[str, Any] = {"out": out, "unlabelled": unlabelled, "test": test, "groups": groups}
    request |= {"recipe": recipe, "resume": resume, "overwrite": overwrite}
    return distill_since(time.monotonic(), model, source, settings, **request)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Images:
    """The user's images, at a size that serves both models."""

    train: PixelStore
    folds: Folds
    unlabelled: PixelStore | None
    scored: dict[str, PixelStore]  # the validation and the test split, if there are any


def distill_since(
    started: float,
    model: ModelOrFolder,
    source: LabelledData,
    keywords: Mapping[str, Any],
    *,
    recipe: PathLike | None,
    **arguments: Any,
) -> tuple[Any, Comparison | None]:
    """Distil with a time limit that counts from `started`. The comparison is that of the report, if there is one."""
    pinned = pinned_settings("distill", DistillSettings, recipe, keywords)
    settings = DistillSettings.from_layers(_TIMED_DEFAULTS if "time" in pinned else {}, pinned)
    preset_named(settings.augment)  # a misspelt one stops before any work
    budget = Budget(started + settings.time) if settings.time else None
    fabric = launch(settings.device, settings.precision)
    teacher = _open_teacher(model, str(fabric.device))
    request = FitRequest(task=teacher.task, source=source, pinned=pinned, budget=budget, recipe=recipe, **arguments)
    inputs = [model, source.data, source.labels, request.test, request.unlabelled, recipe, settings.encoder]
    claim = claimed_run(request.out, resume=request.resume, overwrite=request.overwrite, inputs=inputs)
    with claim as run, collected_warnings() as warnings:
        if isinstance(teacher, AnomalyModel):
            return distill_anomalies(teacher, request, settings, fabric=fabric, run=run, warnings=warnings)
        images = _read_images(teacher, request, settings)
        fingerprints = distilling_fingerprints(teacher, images.train, images.unlabelled)
        plan = None
        if run and request.resume:
            run.begin("distill", settings, **fingerprints)
            plan = on_first_process(lambda: Plan.read(run.path))
        choice = plan.student if plan else on_first_process(lambda: choose_student(teacher, settings, pinned))
        encoder = choice.opened(settings)
        if run and not request.resume:  # only now, so that --out stays free if no such student can be had
            run.begin("distill", settings, **fingerprints)
        say(f"Distilling into {choice.encoder} at {choice.size} px.")

        # All that the teacher has to do comes first, so that the training can have whatever time is left.
        teacher_evaluations = {name: teacher._evaluate(store) for name, store in images.scored.items()}
        teacher_side = measured_side(teacher) if run else None
        transfer = transfer_set(
            teacher,
            images.train,
            images.folds,
            images.unlabelled,
            settings=settings,
            size=choice.size,
            budget=budget,
            counts=plan.counts if plan else None,
        )
        if plan:  # the teacher's features have come from the cache, but were paid for
            budget = budget and budget.less(max(0, plan.teacher_seconds - transfer.seconds))
        elif run:
            on_first_process(lambda: Plan(choice, transfer.counts, transfer.seconds).write(run.path))

        inference = Inference.on(fabric.device, settings.precision)
        scored = {name: _resized(store, choice.size) for name, store in images.scored.items()}
        context = FitContext(
            settings=FitSettings(encoder=choice.encoder, size=choice.size, cut=settings.cut, seed=settings.seed),
            pinned=pinned,
            fabric=fabric,
            inference=inference,
            run=run,
            budget=budget,
            task=teacher._task,
            train=_resized(images.train.subset(transfer.labelled_rows), choice.size),
            folds=images.folds.subset(transfer.labelled_rows),
            unlabelled=None,
            encoder=encoder,
            extractor=FeatureExtractor(inference, cache="none"),
            images_to_score=sum(map(len, scored.values())),
        )
        history = train_student(context, transfer, settings)
        student = graft_head(context, transfer)
        evaluations = _score(student, teacher, scored)
        if not (run and teacher_side):
            return student.model, None

        on_first_process(lambda: student.model._write(run.path))
        comparison = compared(teacher, teacher_side, teacher_evaluations, student, evaluations, choice.seconds or None)
        on_first_process(lambda: write_report(run, comparison, context.train, transfer, history, warnings))
    return student.model, comparison


def _open_teacher(model: ModelOrFolder, device: str) -> Model[Any, Any] | AnomalyModel:
    teacher = opened(model, device)
    if not isinstance(teacher, Model | AnomalyModel):
        raise RegraftError(
            f"A model for {teacher.task} cannot be distilled. For a faster one, fit with a smaller --encoder or --size."
        )
    return teacher


def _read_images(teacher: Model[Any, Any], request: FitRequest, settings: DistillSettings) -> _Images:
    task = teacher._task
    if not task.can_read(request.source):
        raise RegraftError(
            f"The model is a {task.model_kind}, and this data does not suit it. Give it {task.labels_needed}."
        )
    splits = read_splits(request)[1]
    if not splits.get("train") or not splits["train"].classes:
        raise RegraftError(
            "No labelled training images were found. Give those that the model was fitted to, with --labels if they "
            "need it, and name images without labels with --unlabelled."
        )
    labelled = task.scorable(splits["train"])
    _check_classes(task, labelled)
    train = build_store(labelled, max(teacher._network.size, settings.size or 0), teacher._scale)
    folds = make_folds(train, task.strata(train.images))
    if len(np.unique(folds.groups[folds.validated])) < _LEAST_IMAGES:
        raise RegraftError(
            f"{labelled.origin} has too few labelled images to set a student's confidence on. Give at least "
            f"{_LEAST_IMAGES} distinct images or groups, with two or more of a class."
        )
    check_groups(train, request.source.columns.group)
    scored = scored_splits(task, splits, train)
    unlabelled = None
    if splits.get("unlabelled"):
        most = _UNLABELLED_WITHOUT_LIMIT
        if settings.time:
            most = min(MOST_IMAGES, 1 + int(_UNLABELLED_A_SECOND * settings.time))
        labelled_stores = (train, *scored.values())
        unlabelled = unlabelled_sample(
            splits["unlabelled"], FitSettings(seed=settings.seed), *labelled_stores, most=most
        )
    else:
        say("A student comes closer to its teacher with more images. They need no labels: name them with --unlabelled.")
    return _Images(train=train, folds=folds, unlabelled=unlabelled, scored=scored)


def _check_classes(task: ImageTask, labelled: ImageSet) -> None:
    present = [name for name, count in task.labels.class_counts(labelled).items() if count]
    if unknown := sorted(set(present) - set(task.classes)):
        raise RegraftError(
            f"{labelled.origin} has labels that the model does not know: {some(unknown)}. "
            "Fit a model to these images first, and distil that one."
        )
    if missing := sorted(set(task.classes) - set(present)):
        warn(f"No labelled image shows {some(missing)}, so the student's figures for held-out images leave them out.")


def _resized(store: PixelStore, size: int) -> PixelStore:
    """Return the images read again at a size, exactly as `predict` would read them."""
    return store if store.side == size else build_store(replace(store.images, skipped=()), size, store.scale)


def _score(
    result: Student, teacher: Model[Any, Any], scored: Mapping[str, PixelStore]
) -> dict[str, Evaluation[Any, Any]]:
    """Give the student its `validation` and `test` scores, and return the evaluations behind them."""
    student = result.model
    evaluations = {"held-out": result.out_of_fold} if result.out_of_fold else {}
    if head_family(teacher.head) not in ("joined", "linear"):
        evaluations.clear()
        if not scored:
            warn(
                "This teacher's features were trained on the labels, so no labelled image can test the student fairly, "
                "and its confidence may be too high. To learn its accuracy, give --test images that the teacher has "
                "not seen."
            )
    student._out_of_fold = evaluations.get("held-out")
    if (alarm := teacher._task.alarm) and student.operating_point:
        if student._out_of_fold:
            for text in alarm.shortfalls(student.operating_point):
                warn(text)
        else:
            student.operating_point = None
            warn("The student's threshold was set on images that it has learnt from. Check it with `regraft evaluate`.")
    evaluations |= {name: student._evaluate(store) for name, store in scored.items()}
    validation = evaluations.get("validation") or evaluations.get("held-out")
    student.validation = validation and validation.scores
    student.test = evaluations["test"].scores if "test" in evaluations else None
    return evaluations
