"""The table of tasks, and the choice among them. A task is imported only when it is used, as some need an extra."""

from importlib import import_module
from typing import Any, NamedTuple

from regraft.base.errors import RegraftError, look_up
from regraft.base.extras import require_extra
from regraft.data.coco_layout import coco_files
from regraft.tasks.task import LabelledData, Task


class _Entry(NamedTuple):
    class_name: str  # in the module that is named after the task
    model_kind: str
    extra: str | None = None


TASKS = {
    "classification": _Entry("Classification", "classifier"),
    "detection": _Entry("Detection", "detector", extra="detect"),
}


def task_named(name: str) -> type[Task[Any, Any]]:
    entry = look_up("task", name, TASKS)
    if entry.extra:
        require_extra(entry.extra)
    return getattr(import_module(f"regraft.tasks.{name}"), entry.class_name)


def task_of_model(kind: str) -> type[Task[Any, Any]]:
    """Return the task of a stored model, by the `kind` in its config.json."""
    return task_named(look_up("kind of model", kind, {entry.model_kind: name for name, entry in TASKS.items()}))


def task_for(source: LabelledData, name: str | None) -> type[Task[Any, Any]]:
    """Return the task that the user has named, or else the one that the layout of the data calls for."""
    if name is None:
        return task_named("detection" if coco_files(source.data, source.labels) else "classification")
    task = task_named(name)
    if not task.can_read(source):
        raise RegraftError(f"--task {name} needs {task.labels_needed}, and this data has none. Leave --task out.")
    return task
