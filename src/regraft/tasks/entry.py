"""A task's entry in the registry: what it is called, what it can do, and how it reads and checks its labels.

Nothing here needs torch, so `check` gives the verdict of `fit` without it, and mistakes are refused at once.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pkgutil import resolve_name
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from regraft.core.errors import RegraftError
from regraft.core.settings import FitSettings
from regraft.data.copies.duplicates import duplicate_groups, joint_groups
from regraft.data.folds import groups_of
from regraft.data.image_set import ImageSet
from regraft.data.objects.sources import holds_objects
from regraft.data.sources import Data, describe, open_splits
from regraft.data.store import PixelStore
from regraft.data.tables.columns import Columns
from regraft.tasks.labels import LabelReader

Labelled = TypeVar("Labelled", bound=Any)  # some images with their labels. It has a length, and a `subset` of rows.
Decode = Callable[[ImageSet], PixelStore]
MOST_COPIES = 4  # of one photo. More images that look alike may well show different parts.


@dataclass(frozen=True, eq=False)
class LabelledData:
    """Images and their labels as the user named them, before anything is read."""

    data: Data
    labels: Any = None
    columns: Columns = field(default_factory=Columns)
    unlabelled_too: bool = False  # whether images without a label are put to use, and so are not reported as skipped


@dataclass(frozen=True, eq=False)
class Split(Generic[Labelled]):
    """The readable images of one split: their labels, and row for row their pixels."""

    labelled: Labelled
    store: PixelStore

    def __len__(self) -> int:
        return len(self.store)

    def subset(self, rows: np.ndarray) -> "Split[Labelled]":
        return Split(self.labelled.subset(rows), self.store.subset(rows))


class Ability(Enum):
    """Something that only some tasks can do. Its value is how the others refuse, after "A detector"."""

    DISTILL = "cannot be distilled. For a faster one, fit with a smaller --encoder or --size."
    UPDATE = "cannot be updated. Run `regraft fit` on the old and the new images together."
    EXPORT = "cannot be exported to ONNX. For its encoder, name a folder."
    DRAW = "has nothing to draw. Leave --draw out."
    MASKS = "gives no class for each pixel. Leave --masks out."
    PROBABILITIES = "gives no probabilities. Leave --probabilities out."
    SORT = "gives no classes to sort images by. Leave --sort-into out."
    SUGGEST = "cannot guide `suggest`. Leave --model out."
    THRESHOLD = "has no threshold beside a normal class. Leave --normal, --recall and --false-alarms out."
    CLASS_WEIGHT = "takes no class_weight. Leave it out."
    UNLABELLED = "has no use for unlabelled images, so they are left out."


@dataclass(frozen=True, kw_only=True)
class TaskEntry(Generic[Labelled]):
    """The pipeline calls these methods in the order in which they stand."""

    name: str  # as --task spells it
    model_kind: str  # as a stored model spells it
    labels_needed: str  # what to ask the user for
    abilities: frozenset[Ability]
    settings_type: Any = FitSettings
    needs_every_class: bool = True  # whether a class that is rare or absent in training is a fault of the data
    row_formats: tuple[str, ...] = (".csv", ".jsonl")  # that `predict` writes: the usual one first, the JSON one last
    # Whether the layout alone calls for this task. An entry that has this is otherwise chosen only by --task.
    is_inferred: Callable[[LabelledData], bool] | None = None
    record_formats: tuple[str, ...] = ()  # that it writes too, with the task's `record` of each image for rows
    # The classes that need torch, each as "module:Class" below `regraft.tasks`. They are imported on first use.
    task: str
    model: str
    learner: str
    distillation: str = ""
    updater: str = ""

    def imported(self, part: Literal["task", "model", "learner", "distillation", "updater"]) -> Any:
        return resolve_name(f"regraft.tasks.{getattr(self, part)}")

    def refusal(self, ability: Ability) -> str | None:
        """Return the sentence that says that this task lacks the ability, or None if it has it."""
        return None if ability in self.abilities else f"A {self.model_kind} {ability.value}"

    def require(self, ability: Ability) -> None:
        if refusal := self.refusal(ability):
            raise RegraftError(refusal)

    def can_read(self, source: LabelledData) -> bool:
        """Return whether the data is laid out as this task needs. No image is read."""
        raise NotImplementedError

    def takes(self, source: LabelledData) -> bool:
        """Return whether it can use the data once the task is known. That may be data which calls for another task."""
        return self.can_read(source)

    def settings(self, pinned: Mapping[str, Any]) -> Any:
        """Return the settings that follow from those that the user gave, or stop if the task cannot use them."""
        if pinned.keys() & {"normal", "recall", "false_alarms"}:
            self.require(Ability.THRESHOLD)
        return self.settings_type.from_layers(pinned)

    def read(self, source: LabelledData) -> dict[str, Labelled]:
        """Return each split that the data has, by `train`, `validation`, `test` and `unlabelled`."""
        raise NotImplementedError

    def suits(self, train: Labelled) -> bool:
        """Return whether these labels call for this task, rather than for the first one that can read them."""
        return False

    def describe(self, splits: dict[str, Labelled], unlabelled: ImageSet | None = None) -> str:
        """Return a line or two on how the data was understood."""
        raise NotImplementedError

    def images(self, labelled: Labelled) -> ImageSet:
        raise NotImplementedError

    def with_images(self, labelled: Labelled, images: ImageSet) -> Labelled:
        """Return the labels for a changed version of their `images`."""
        raise NotImplementedError

    def has_labels(self, labelled: Labelled) -> bool:
        raise NotImplementedError

    def for_training(self, train: Labelled, settings: Any) -> Labelled:
        """Return the images that can be learnt from, or stop and say what is missing."""
        raise NotImplementedError

    def class_counts(self, labelled: Labelled) -> dict[str, int]:
        """Return the number of examples of each class."""
        raise NotImplementedError

    def classes(self, train: Labelled, settings: Any) -> tuple[str, ...]:
        """Return the classes of the model that these images give."""
        return tuple(self.class_counts(train))

    def for_scoring(self, labelled: Labelled, classes: Sequence[str]) -> Labelled:
        """Return the images that a model of these classes can be scored on, or stop and say why there are none."""
        raise NotImplementedError

    def decoded(self, labelled: Labelled, decode: Decode) -> Split[Labelled]:
        store = decode(self.images(labelled))
        return Split(self.with_images(labelled, store.images), store)

    def groups(self, train: Split[Labelled], settings: Any) -> np.ndarray:
        """Return a number for each image, shared by those that are held out together. Stop if too few differ."""
        return groups_of(train.store)

    def learnt_rows(self, train: Split[Labelled], scored: Split[Labelled], classes: Sequence[str]) -> np.ndarray:
        """Return, for each scored image, the row of a training image that gives its answer away, or else -1."""
        return first_rows_of(*joint_groups(train.store, scored.store))


def first_rows_of(train_groups: np.ndarray, other_groups: np.ndarray) -> np.ndarray:
    """Return the first training row in the group of each other image, or -1 if that group has none."""
    first_rows = np.full(max(train_groups.max(), other_groups.max()) + 1, -1)
    groups, rows = np.unique(train_groups, return_index=True)
    first_rows[groups] = rows
    return first_rows[other_groups]


@dataclass(frozen=True, kw_only=True)
class OneLabelEntry(TaskEntry[ImageSet]):
    """The entry of a task with one label for each image, from class folders, a table or a Python program."""

    labels: LabelReader

    def can_read(self, source: LabelledData) -> bool:
        return not holds_objects(source.data, source.labels)

    def takes(self, source: LabelledData) -> bool:
        """Images with boxes may lie in class folders too."""
        with suppress(RegraftError):
            if self.can_read(source):
                return True
        with suppress(RegraftError):
            return any(len(images.classes) > 1 or self.suits(images) for images in self.read(source).values())
        return False

    def read(self, source: LabelledData) -> dict[str, ImageSet]:
        columns = self.labels.columns(source.columns)
        return open_splits(source.data, source.labels, columns, unlabelled_too=source.unlabelled_too)

    def suits(self, train: ImageSet) -> bool:
        return self.labels.suits(train)

    def describe(self, splits: dict[str, ImageSet], unlabelled: ImageSet | None = None) -> str:
        return describe(splits | {"unlabelled": unlabelled} if unlabelled else splits)

    def images(self, labelled: ImageSet) -> ImageSet:
        return labelled

    def with_images(self, labelled: ImageSet, images: ImageSet) -> ImageSet:
        return images

    def has_labels(self, labelled: ImageSet) -> bool:
        return bool(labelled.classes)

    def for_training(self, train: ImageSet, settings: FitSettings) -> ImageSet:
        return self.labels.for_training(train)

    def class_counts(self, labelled: ImageSet) -> dict[str, int]:
        return self.labels.class_counts(labelled)

    def for_scoring(self, labelled: ImageSet, classes: Sequence[str]) -> ImageSet:
        return self.labels.for_scoring(labelled, classes)

    def for_updating(self, new: ImageSet, known: Sequence[str], normal: str | None) -> ImageSet:
        """Return the labelled images to add to a model of the `known` classes, which they need not share."""
        return self.labels.for_updating(new, known)

    def successors(self, old: PixelStore, new: PixelStore) -> np.ndarray:
        """Return, for each old image, the row of a new one that takes its place, or else -1.

        That is an identical image, or one that was resized or saved again and has another label.
        """
        identical = identical_rows(new, old)
        labels, new_labels = (np.array(store.images.class_names(), object) for store in (old, new))
        groups, new_groups = np.split(duplicate_groups(old, new, turned_too=False), [len(old)])
        alike = first_rows_of(new_groups, groups)
        confirmed = identical[labels == new_labels[identical]]  # these only repeat what the model knows
        is_corrected = (labels != new_labels[alike]) & ~np.isin(alike, confirmed)
        return np.where((identical < 0) & is_corrected & (np.bincount(groups)[groups] <= MOST_COPIES), alike, identical)


def identical_rows(store: PixelStore, other: PixelStore) -> np.ndarray:
    """Return the first row of `store` with the same pixels as each image of `other`, or -1 if there is none."""
    numbers = np.unique(np.concatenate([store.digests, other.digests]), axis=0, return_inverse=True)[1].ravel()
    return first_rows_of(*np.split(numbers, [len(store)]))
