"""`fit`: labelled images in, a model and its report out."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from regraft.core.budget import Budget, seconds_in
from regraft.core.files import PathLike
from regraft.core.keywords import ClassWeight, FitArguments, FitKeywords
from regraft.core.progress import collected_warnings
from regraft.core.recipes import pinned_settings
from regraft.core.settings import DetectSettings, FitSettings
from regraft.data.sources import Data
from regraft.data.tables.columns import Columns
from regraft.pipeline.fit_data import read_splits
from regraft.pipeline.fit_request import FitRequest
from regraft.pipeline.preflight import check_names
from regraft.tasks.anomaly.fitting import fit_anomalies
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.registry import TASKS, task_for
from regraft.tasks.task import LabelledData
from regraft.tasks.whole_image.fitting import fit_whole_images
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.multilabel import TagPrediction, TagScores
from regraft.tasks.whole_image.regression import NumberPrediction, NumberScores
from regraft.train.launching import launch

if TYPE_CHECKING:
    from regraft.tasks.detection.model import Detector


@overload
def fit(
    data: Data,
    labels: object = None,
    *,
    task: Literal["classification"] | None = None,
    **keywords: Unpack[FitArguments],
) -> Model: ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["multilabel"], **keywords: Unpack[FitArguments]
) -> Model[TagPrediction, TagScores]: ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["regression"], **keywords: Unpack[FitArguments]
) -> Model[NumberPrediction, NumberScores]: ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["anomaly"], **keywords: Unpack[FitArguments]
) -> AnomalyModel: ...
@overload
def fit(
    data: Data, labels: object = None, *, task: Literal["detection"], **keywords: Unpack[FitArguments]
) -> "Detector": ...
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
        labels: A table that labels the images in the folder `data`, or a label for each image in memory.
        task: "classification" for a class an image, "multilabel" for tags, "regression" for a number, "anomaly" for
            defects, or "detection" for objects. By default it follows from the data.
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
        A `Model`, an `AnomalyModel` or a `Detector`. Its `validation` and `test` hold the scores that were measured.

    Raises:
        RegraftError: The data or a setting cannot be used. The message names the cause and the cure.

    >>> import regraft
    >>> model = regraft.fit("photos/train", test="photos/test", size=56)
    >>> model.classes
    ('across', 'checks', 'down')
    >>> model.test.accuracy
    1.0
    """
    source = LabelledData(data, labels, Columns(image_column, label_column, group_column))
    return fit_since(
        time.monotonic(),
        source,
        settings,
        task=task,
        out=out,
        test=test,
        unlabelled=unlabelled,
        groups=groups,
        class_weight=class_weight,
        recipe=recipe,
        resume=resume,
        overwrite=overwrite,
    )


def fit_since(
    started: float,
    source: LabelledData,
    settings: Mapping[str, Any],
    *,
    task: str | None,
    recipe: PathLike | None,
    **request: Any,
) -> FittedModel[Any, Any]:
    """Fit with a time limit that counts from `started`. On the command line, importing torch is part of the wait."""
    task_type = task_for(source, task)
    pinned = pinned_settings("fit", task_type.settings_type, recipe, settings)
    budget = Budget(started + seconds_in(pinned["time"])) if "time" in pinned else None
    workflow = _WORKFLOWS[task_type.settings_type]
    return workflow(FitRequest(task=task, source=source, pinned=pinned, budget=budget, recipe=recipe, **request))


def _fit_images(request: FitRequest) -> FittedModel[Any, Any]:
    """Fit a task that has a label for each image. Which one it is may show only once the labels are read."""
    settings = FitSettings.from_layers(request.pinned)
    check_names(settings)
    fabric = launch(settings.device, settings.precision)
    with request.claim_out(settings.encoder) as run, collected_warnings() as warnings:
        task_type, splits = read_splits(request)
        workflow = fit_anomalies if TASKS[task_type.name].reads_patches else fit_whole_images
        return workflow(request, task_type, splits, fabric=fabric, run=run, warnings=warnings)


def _fit_detector(request: FitRequest) -> "Detector":
    from regraft.tasks.detection.fitting import fit_detector  # it needs an extra

    return fit_detector(request)


# Tasks that take the same settings are fitted in the same way.
_WORKFLOWS: dict[type, Callable[[FitRequest], FittedModel[Any, Any]]] = {
    FitSettings: _fit_images,
    DetectSettings: _fit_detector,
}
