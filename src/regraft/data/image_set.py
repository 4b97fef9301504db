"""A list of images with their labels, before any of them is decoded."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from regraft.base import limits
from regraft.base.errors import RegraftError, some
from regraft.base.progress import warn
from regraft.base.text import canonical, counted, natural_order
from regraft.data.items import Item

UNLABELLED = -1


class Skipped(NamedTuple):
    file: str
    reason: str


def class_name(label: object, names: Sequence[object] | None, origin: object) -> str | None:
    """The class that a typed label stands for. None, NaN and -1 stand for none."""
    if isinstance(label, float) and label.is_integer():  # pandas keeps integers with gaps as floats
        label = int(label)
    if label is None or label == UNLABELLED or label != label:
        return None
    if names is None or not isinstance(label, int):
        return str(label)
    if not 0 <= label < len(names):
        raise RegraftError(f"{origin} holds the label {label}, but names only {len(names)} classes. Correct it.")
    return str(names[label])


@dataclass(frozen=True, eq=False)
class ImageSet:
    origin: str
    items: Sequence[Item]
    labels: np.ndarray  # an index into `classes`, or UNLABELLED
    classes: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()

    @classmethod
    def of(
        cls, origin: object, items: Sequence[Item], names: Iterable[str | None], skipped: Iterable[Skipped] = ()
    ) -> "ImageSet":
        """From each item's class name, which is empty or None for an unlabelled one."""
        names = list(names)
        spelling = {name: canonical(name) for name in set(names) if name}
        limits.IMAGES.check(len(items), origin)
        limits.CLASSES.check(len(spelling), origin)
        for name in spelling.values():
            limits.CLASS_NAME.check(len(name), f"In {origin}, the class name '{name[:30]}…'")
        classes = tuple(sorted(set(spelling.values()), key=natural_order))
        index = {name: i for i, name in enumerate(classes)}
        labels = np.array([index[spelling[name]] if name else UNLABELLED for name in names], dtype=np.int64)
        return cls(canonical(str(origin)), items, labels, classes, tuple(skipped))

    @classmethod
    def joined(cls, parts: Sequence["ImageSet"], origin: object) -> "ImageSet":
        return cls.of(
            origin,
            [item for part in parts for item in part.items],
            [name for part in parts for name in part.class_names()],
            [skip for part in parts for skip in part.skipped],
        )

    def __len__(self) -> int:
        return len(self.items)

    def class_names(self) -> list[str | None]:
        return [None if label == UNLABELLED else self.classes[label] for label in self.labels]

    def subset(self, rows: np.ndarray) -> "ImageSet":
        """Some of the images, under the same class list."""
        return replace(self, items=[self.items[row] for row in rows], labels=self.labels[rows])

    def not_empty(self) -> "ImageSet":
        if not len(self):
            raise RegraftError(f"{self.origin} holds no images. Check the path.")
        return self

    def labelled(self) -> "ImageSet":
        """The images that have a label. The others are listed as skipped."""
        if not self.classes:
            found = "no labelled images" if len(self) else "no images"
            raise RegraftError(
                f"{self.origin} holds {found}. Put each class's images in a folder of its own, "
                "or name a table of labels with --labels."
            )
        loose = [Skipped(item.name, "has no label") for item in compress(self.items, self.labels == UNLABELLED)]
        return replace(self.subset(np.flatnonzero(self.labels != UNLABELLED)), skipped=(*self.skipped, *loose))

    def for_classification(self) -> "ImageSet":
        """The labelled images, once it is clear that classes can be learnt from them."""
        labelled = self.labelled()
        if len(self.classes) < 2:
            raise RegraftError(
                f"{self.origin} has only the class '{self.classes[0]}', and at least two are needed. "
                "Add another, or name the folder that holds the class folders."
            )
        spellings = Counter(name.casefold().strip() for name in self.classes)
        if twins := [f"'{name}'" for name in self.classes if spellings[name.casefold().strip()] > 1]:
            warn(f"The classes {some(twins)} differ only in case or spaces. Rename them if they are one class.")
        return labelled

    def labels_among(self, classes: Sequence[str]) -> np.ndarray:
        """The labels as indices into another class list, matched by name; UNLABELLED where it lacks the class."""
        index = {name: i for i, name in enumerate(classes)}
        if not index.keys() & set(self.classes):
            raise RegraftError(
                f"{self.origin} has the classes {some(self.classes)}, and shares none with the training images "
                f"({some(classes)}). Give both the same class names."
            )
        return np.array([index.get(name, UNLABELLED) for name in self.classes] + [UNLABELLED])[self.labels]

    def without_unreadable(self, reasons: dict[int, str]) -> "ImageSet":
        """Skip the given rows, unless so much is lost that the result would mislead."""
        failures = [Skipped(self.items[row].name, reason) for row, reason in reasons.items()]
        kept = self.subset(np.setdiff1d(np.arange(len(self)), list(reasons)))
        examples = some((f"{file} ({reason})" for file, reason in failures), 3)
        if not len(kept) or (len(failures) > 2 and len(failures) > len(self) / 10):
            raise RegraftError(
                f"{len(failures):,} of the {counted(len(self), 'image')} in {self.origin} cannot be read: {examples}. "
                "Replace or remove them."
            )
        if emptied := [self.classes[i] for i in np.setdiff1d(self.labels, kept.labels) if i != UNLABELLED]:
            raise RegraftError(
                f"No image of the class {some(emptied)} in {self.origin} can be read: {examples}. "
                "Replace them, or remove the class."
            )
        return replace(kept, skipped=(*self.skipped, *failures))

    def warn_of_skipped(self) -> None:
        if self.skipped:
            examples = some(f"{file} ({reason})" for file, reason in self.skipped)
            warn(f"Skipped {len(self.skipped):,} in {self.origin}: {examples}.")
