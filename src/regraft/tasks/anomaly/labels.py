"""The labels of the anomaly task: one normal class, and any other classes as kinds of defect."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.core.errors import RegraftError, some
from regraft.data.image_set import NORMAL_NAMES, ImageSet
from regraft.data.mask_files import using_masks
from regraft.data.tables.label_cells import label_text
from regraft.tasks.labels import LabelReader

DEFECT = "defect"


class AnomalyLabels(LabelReader):
    def suits(self, train: ImageSet) -> bool:
        names = train.classes or [_folder_name(train)]
        return len(names) == 1 and names[0].casefold() in NORMAL_NAMES

    def for_training(self, images: ImageSet) -> ImageSet:
        """Images that have no labels at all are all normal."""
        images = using_masks(images)
        if not (images.classes or images.unclear) and len(images):
            name = _folder_name(images) if self.suits(images) else NORMAL_NAMES[0]
            images = replace(images, labels=np.zeros(len(images), np.int64), classes=(name,))
        return images.for_classification() if len(images.classes) > 1 else images.labelled()

    def for_scoring(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        labelled = using_masks(images).labelled()
        names = {name.casefold() for name in labelled.classes}
        usual = names & set(NORMAL_NAMES)
        if usual and not names & {name.casefold() for name in known if name != DEFECT}:
            raise RegraftError(
                f"{images.origin} calls its normal images '{some(usual)}', and the model knows {some(known)}. "
                "Give both the same name."
            )
        return labelled

    def class_counts(self, images: ImageSet) -> dict[str, int]:
        return images.label_counts()


def _folder_name(images: ImageSet) -> str:
    return label_text(os.path.basename(os.path.abspath(images.origin)))
