"""The entries of classification, tags and regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from regraft.core.allocator import machine_memory
from regraft.core.errors import RegraftError, quoted, some
from regraft.core.progress import say, warn
from regraft.core.settings import FitSettings
from regraft.core.text import counted
from regraft.data.folds import Folds
from regraft.data.image_set import NORMAL_NAMES, ImageSet
from regraft.networks.augment.presets import preset_named
from regraft.networks.head_names import head_family
from regraft.tasks.alarm import Alarm
from regraft.tasks.entry import Ability, OneLabelEntry, Split
from regraft.tasks.labels import ClassLabels
from regraft.tasks.whole_image.number_labels import NumberLabels
from regraft.tasks.whole_image.tag_labels import TagLabels

_BYTES_A_SCORE = 16
_SHARED = frozenset({Ability.DISTILL, Ability.UPDATE, Ability.EXPORT, Ability.DRAW, Ability.SUGGEST})
_OF_CLASSES = frozenset({Ability.PROBABILITIES, Ability.SORT})


@dataclass(frozen=True, kw_only=True)
class WholeImageEntry(OneLabelEntry):
    labels_needed: str = "class folders or a label table"
    model: str = "whole_image.model:Model"
    learner: str = "whole_image.learner:WholeImageLearner"
    updater: str = "whole_image.updater:WholeImageUpdater"
    distillation: str = "whole_image.distilling.distillation:WholeImageDistillation"

    def settings(self, pinned: Mapping[str, Any]) -> FitSettings:
        settings = super().settings(pinned)
        preset_named(settings.augment)
        head_family(settings.head)
        return settings

    def for_training(self, train: ImageSet, settings: FitSettings) -> ImageSet:
        """Every image gets a score for every class, which thousands of classes can make too many to hold."""
        images = super().for_training(train, settings)
        classes = len(self.class_counts(images))
        if (needed := _BYTES_A_SCORE * len(images) * classes) > (memory := machine_memory()):
            raise RegraftError(
                f"{images.origin} has {counted(len(images), 'image')} of {counted(classes, 'class')}, which need "
                f"{needed / 1e9:,.0f} GB of memory; the limit is this machine's {memory / 1e9:,.0f} GB. "
                "Use fewer classes or fewer images."
            )
        return images


@dataclass(frozen=True, kw_only=True)
class ClassificationEntry(WholeImageEntry):
    def for_training(self, train: ImageSet, settings: FitSettings) -> ImageSet:
        images = super().for_training(train, settings)
        if not Alarm.asked(images.classes, settings):
            if settings.normal:
                raise RegraftError("--normal alone changes nothing. Add --recall, --false-alarms or --task anomaly.")
            if {name.casefold() for name in images.classes} & set(NORMAL_NAMES):
                say("If you are looking for defects, --task anomaly sees smaller ones, and kinds that are new to it.")
        return images

    def for_updating(self, new: ImageSet, known: Sequence[str], normal: str | None) -> ImageSet:
        """Tags or numbers must not become classes."""
        others = new.relabelled(["" if name in known else name for name in new.classes])
        for entry, what in ((MULTILABEL, "tags"), (REGRESSION, "numbers")):
            if new.cells and _surely_suits(entry, others.as_cells()):
                raise RegraftError(
                    f"The labels in {new.origin}, such as {quoted(others.classes[0])}, look like {what}, and the model "
                    "gives classes. Give each image one class, or run `regraft fit` for a model of another task."
                )
        return super().for_updating(new, known, normal)

    def groups(self, train: Split[ImageSet], settings: FitSettings) -> np.ndarray:
        images, groups = train.labelled, super().groups(train, settings)
        lone = [images.classes[label] for label in np.unique(images.labels[~Folds(images.labels, groups).validated])]
        alarm = Alarm.asked(images.classes, settings)
        if alarm and (alarm.normal in lone or len(lone) == len(images.classes) - 1):
            raise alarm.lacks_held_out_images()
        if lone:
            warn(f"Only one distinct image or group shows each of: {some(lone)}. They are trained on, but unvalidated.")
        return groups


def _surely_suits(entry: OneLabelEntry, images: ImageSet) -> bool:
    try:
        return len(images.classes) > 1 and entry.suits(images)
    except RegraftError:  # the labels could be either
        return False


CLASSIFICATION = ClassificationEntry(
    name="classification",
    model_kind="classifier",
    labels=ClassLabels(),
    abilities=_SHARED | _OF_CLASSES | {Ability.THRESHOLD, Ability.CLASS_WEIGHT, Ability.UNLABELLED},
    task="whole_image.classification:Classification",
)
MULTILABEL = WholeImageEntry(
    name="multilabel",
    model_kind="tagger",
    labels=TagLabels(),
    abilities=_SHARED | _OF_CLASSES,
    task="whole_image.multilabel:Multilabel",
)
REGRESSION = WholeImageEntry(
    name="regression",
    model_kind="regressor",
    labels=NumberLabels(),
    abilities=_SHARED,
    task="whole_image.regression:Regression",
)
ENTRIES = (CLASSIFICATION, MULTILABEL, REGRESSION)
