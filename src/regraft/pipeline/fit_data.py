"""Reading and checking the labelled images that a command learns from, and those that it is scored on."""

from dataclasses import replace
from typing import Any

import numpy as np

from regraft.core import cache
from regraft.core.errors import RegraftError
from regraft.core.progress import say, warn
from regraft.core.settings import FitSettings
from regraft.data.copies.duplicates import duplicate_groups, stated_groups, warn_of_conflicts, warn_of_overlap
from regraft.data.folds import random_sample
from regraft.data.image_set import ImageSet
from regraft.data.sources import Splits, open_images, training_split, with_groups
from regraft.data.store import PixelStore, build_store
from regraft.networks.encoders.encoder import Encoder
from regraft.pipeline.fit_request import FitRequest
from regraft.tasks.registry import LABEL_READERS, read_image_task
from regraft.tasks.task import Task

_QUICK_UNLABELLED = 500  # images, without --time
_MOST_UNLABELLED = 2000
_UNLABELLED_A_SECOND = 3


def read_splits(request: FitRequest) -> tuple[Any, Splits]:
    """Return the class of the task, and the images by split."""
    source = replace(request.source, unlabelled_too=request.unlabelled is not None)
    task, splits = read_image_task(source, request.task, LABEL_READERS)
    if request.groups is not None:
        splits["train"] = with_groups(training_split(splits), request.groups)
    if request.test is not None:
        splits["test"] = task.read_for_scoring(request.test_source)
    if request.unlabelled is not None:
        splits["unlabelled"] = open_images(request.unlabelled)
    say(f"{task.describe(splits)}\nThe task is {task.name}.")
    return task, splits


def fingerprints(task: Task[Any, Any], train: PixelStore, encoder: Encoder) -> dict[str, str]:
    """Return what a resumed run's inputs must match."""
    inputs = {"data": train.fingerprint(), "encoder": encoder.fingerprint(), "task": task.name}
    if any(groups := stated_groups(train)):
        inputs["groups"] = cache.fingerprint(groups)
    return inputs


def scored_splits(task: Task[Any, Any], splits: Splits, train: PixelStore) -> dict[str, PixelStore]:
    """Return the validation and test splits that there are. They are read now, so that their faults show early."""
    return {name: store for name in ("validation", "test") if (store := _to_score(task, splits, name, train))}


def check_groups(train: PixelStore, group_column: str | None) -> None:
    if group_column is not None and not any(stated_groups(train)):
        raise RegraftError(f"No image has a group in '{group_column}'. --group-column names a column of a label table.")
    warn_of_conflicts(train, duplicate_groups(train, turned_too=False))


def _to_score(task: Task[Any, Any], splits: Splits, name: str, train: PixelStore) -> PixelStore | None:
    if name not in splits:
        return None
    if not splits[name].classes:
        warn(f"{splits[name].origin} holds no labelled images, so it is not scored.")
        return None
    store = build_store(task.scorable(splits[name]), train.side, train.scale)
    warn_of_overlap(train, store, name)
    return store


def unlabelled_sample(
    images: ImageSet, settings: FitSettings, *labelled: PixelStore, most: int = 0
) -> PixelStore | None:
    """Return a sample that suits the time, less copies of labelled images: people often name one folder for both."""
    usual = min(_MOST_UNLABELLED, 1 + int(_UNLABELLED_A_SECOND * settings.time)) if settings.time else _QUICK_UNLABELLED
    picked = images.subset(random_sample(len(images), most or usual, settings.seed))
    without_labels = ImageSet.of(images.origin, picked.items, [None] * len(picked), images.skipped)
    store = build_store(without_labels, labelled[0].side, labelled[0].scale)
    own_groups, labelled_groups = np.split(duplicate_groups(store, *labelled), [len(store)])
    rows = np.sort(np.unique(own_groups, return_index=True)[1])
    rows = rows[~np.isin(own_groups[rows], labelled_groups)]
    if not len(rows):
        warn(f"Every image in {images.origin} is among the labelled ones, so there is nothing more to learn from.")
        return None
    return store.subset(rows)
