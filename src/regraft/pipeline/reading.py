"""The first half of `fit`, which `check` and `distill` share: from what the user named to checked, decoded images.

It needs no torch.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from regraft.core.errors import RegraftError, some
from regraft.core.files import PathLike
from regraft.core.keywords import ClassWeight
from regraft.core.progress import say
from regraft.core.recipes import pinned_settings
from regraft.core.text import counted
from regraft.data.copies.duplicates import stated_groups
from regraft.data.image_set import ImageSet, Skipped, with_groups
from regraft.data.images.depth import DepthScale
from regraft.data.sources import Data, open_examples, training_split
from regraft.data.store import PixelStore
from regraft.data.tables.columns import Columns
from regraft.tasks.entry import Ability, LabelledData, Split, TaskEntry
from regraft.tasks.registry import read_with_task, tasks_for

SCORED_SPLITS = ("validation", "test")  # from the nearest to training to the furthest


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """One call of `fit`, `check` or `distill`, as the user made it."""

    source: LabelledData
    settings: Mapping[str, Any]  # given as flags or keywords
    recipe: PathLike | None = None
    task: str | None = None
    test: Data = None
    unlabelled: Data = None
    groups: Iterable[object] | None = None
    class_weight: ClassWeight | None = None
    out: PathLike | None = None
    resume: bool = False
    overwrite: bool = False
    started: float = field(default_factory=time.monotonic)  # when its time limit begins to count

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Return the request among the arguments of a command, which have the same names."""
        columns = Columns(*(arguments[f"{name}_column"] for name in ("image", "label", "group")))
        own = {each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        return cls(source=LabelledData(arguments["data"], arguments["labels"], columns), **own)


class Labels(NamedTuple):
    """The data by split, before any image is decoded."""

    entry: TaskEntry[Any]
    splits: dict[str, Any]
    unlabelled: ImageSet | None
    understood: str  # in a line or two


class Images(NamedTuple):
    train: Split[Any]
    groups: np.ndarray  # of the training images
    scored: dict[str, Split[Any]]  # the validation and the test split, if there are any
    unscored: list[str]  # a sentence for each reason why some of their images are not scored


def pinned_for_fit(request: Request) -> dict[str, Any]:
    """Return the settings that the user gave, or stop if no task that the data's layout allows can use them."""
    entries, refusals = tasks_for(request.source, request.task), []
    pinned = pinned_settings("fit", entries[0].settings_type, request.recipe, request.settings)
    for entry in entries:
        try:
            entry.settings(pinned)
        except RegraftError as refusal:
            refusals.append(refusal)
    if len(refusals) == len(entries):
        raise refusals[0]
    return pinned


def read_labels(request: Request, among: list[TaskEntry[Any]]) -> Labels:
    """Read every split, and tell the task from the training labels."""
    source = replace(request.source, unlabelled_too=request.unlabelled is not None)
    entry, splits = read_with_task(source, among)
    if request.class_weight is not None:
        entry.require(Ability.CLASS_WEIGHT)
    if request.groups is not None:
        train = training_split(splits)
        splits["train"] = entry.with_images(train, with_groups(entry.images(train), request.groups))
    if request.test is not None:
        test = read_for_scoring(entry, LabelledData(request.test, columns=replace(source.columns, group=None)))
        splits["test"] = test[furthest_split(entry, test)]
    given = None if request.unlabelled is None else open_examples(request.unlabelled)
    understood = entry.describe(splits, given)
    beside = splits.pop("unlabelled", None)
    return Labels(entry, splits, given or (beside and entry.images(beside)), understood)


def read_for_scoring(entry: TaskEntry[Any], source: LabelledData) -> dict[str, Any]:
    if not entry.takes(source):
        raise RegraftError(f"A {entry.model_kind} cannot be scored on this data. Give it {entry.labels_needed}.")
    return entry.read(source)


def furthest_split(entry: TaskEntry[Any], splits: Mapping[str, Any]) -> str:
    """Return the name of the split to score a model on: test, else validation, else whichever has labels."""
    usable = (name for name in ("test", "validation", *splits) if name in splits and entry.has_labels(splits[name]))
    name = next(usable, next(iter(splits)))
    if len(splits) > 1:
        say(f"Scoring the {name} split.")
    return name


def read_images(
    request: Request,
    labels: Labels,
    train: Any,
    classes: Sequence[str],
    settings: Any,
    decode: Callable[[str, DepthScale | None, ImageSet], PixelStore],
) -> Images:
    """Decode the images, find the copies among them, and keep for scoring only those that training does not give away.

    `decode` is given each split's name, the scale that the training images have set, and its images.
    """
    entry, column = labels.entry, request.source.columns.group
    split = entry.decoded(train, partial(decode, "train", None))
    if column is not None and not any(stated_groups(split.store)):
        raise RegraftError(f"No image has a group in '{column}'. --group-column names a column of a label table.")
    groups, scored, unscored = entry.groups(split, settings), {}, []
    for name in filter(labels.splits.__contains__, SCORED_SPLITS):
        if not entry.has_labels(labelled := labels.splits[name]):
            unscored.append(f"{entry.images(labelled).origin} holds no labelled images, so it is not scored.")
            continue
        own = entry.decoded(entry.for_scoring(labelled, classes), partial(decode, name, split.store.scale))
        new, left_out = without_learnt(entry, split, own, classes, name)
        unscored += left_out
        if new:
            scored[name] = new
    return Images(split, groups, scored, unscored)


def without_learnt(
    entry: TaskEntry[Any], train: Split[Any], scored: Split[Any], classes: Sequence[str], name: str
) -> tuple[Split[Any] | None, list[str]]:
    """Return the images that share no photo and no group with training, if any, and a sentence on the others."""
    learnt = entry.learnt_rows(train, scored, classes)
    if not len(rows := np.flatnonzero(learnt >= 0)):
        return scored, []
    items, train_items = scored.store.images.items, train.store.images.items
    pairs = [(items[row].name, train_items[learnt[row]].name) for row in rows.tolist()]
    kept = scored.subset(np.flatnonzero(learnt < 0))
    is_scorable = len(kept) and entry.has_labels(kept.labelled)
    examples = some((f"{file} (with {other})" for file, other in pairs), 3)
    sentence = (
        f"Left out {len(rows):,} of the {counted(len(scored), f'{name} image')}, as the training images hold a copy of "
        f"each or share its group: {examples}. {'Only the others are' if is_scorable else 'That split is not'} scored."
    )
    left_out = [Skipped(file, f"a copy of the training image {other}, or in its group") for file, other in pairs]
    images = entry.images(kept.labelled)
    listed = replace(images, skipped=(*images.skipped, *left_out))
    return Split(entry.with_images(kept.labelled, listed), kept.store) if is_scorable else None, [sentence]
