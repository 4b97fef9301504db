"""The table of tasks, and the choice among them. A task is imported only when it is used: all need torch."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from regraft.core.errors import RegraftError, look_up
from regraft.data.image_set import ImageSet, Splits
from regraft.data.objects.sources import holds_objects
from regraft.tasks.anomaly.labels import AnomalyLabels
from regraft.tasks.labels import ClassLabels, LabelReader
from regraft.tasks.task import LabelledData, Task
from regraft.tasks.whole_image.number_labels import NumberLabels
from regraft.tasks.whole_image.tag_labels import TagLabels

if TYPE_CHECKING:
    from regraft.tasks.whole_image.task import ImageTask


class _Entry(NamedTuple):
    home: str
    model_kind: str
    labels: LabelReader | None = None  # for a task that has one label for each image
    reads_patches: bool = False  # rather than features of the whole image


TASKS = {
    "classification": _Entry("whole_image.classification:Classification", "classifier", ClassLabels()),
    "multilabel": _Entry("whole_image.multilabel:Multilabel", "tagger", TagLabels()),
    "regression": _Entry("whole_image.regression:Regression", "regressor", NumberLabels()),
    "anomaly": _Entry("anomaly.task:Anomaly", "defect finder", AnomalyLabels(), reads_patches=True),
    "detection": _Entry("detection.task:Detection", "detector"),
}
LABEL_READERS = {name: entry.labels for name, entry in TASKS.items() if entry.labels}
WHOLE_IMAGE_TASKS = {name: labels for name, labels in LABEL_READERS.items() if not TASKS[name].reads_patches}


def task_named(name: str) -> type[Task[Any, Any]]:
    entry = look_up("task", name, TASKS)
    module, _, class_name = entry.home.partition(":")
    return getattr(import_module(f"regraft.tasks.{module}"), class_name)


def task_of_model(kind: str) -> type[Task[Any, Any]]:
    """Return the task of a stored model, by the `kind` in its config.json."""
    return task_named(look_up("kind of model", kind, {entry.model_kind: name for name, entry in TASKS.items()}))


def task_for(source: LabelledData, name: str | None) -> type[Task[Any, Any]]:
    """Return the task that the user has named, or else the first one that the layout of the data allows."""
    if name is None:
        return task_named("detection" if holds_objects(source.data, source.labels) else "classification")
    task = task_named(name)
    if not task.can_read(source):
        raise RegraftError(f"--task {name} needs {task.labels_needed}, and this data has none. Leave --task out.")
    return task


def image_task_name(
    name: str | None, train: ImageSet | None = None, among: Mapping[str, LabelReader] = WHOLE_IMAGE_TASKS
) -> str:
    """Return the task that the user has named, or else the one that the training labels call for."""
    if name is not None:
        look_up("task of whole images called", name, among)
        return name
    suited = (task for task, labels in among.items() if train is not None and labels.suits(train))
    return next(suited, "classification")


def read_image_task(
    source: LabelledData, name: str | None, among: Mapping[str, LabelReader] = WHOLE_IMAGE_TASKS
) -> tuple[type["ImageTask"], Splits]:
    """Return the task of some labelled images, and their splits."""
    splits = task_named(image_task_name(name, None, among)).read(source)
    return cast(type["ImageTask"], task_named(image_task_name(name, splits.get("train"), among))), splits
