"""`fit`: labelled images in, a model and its report out."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from regraft.core.csv_output import save_table
from regraft.core.files import PathLike
from regraft.core.keywords import ClassWeight, FitArguments, FitKeywords
from regraft.core.processes import on_first_process
from regraft.core.progress import collected_warnings, say, warn
from regraft.core.run_folder import LEARNT, REPORT
from regraft.core.unused_settings import warn_of_unused_settings
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.images.items import ways_picked
from regraft.data.sources import Data, training_split
from regraft.data.store import build_store
from regraft.pipeline.reading import Images, Request, pinned_for_fit, read_images, read_labels
from regraft.pipeline.running import learnt_by, score_and_save, started_job, training_data
from regraft.report.page import left_out, write_page
from regraft.tasks.entry import Ability, TaskEntry
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.learner import Fitted, Job, Learner
from regraft.tasks.registry import tasks_for
from regraft.tasks.task import Evaluation

if TYPE_CHECKING:
    from regraft.tasks import types

_HAND_PICKED_SHARE = 0.5  # of the images: if fewer have a label, somebody has chosen them


@overload
def fit(
    data: Data,
    labels: object = None,
    *,
    task: Literal["classification"] | None = None,
    **keywords: Unpack[FitArguments],
) -> "types.Model": ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["multilabel"], **keywords: Unpack[FitArguments]
) -> "types.Tagger": ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["regression"], **keywords: Unpack[FitArguments]
) -> "types.Regressor": ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["anomaly"], **keywords: Unpack[FitArguments]
) -> "types.AnomalyModel": ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["detection"], **keywords: Unpack[FitArguments]
) -> "types.Detector": ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["segmentation"], **keywords: Unpack[FitArguments]
) -> "types.Segmenter": ...
@overload
def fit(data: Data, labels: object = None, *, task: str, **keywords: Unpack[FitArguments]) -> FittedModel[Any, Any]: ...
def fit(
    data: Data,
    labels: object = None,
    *,
    task: str | None = None,
    out: PathLike | None = None,
    test: Data = None,
    unlabelled: Data = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    groups: Iterable[object] | None = None,
    class_weight: ClassWeight | None = None,
    recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Unpack[FitKeywords],
) -> FittedModel[Any, Any]:
    """Fit a model to labelled images.

    Args:
        data: A folder with a folder for each class, a folder of splits, a label table, Parquet, COCO annotations, or
            images in memory: arrays, tensors, PIL images, paths, a DataFrame or a Dataset.
        labels: A table or a folder of masks for the folder `data`, or a label or a mask for each image in memory.
        task: "classification" for a class an image, "multilabel" for tags, "regression" for a number, "anomaly" for
            defects, "segmentation" for masks, or "detection" for objects. By default it follows from the data.
        out: The folder to write the model and its report to. Without it, nothing is written.
        test: Labelled images to score once, at the end. They steer no choice.
        unlabelled: More images of the same kind, which the model also learns from.
        image_column, label_column: A table's columns, where their names leave it unclear.
        group_column: A table's column of patients or parts. The images of each are held out together.
        groups: The same for images in memory: a patient or part for each.
        class_weight: "balanced", to count every class alike however few images it has, or a weight for each class.
        recipe: A TOML file of settings, or the name of one that ships with regraft. Keywords win over it.
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.
        **settings: Any setting of docs/settings.md. The usual ones are `time`, such as "10m", to search for a better
            model; `encoder`, `cut` and `head`, to choose it yourself; `recall` or `false_alarms`, to set a threshold
            beside the class `normal`; and `size`, `epochs`, `seed` and `device`.

    Returns:
        A `Model`, an `AnomalyModel`, a `Segmenter` or a `Detector`. Its `validation` and `test` hold its scores.

    Raises:
        RegraftError: The data or a setting cannot be used. The message names the cause and the cure.

    >>> import regraft
    >>> model = regraft.fit("photos/train", test="photos/test", size=56)
    >>> model.classes
    ('across', 'checks', 'down')
    >>> model.test.accuracy
    1.0
    """
    return run_fit(Request.of(locals()))


def run_fit(request: Request) -> FittedModel[Any, Any]:
    pinned, candidates = pinned_for_fit(request), tasks_for(request.source, request.task)
    with (
        started_job(request, pinned, candidates[0].settings_type.from_layers(pinned)) as job,
        collected_warnings() as warnings,
    ):
        labels = read_labels(request, candidates)
        entry = labels.entry
        say(f"{labels.understood}\nThe task is {entry.name}.")
        train = entry.for_training(training_split(labels.splits), entry.settings(pinned))
        if Ability.SUGGEST in entry.abilities and len(labels.splits) == 1:
            _warn_if_hand_picked(labels.splits["train"])

        learner_type = entry.imported("learner")
        settings = entry.settings({**learner_type.defaults(pinned), **pinned})
        warn_of_unused_settings(settings, pinned)
        task = entry.imported("task").of(train, settings, request.class_weight)
        job = replace(job, settings=settings)
        learner: Learner[Any] = learner_type(job, task, train)

        images = read_images(
            request, labels, train, task.classes, settings, lambda _, scale, own: build_store(own, learner.side, scale)
        )
        most = most_unlabelled(entry, learner, images) if labels.unlabelled else 0
        data = training_data(task, images, labels.unlabelled, most, settings.seed)
        learner.prepare(data)
        if job.run:
            inputs = data.fingerprints() | learner.fingerprints(data)
            job.run.begin("fit", settings, **inputs, encoder=learner.encoder.fingerprint(), task=entry.name)

        fitted = learner.fit(data)
        finish_run(job, "fit", images, fitted, request.class_weight, warnings)
    return fitted.model


def finish_run(
    job: Job[Any], command: str, images: Images, fitted: Fitted, class_weight: ClassWeight | None, warnings: list[str]
) -> None:
    """Score the model, and write it with what an update needs, and then its report."""
    model, run = fitted.model, job.run
    scored = {name: split for name, split in images.scored.items() if name != "test" or not fitted.was_interrupted}
    evaluation = score_and_save(job, model, fitted.held_out, scored)
    model.learnt = learnt = learnt_by(job, fitted, class_weight)
    if run and learnt:
        on_first_process(lambda: learnt.write(run.path / LEARNT, model.checksum()))
    if run:
        on_first_process(lambda: write_report(run.path, command, images, fitted, evaluation, warnings))


def most_unlabelled(entry: TaskEntry[Any], learner: Learner[Any], images: Images) -> int:
    if refusal := entry.refusal(Ability.UNLABELLED):
        warn(refusal)
        return 0
    return learner.most_unlabelled(len(images.train))


def _warn_if_hand_picked(train: ImageSet) -> None:
    """Only a table's column `picked` can tell how its images were chosen."""
    without_label = int((train.labels == UNLABELLED).sum()) + train.without_row
    labelled = int((train.labels != UNLABELLED).sum())
    if labelled < _HAND_PICKED_SHARE * (labelled + without_label) and not any(ways_picked(train.items)):
        warn(
            f"Only {labelled:,} of the {labelled + without_label:,} images have a label, and the figures hold for "
            "images like those. For a figure of them all, also label some that `regraft suggest --random` picks."
        )


def write_report(
    folder: Path,
    command: str,
    images: Images,
    fitted: Fitted,
    evaluation: Evaluation[Any] | None,
    warnings: list[str],
) -> None:
    entry, report = fitted.model.task_definition.entry, fitted.report(evaluation)
    for name, table in report.tables.items():
        save_table(folder / name, table.header, table.rows)
    listed = [entry.images(split.labelled) for split in (images.train, *images.scored.values())]
    sections = [*report.sections, *left_out([skip for own in listed for skip in own.skipped])]
    if evaluation and not (scores := evaluation.scores).is_all_stated:
        lines = scores.summary("test" if fitted.model.test else "held-out")
        answer = " ".join(f"{line.removesuffix('.')}." for line in lines)
        next_step = "Label more images and fit again. With so few, nobody can tell how good the model is."
        report = replace(report, answer=answer, certainty="", next_step=next_step)
    warnings = [*(evaluation.scores.caveats() if evaluation else []), *warnings]
    write_page(
        folder / REPORT, f"regraft {command}: {listed[0].origin}", report.answer, sections, warnings, report.lead
    )
