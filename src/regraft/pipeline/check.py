"""`check`: what is in the data and what is wrong with it, before any training."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from regraft.core.errors import RegraftError, look_up
from regraft.core.progress import collected_warnings
from regraft.data import inventory
from regraft.data.inventory import Contents, Finding
from regraft.data.objects.sources import holds_objects, open_objects
from regraft.data.sources import Data, Splits, describe, open_splits, training_split
from regraft.data.tables.columns import Columns
from regraft.tasks.labels import LabelReader
from regraft.tasks.registry import LABEL_READERS, TASKS, image_task_name

_SCORED_SPLITS = ("validation", "test")


@dataclass(frozen=True)
class Checked:
    """What `check` found."""

    splits: dict[str, Contents]
    findings: list[Finding]
    error: str | None  # why `fit` would stop
    understood: str = ""  # the layout, the columns that were used, and the size of each split
    unused: tuple[str, ...] = ()  # every column and side file that was passed over


def check(
    data: Data,
    labels: Any = None,
    *,
    task: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
) -> Checked:
    """Say how the data is read, count and measure its images, and list its faults, each with a cure. It needs no model.

    Args:
        data: A folder, a table, Parquet files, COCO annotations, a DataFrame or images in memory, as for `fit`.
        labels: A table for a folder, or a label for each image in memory.
        task: What the labels are, as for `fit`.
        image_column: The table's column of images, where that is unclear.
        label_column: The table's column of labels, where that is unclear.
        group_column: The table's column of patients, parts or scenes.

    Returns:
        What was understood, the contents of each split, the faults, and in `error` why `fit` would stop, if it would.

    Raises:
        RegraftError: If the data cannot be opened at all.

    >>> import numpy as np
    >>> photos = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), np.uint8)
    >>> check(photos, ["cat", "dog"] * 5).splits["train"].classes
    {'cat': 5, 'dog': 5}
    """
    if task is not None:
        look_up("task", task, TASKS)
    files = holds_objects(data, labels)
    with collected_warnings() as warnings:
        reader = None  # a detector's images have no labels of their own
        if files:
            splits, objects = _read_objects(data, labels)
        elif task == "detection":
            raise RegraftError("--task detection needs annotated objects, and this data has none. Leave --task out.")
        else:
            columns = LABEL_READERS[image_task_name(task, None, LABEL_READERS)].columns(
                Columns(image_column, label_column, group_column)
            )
            splits, objects = open_splits(data, labels, columns), {}
            reader = LABEL_READERS[image_task_name(task, splits.get("train"), LABEL_READERS)]

        surveys: dict[str, inventory.Survey] = {}
        contents, findings = {}, list[Finding]()
        for name, images in splits.items():
            surveys[name] = inventory.survey(images, surveys["train"].store.scale if "train" in surveys else None)
            own = surveys[name].contents
            if reader:
                contents[name] = replace(own, classes=reader.class_counts(surveys[name].store.images))
            else:
                contents[name] = replace(own, unlabelled=0, classes=objects[name])
            findings += inventory.faults_of_files(name, images, surveys[name].unreadable)
            if name in _SCORED_SPLITS and not (files or images.classes):
                cure = "To score it, label its images as the training images are."
                findings.append(Finding("unscored", name, "No image has a label, so it is not scored.", cure))
        findings += inventory.copies({name: own.store for name, own in surveys.items()})
        findings += inventory.faults_of_groups(splits)
        findings += inventory.faults_of_classes(contents)
        error = _why_fit_would_stop(splits, surveys, reader)
    return Checked(
        splits=contents,
        findings=findings + [Finding("warning", "data", warning, "") for warning in warnings],
        error=error,
        understood=describe(splits, with_labels=not files).partition("\n")[0],
        unused=tuple(dict.fromkeys(name for images in splits.values() for name in images.unused)),
    )


def _why_fit_would_stop(splits: Splits, surveys: dict[str, inventory.Survey], reader: LabelReader | None) -> str | None:
    try:
        train = training_split(splits)
        if reader:
            known = list(reader.class_counts(reader.for_training(train)))
            for name in _SCORED_SPLITS:
                if name in splits and splits[name].classes:
                    reader.for_scoring(splits[name], known)
        for name, images in splits.items():
            if len(images):
                images.without_unreadable(surveys[name].unreadable)
    except RegraftError as error:
        return str(error)
    return None


def _read_objects(data: Data, labels: Any) -> tuple[Splits, dict[str, dict[str, int]]]:
    """Return the images of each split of a detector's data, and how many objects of each class they show."""
    splits, objects = {}, {}
    for name, annotated in open_objects(data, labels).items():
        counts = Counter(target.label for scene in annotated.scenes for target in scene.targets)
        objects[name] = dict(sorted(counts.items()))
        splits[name] = replace(annotated.images, layout=f"objects to detect ({annotated.layout})")
    return splits, objects
