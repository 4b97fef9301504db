"""The registry of tasks, and the choice among them. It needs no torch."""

from importlib import import_module
from typing import Any

from regraft.core.errors import RegraftError, look_up
from regraft.tasks.entry import LabelledData, TaskEntry

# The `entry.py` of each of these folders lists its `ENTRIES`.
_FOLDERS = (
    "whole_image",
    "anomaly",
    "detection",
    "segmentation",
)
TASKS: dict[str, TaskEntry[Any]] = {
    entry.name: entry for folder in _FOLDERS for entry in import_module(f"regraft.tasks.{folder}.entry").ENTRIES
}


def task_named(name: str) -> TaskEntry[Any]:
    return look_up("task", name, TASKS)


def task_of_model(kind: str) -> TaskEntry[Any]:
    """Return the task of a stored model, by its `kind`."""
    return look_up("kind of model", kind, {entry.model_kind: entry for entry in TASKS.values()})


def tasks_for(source: LabelledData, name: str | None) -> list[TaskEntry[Any]]:
    """Return the task that the user has named, or else all that the layout of the data allows, the usual one first."""
    if name is None:
        inferred = [entry for entry in TASKS.values() if entry.is_inferred and entry.is_inferred(source)]
        return inferred or [entry for entry in TASKS.values() if not entry.is_inferred and entry.can_read(source)]
    if not (entry := task_named(name)).takes(source):
        raise RegraftError(f"--task {name} needs {entry.labels_needed}, and this data has none. Leave --task out.")
    return [entry]


def read_with_task(source: LabelledData, among: list[TaskEntry[Any]]) -> tuple[TaskEntry[Any], dict[str, Any]]:
    """Return the task that the training labels call for, and the data by split."""
    splits = among[0].read(source)
    may_choose = len(among) > 1 and "train" in splits
    return next((entry for entry in among if may_choose and entry.suits(splits["train"])), among[0]), splits
