"""A list of images with their labels, before any of them is decoded."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted, some
from regraft.core.progress import warn
from regraft.core.text import canonical, counted, natural_order
from regraft.data.images.items import Item
from regraft.data.names import known_spellings, one_spelling, warn_of_misspellings
from regraft.data.split_names import SPLITS
from regraft.data.tables.label_cells import NO_TAGS, cell_text, label_text, listed_tags, tags_in

UNLABELLED = -1
NORMAL_NAMES = ("good", "ok", "normal")  # of a class that needs no attention


class Skipped(NamedTuple):
    """A file, folder or row that was left out, and why."""

    file: str
    reason: str


@dataclass(frozen=True, eq=False)
class ImageSet:
    """The images of one split, each with its label as cell text, and an account of how they were found."""

    origin: str
    items: Sequence[Item]
    labels: np.ndarray  # an index into `classes`, or UNLABELLED
    classes: tuple[str, ...]  # the distinct label texts, in natural order
    skipped: tuple[Skipped, ...] = ()  # these draw a warning
    layout: str = ""  # how the data was read, in words that follow "Read as"
    unused: tuple[str, ...] = ()  # columns and side files that were passed over: named, but without a warning
    unlabelled_expected: bool = False  # if so, images without a label are not reported as skipped
    unclear: str = ""  # why the labels cannot be trusted; work that needs no labels can still go on
    # The distinct cells of the column that the labels are from, in all its splits. They may be lists or numbers.
    cells: frozenset[str] = frozenset()  # none where the labels are the names of classes, which are never parsed
    has_semicolons: bool = False  # between the cells of that table
    masks: tuple[str, ...] = ()  # files and folders of masks that are in use, and so are not among the skipped
    without_row: int = 0  # images in the folder that the table of labels does not name

    @classmethod
    def of(
        cls, origin: object, items: Sequence[Item], names: Iterable[str | None], skipped: Iterable[Skipped] = ()
    ) -> "ImageSet":
        """Return a set from each item's label text, which is empty or None for an unlabelled one."""
        limits.IMAGES.check(len(items), origin)
        names = list(names)
        spellings = {name: label_text(name or "") for name in set(names)}
        classes = tuple(sorted(set(spellings.values()) - {""}, key=natural_order))
        for cell in classes:
            if len(cell) > limits.CLASS_NAME.most:
                for name in tags_in(cell):
                    limits.CLASS_NAME.check(len(name), f"In {origin}, the class name {quoted(name)}")
        index = {name: i for i, name in enumerate(classes)}
        labels = np.array([index.get(spellings[name], UNLABELLED) for name in names], dtype=np.int64)
        return cls(canonical(str(origin)), items, labels, classes, tuple(skipped))

    @classmethod
    def joined(cls, parts: Sequence["ImageSet"], origin: object) -> "ImageSet":
        """Return one set with the images of all the parts, in order."""
        whole = cls.of(
            origin,
            [item for part in parts for item in part.items],
            [name for part in parts for name in part.class_names()],
            [skip for part in parts for skip in part.skipped],
        )
        return replace(
            whole,
            layout=next((part.layout for part in parts if part.layout), ""),
            unused=tuple(dict.fromkeys(name for part in parts for name in part.unused)),
            unlabelled_expected=all(part.unlabelled_expected for part in parts),
            unclear=next((part.unclear for part in parts if part.unclear), ""),
            cells=frozenset(cell for part in parts for cell in part.cells),
            has_semicolons=any(part.has_semicolons for part in parts),
        )

    def __len__(self) -> int:
        return len(self.items)

    def class_names(self) -> list[str | None]:
        """Return each image's label text, or None for an unlabelled image."""
        return [None if label == UNLABELLED else self.classes[label] for label in self.labels]

    def label_counts(self) -> dict[str, int]:
        """Return the number of images with each distinct label."""
        counts = np.bincount(self.labels[self.labels != UNLABELLED], minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def subset(self, rows: np.ndarray) -> "ImageSet":
        """Return the images at these rows, under the same class list."""
        return replace(self, items=[self.items[row] for row in rows], labels=self.labels[rows])

    def rows_of(self, items: Iterable[Item]) -> np.ndarray:
        """Return the rows of the items of a subset."""
        rows = {id(item): row for row, item in enumerate(self.items)}
        return np.array([rows[id(item)] for item in items], np.int64)

    def relabelled(self, texts: Sequence[str]) -> "ImageSet":
        """Return the set with a new text for each of `classes`. An empty text leaves those images unlabelled."""
        spelt = ImageSet.of(self.origin, self.items, (None if i == UNLABELLED else texts[i] for i in self.labels))
        return replace(self, labels=spelt.labels, classes=spelt.classes)

    def as_cells(self, has_semicolons: bool = False) -> "ImageSet":
        """Return the set with its labels marked as the cells of one column, which a task is still to parse."""
        return replace(self, cells=frozenset(self.classes), has_semicolons=has_semicolons)

    def not_empty(self) -> "ImageSet":
        """Return the set itself, or stop if it holds no images."""
        if not len(self):
            raise RegraftError(f"{self.origin} holds no images. Check the path.")
        return self

    def labelled(self) -> "ImageSet":
        """Return the images that have a label. The others are listed as skipped, unless they were expected."""
        if self.unclear:
            raise RegraftError(self.unclear)
        if not self.classes:
            found = (
                f"no labelled images, but {counted(len(self), 'image')} without a label" if len(self) else "no images"
            )
            found += f", read as {self.layout}" if self.unlabelled_expected and self.layout else ""
            others = [*self.unused, *(f"{file} ({reason})" for file, reason in self.skipped)]
            raise RegraftError(
                f"{self.origin} holds {found}. {f'Not used: {some(others)}. ' if others else ''}"
                "Put each class's images in a folder of its own, or name a filled table of labels with --labels."
            )
        kept = self.subset(np.flatnonzero(self.labels != UNLABELLED))
        if self.unlabelled_expected:
            return kept
        loose = [Skipped(item.name, "has no label") for item in compress(self.items, self.labels == UNLABELLED)]
        return replace(kept, skipped=(*self.skipped, *loose))

    def with_classes(self, known: Sequence[str] = ()) -> "ImageSet":
        """Return the labelled images with each label taken as one class, under its `known` or commonest spelling."""
        names, counts = [], Counter[str]()
        for cell, count in self.label_counts().items():
            tags = listed_tags(cell) if self.cells and cell not in known else None
            if tags and len(tags) > 1:
                raise RegraftError(
                    f"{self.origin} gives its images lists of labels, such as {quoted(cell)}. "
                    "Add --task multilabel, or give each image one label."
                )
            names.append(cell if tags is None else "".join(tags))
            counts[names[-1]] += count
        limits.CLASSES.check(len(counts), self.origin)
        spellings = one_spelling({name: count for name, count in counts.items() if name}, self.origin, known)
        texts = tuple(spellings.get(name, "") for name in names)
        return replace(self if texts == self.classes else self.relabelled(texts), cells=frozenset()).labelled()

    def for_classification(self) -> "ImageSet":
        """Return the same for training, which needs two classes."""
        images = self.labelled().with_classes()
        if len(images.classes) < 2:
            raise RegraftError(
                f"{self.origin} has only the class {quoted(images.classes[0])}, and at least two are needed. "
                "To find what differs from these images, fit with --task anomaly. Otherwise add images of another "
                "class, or name the folder that holds the class folders."
            )
        warn_of_misspellings({name: count for name, count in images.label_counts().items() if count})
        return images

    def labels_among(self, classes: Sequence[str]) -> np.ndarray:
        """Return the labels as indices into another class list, matched by name; UNLABELLED where it lacks a class."""
        places = {name: i for i, name in enumerate(classes)}
        index = {name: places[own] for name, own in known_spellings(self.classes, places).items()}
        if not index:
            raise RegraftError(
                f"{self.origin} has the classes {some(self.classes)}, and shares none with the training images "
                f"({some(classes)}). Give both the same class names."
            )
        return np.array([index.get(name, UNLABELLED) for name in self.classes] + [UNLABELLED])[self.labels]

    def without_unreadable(self, reasons: dict[int, str]) -> "ImageSet":
        """Return the set with the given rows skipped, or stop if so much is lost that a result would mislead."""
        failures = [Skipped(self.items[row].name, reason) for row, reason in reasons.items()]
        kept = self.subset(np.setdiff1d(np.arange(len(self)), list(reasons)))
        examples = some((f"{file} ({reason})" for file, reason in failures), 3)
        if not len(kept) or (len(failures) > 2 and len(failures) > len(self) / 10):
            raise RegraftError(
                f"{len(failures):,} of the {counted(len(self), 'image')} in {self.origin} cannot be read: {examples}. "
                "Replace or remove them."
            )
        # A number or a combination of tags often has one image, and is no class that could be lost.
        emptied = [self.classes[i] for i in np.setdiff1d(self.labels, kept.labels) if i != UNLABELLED]
        if emptied and not self.cells:
            raise RegraftError(
                f"No image of the class {some(emptied)} in {self.origin} can be read: {examples}. "
                "Replace them, or remove the class."
            )
        return replace(kept, skipped=(*self.skipped, *failures))

    def warn_of_skipped(self) -> None:
        """Warn of what was skipped, with a count and the first few names."""
        if self.skipped:
            examples = some(f"{file.removeprefix(self.origin + os.sep)} ({reason})" for file, reason in self.skipped)
            warn(f"Skipped {len(self.skipped):,} in {self.origin}: {examples}.")


Splits = dict[str, ImageSet]  # by "train", "validation", "test" and "unlabelled"


def with_groups(images: ImageSet, groups: Iterable[Any]) -> ImageSet:
    """Return the set with a group for each image, given in the images' order. A missing value means no group."""
    names = [label_text(cell_text(group)) for group in groups]
    if len(names) != len(images):
        raise RegraftError(f"There are {len(images):,} images and {len(names):,} groups. Pass one for each image.")
    items: Sequence[Any] = images.items
    return replace(images, items=[replace(item, group=name) for item, name in zip(items, names, strict=True)])


def divided(images: ImageSet, row_splits: Sequence[str]) -> Splits:
    """Return the images by split, given each one's split. What was skipped is listed once, with the first split."""
    splits: Splits = {}
    for split in SPLITS:
        part = images.subset(np.flatnonzero([own == split for own in row_splits]))
        if len(part):
            part = replace(part.relabelled(part.classes), skipped=() if splits else images.skipped)
            splits[split] = part.relabelled([""]) if part.cells and part.classes == (NO_TAGS,) else part
    return splits or {"train": images}


def with_leftovers(splits: Splits, skipped: Iterable[Skipped] = (), unused: Iterable[str] = ()) -> Splits:
    """Return the splits with what belongs to none of them listed under the training split, or else the first."""
    name = "train" if "train" in splits else next(iter(splits))
    images = splits[name]
    return {**splits, name: replace(images, skipped=(*images.skipped, *skipped), unused=(*images.unused, *unused))}
