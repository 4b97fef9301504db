"""The labels of the anomaly task: one normal class, and any other classes as kinds of defect."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.core.errors import RegraftError, some
from regraft.core.progress import warn
from regraft.core.text import counted
from regraft.data.image_set import NORMAL_NAMES, ImageSet
from regraft.data.mask_files import MASK_FILE, MASK_FOLDER, masks_of
from regraft.data.tables.label_cells import label_text
from regraft.tasks.labels import LabelReader

DEFECT = "defect"
_ANOMALY_NAMES = {"anomaly", "anomalies", "anomalous", "abnormal"}


class AnomalyLabels(LabelReader):
    def suits(self, train: ImageSet) -> bool:
        """It suits a normal class alone, and one beside a class `anomaly` that has masks, as in VisA's layout."""
        names = {name.casefold() for name in train.classes or [_folder_name(train)]}
        others = names.difference(NORMAL_NAMES)
        if len(names) - len(others) != 1:
            return False
        return not others or (others <= _ANOMALY_NAMES and any(masks_of(train).of_images))

    def for_training(self, images: ImageSet) -> ImageSet:
        """Images that have no labels at all are all normal."""
        images = _using_masks(images)
        if not (images.classes or images.unclear) and len(images):
            name = _folder_name(images) if self.suits(images) else NORMAL_NAMES[0]
            images = replace(images, labels=np.zeros(len(images), np.int64), classes=(name,))
        images = images.labelled().with_classes()
        return images.for_classification() if len(images.classes) > 1 else images

    def for_scoring(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        labelled = _using_masks(images).labelled()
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


def with_normal_class(images: ImageSet, known: Sequence[str], normal: str) -> ImageSet:
    """Return new images without any label as normal ones, unless they could be meant as defects."""
    if images.classes or images.unclear or not len(images):
        return images
    name = _folder_name(images).casefold()
    could_be_defects = len(known) > 1 or name in _ANOMALY_NAMES or name.startswith(DEFECT)
    if could_be_defects and name not in (normal.casefold(), *NORMAL_NAMES):
        raise RegraftError(
            f"It is unclear whether the images in {images.origin} are normal. Put them in a subfolder called "
            f"'{normal}' if so, and defects in one of any other name."
        )
    return replace(images, labels=np.zeros(len(images), np.int64), classes=(normal,))


def _using_masks(images: ImageSet) -> ImageSet:
    """Return the set with its masks no longer counted as skipped, and name those that match no image."""
    masks = [skip for skip in images.skipped if skip.reason in (MASK_FOLDER, MASK_FILE)]
    others = tuple(skip for skip in images.skipped if skip.reason not in (MASK_FOLDER, MASK_FILE))
    images = replace(images, skipped=others, masks=(*images.masks, *(skip.file for skip in masks)))
    if len(images.classes) > 1 and (unmatched := masks_of(images).unmatched):
        warn(
            f"No single image has the name of {counted(len(unmatched), 'mask')}, which cannot be scored: "
            f"{some(unmatched, 3)}. Name each as its image is named, in a folder with the name of its class."
        )
    return images


def _folder_name(images: ImageSet) -> str:
    return label_text(os.path.basename(os.path.abspath(images.origin)))
