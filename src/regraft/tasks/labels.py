"""How a task reads the text of its labels. This needs no torch, so that `check` answers at once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from regraft.data.image_set import ImageSet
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
