"""The entry of anomaly detection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from regraft.core.errors import RegraftError, look_up, some
from regraft.core.progress import say, warn
from regraft.core.settings import FitSettings
from regraft.data.copies.duplicates import joint_groups
from regraft.data.folds import groups_of
from regraft.data.image_set import ImageSet
from regraft.data.store import PixelStore
from regraft.tasks.alarm import normal_class
from regraft.tasks.anomaly.labels import DEFECT, AnomalyLabels, with_normal_class
from regraft.tasks.entry import MOST_COPIES, Ability, OneLabelEntry, Split, first_rows_of, identical_rows

HEADS = ("patches", "memory", "whole")
LEAST_DEFECTS = 3  # for a head that learns from them


def is_defect(images: ImageSet, normal: str) -> np.ndarray:
    return np.array([name.casefold() != normal.casefold() for name in images.classes])[images.labels]


@dataclass(frozen=True, kw_only=True)
class AnomalyEntry(OneLabelEntry):
    def settings(self, pinned: Mapping[str, Any]) -> FitSettings:
        if "head" in pinned:
            look_up("head for anomalies called", pinned["head"], dict.fromkeys(HEADS))
        return super().settings(pinned)

    def for_training(self, train: ImageSet, settings: FitSettings) -> ImageSet:
        images = super().for_training(train, settings)
        if settings.normal and not train.classes:
            images = images.relabelled([settings.normal])
        if (normal := normal_class(images.classes, settings.normal)).casefold() == DEFECT:
            raise RegraftError(f"The normal class is called '{normal}', as the others are. Add a class of good images.")
        if settings.recall and len(images.classes) < 2:
            raise RegraftError(
                f"--recall needs examples of defects, and {train.origin} has none. Add some, or give --false-alarms."
            )
        return images

    def classes(self, train: ImageSet, settings: FitSettings) -> tuple[str, ...]:
        return normal_class(train.classes, settings.normal), DEFECT

    def for_scoring(self, labelled: ImageSet, classes: Sequence[str]) -> ImageSet:
        images = super().for_scoring(labelled, classes)
        if len(images.classes) > 1 and is_defect(images, classes[0]).all():
            warn(f"{images.origin} has no class '{classes[0]}', so {some(images.classes)} all count as defects.")
        return images

    def groups(self, train: Split[ImageSet], settings: FitSettings) -> np.ndarray:
        images, groups = train.labelled, groups_of(train.store)
        normal = normal_class(images.classes, settings.normal)
        defects = is_defect(images, normal)
        if _are_all_alike(groups[~defects]):
            alike, groups = groups, groups_of(train.store, identical_only=True)
            if groups.max() > alike.max():
                warn(
                    "Most normal images are so alike that they could be copies of one photo. They are taken for "
                    "different parts. If they are copies, the figures are too good: photograph more parts."
                )
        if len(np.unique(groups[~defects])) < 2:
            raise RegraftError(
                f"{images.origin} has only one distinct image or group of '{normal}', and the threshold is set by "
                "comparing several. Add more: twenty are a good start."
            )
        if settings.head in ("patches", "whole") and len(np.unique(groups[defects])) < LEAST_DEFECTS:
            raise RegraftError(
                f"The head {settings.head} needs at least {LEAST_DEFECTS} defects. Add some, or leave --head out."
            )
        return groups

    def learnt_rows(self, train: Split[ImageSet], scored: Split[ImageSet], classes: Sequence[str]) -> np.ndarray:
        """A defect that looks like a normal training image is the hardest case there is, so it stays in the score."""
        defects, scored_defects = (is_defect(split.labelled, classes[0]) for split in (train, scored))
        certain = first_rows_of(*joint_groups(train.store, scored.store, identical_only=True))
        groups, scored_groups = joint_groups(train.store, scored.store)
        if _are_all_alike(groups[~defects]):
            return certain
        return np.where(certain < 0, first_rows_of(2 * groups + defects, 2 * scored_groups + scored_defects), certain)

    def for_updating(self, new: ImageSet, known: Sequence[str], normal: str | None) -> ImageSet:
        assert normal is not None
        images = self.labels.for_scoring(with_normal_class(new, known, normal), [normal]).with_classes(known)
        if kinds := [name for name in images.classes if name not in (*known, DEFECT)]:
            say(f"Only '{normal}' is normal, so these count as defects: {some(kinds)}.")
        return images

    def successors(self, old: PixelStore, new: PixelStore) -> np.ndarray:
        """A defect may look just like a normal image, so only an identical image is a correction."""
        return identical_rows(new, old)


def _are_all_alike(normal_groups: np.ndarray) -> bool:
    """On a tightly controlled line, all good parts can look like copies of one photo."""
    return np.bincount(normal_groups, minlength=1).max() > max(MOST_COPIES, len(normal_groups) / 2)


ANOMALY = AnomalyEntry(
    name="anomaly",
    model_kind="defect finder",
    labels_needed="normal images, and any defects, as class folders or a label table",
    labels=AnomalyLabels(),
    needs_every_class=False,
    abilities=frozenset(
        {Ability.DISTILL, Ability.UPDATE, Ability.EXPORT, Ability.DRAW, Ability.SORT, Ability.THRESHOLD}
    ),
    task="anomaly.task:Anomaly",
    model="anomaly.model:AnomalyModel",
    learner="anomaly.learner:AnomalyLearner",
    updater="anomaly.updater:AnomalyUpdater",
    distillation="anomaly.distillation:AnomalyDistillation",
)
ENTRIES = (ANOMALY,)
