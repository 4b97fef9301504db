"""How a task reads the text of its labels. This needs no torch, so that `check` answers at once."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.tables.columns import Columns


class LabelReader(ABC):
    def columns(self, named: Columns) -> Columns:
        """Return how a table is to be read for this task, given the columns that the user has named."""
        return named

    def suits(self, train: ImageSet) -> bool:
        """Return whether these labels call for this task, even if the user has not named it. Stop if they may."""
        return False

    @abstractmethod
    def for_training(self, images: ImageSet) -> ImageSet:
        """Return the labelled images with each label in one spelling, or say why nothing can be learnt from them."""

    @abstractmethod
    def for_scoring(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        """Return the same for images that a model of the `known` classes is to be scored on."""

    def for_updating(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        """Return the same for images that such a model is to learn from. They may have one class, or only new ones."""
        return images.labelled().with_classes(known)

    def without(self, images: ImageSet, classes: Collection[str]) -> ImageSet:
        """Return the labelled images as if there had never been these classes."""
        unlabelled = images.relabelled(["" if name in classes else name for name in images.classes])
        return unlabelled.subset(np.flatnonzero(unlabelled.labels != UNLABELLED))

    @abstractmethod
    def class_counts(self, images: ImageSet) -> dict[str, int]:
        """Return the number of images of each class or tag."""


class ClassLabels(LabelReader):
    def for_training(self, images: ImageSet) -> ImageSet:
        return images.for_classification()

    def for_scoring(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        labelled = images.labelled().with_classes(known)
        labelled.labels_among(known)  # this stops if no class is shared
        return labelled

    def class_counts(self, images: ImageSet) -> dict[str, int]:
        return images.label_counts()
