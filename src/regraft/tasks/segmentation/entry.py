"""The entry of segmentation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from regraft.core.errors import RegraftError, look_up, quoted, some
from regraft.core.progress import warn
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.masks.mask_set import MaskSet, describe_masks
from regraft.data.masks.sources import calls_for_segmentation, holds_masks, open_masks
from regraft.data.objects.sources import holds_objects
from regraft.tasks.entry import Ability, Decode, LabelledData, Split, TaskEntry
from regraft.tasks.segmentation.settings import SegmentSettings

_EPOCHS_WITH_TIME = 24  # unless the clock ends it sooner


@dataclass(frozen=True, kw_only=True)
class SegmentationEntry(TaskEntry[MaskSet]):
    def can_read(self, source: LabelledData) -> bool:
        return holds_masks(source.data, source.labels) or holds_objects(source.data, source.labels)

    def settings(self, pinned: Mapping[str, Any]) -> SegmentSettings:
        settings = super().settings({"epochs": _EPOCHS_WITH_TIME, **pinned} if "time" in pinned else pinned)
        look_up("augmentation for masks", settings.augment, dict.fromkeys(("flip", "none")))
        return settings

    def read(self, source: LabelledData) -> dict[str, MaskSet]:
        return open_masks(source.data, source.labels, source.columns)

    def describe(self, splits: dict[str, MaskSet], unlabelled: ImageSet | None = None) -> str:
        return describe_masks(splits, unlabelled)

    def images(self, labelled: MaskSet) -> ImageSet:
        return labelled.images

    def with_images(self, labelled: MaskSet, images: ImageSet) -> MaskSet:
        return replace(labelled, images=images)

    def has_labels(self, labelled: MaskSet) -> bool:
        return bool(labelled.shares.any())

    def for_training(self, train: MaskSet, settings: SegmentSettings) -> MaskSet:
        counts = self.class_counts(train)
        if len(present := [name for name, count in counts.items() if count]) < 2:
            found = f"only the class {quoted(present[0])}" if present else "no class"
            raise RegraftError(
                f"The masks of {train.images.origin} hold {found}, and at least two are needed. Paint the background "
                "too, in another colour: transparent pixels are unlabelled. Or save the masks without transparency."
            )
        if absent := [name for name in counts if name not in present]:
            warn(f"No training mask holds {some(absent)}, so the model will never find that. Add masks that do.")
        return _with_labelled_pixels(train)

    def class_counts(self, labelled: MaskSet) -> dict[str, int]:
        return dict(zip(labelled.classes, np.count_nonzero(labelled.shares, axis=0).tolist(), strict=True))

    def for_scoring(self, labelled: MaskSet, classes: Sequence[str]) -> MaskSet:
        renamed = MaskSet.of(labelled.images, labelled.masks, labelled.legend, classes)
        if not renamed.shares[:, : len(classes)].any():
            raise RegraftError(
                f"The masks of {labelled.images.origin} hold none of the classes {some(classes)}. Check their names."
            )
        if unknown := renamed.classes[len(classes) :]:
            warn(f"The model does not know the classes {some(unknown)}. Their pixels count as missed.")
        return _with_labelled_pixels(renamed)

    def decoded(self, labelled: MaskSet, decode: Decode) -> Split[MaskSet]:
        """Reading the masks has already left out the unreadable images, and has said so."""
        store = decode(replace(labelled.images, skipped=()))
        if len(store) != len(labelled):
            raise RegraftError(f"An image in {labelled.images.origin} changed during the run. Restore it.")
        return Split(labelled, store)


def _is_inferred(source: LabelledData) -> bool:
    return calls_for_segmentation(source.data, source.labels)


def _with_labelled_pixels(labelled: MaskSet) -> MaskSet:
    has_any = labelled.shares.any(axis=1)
    if has_any.all():
        return labelled
    blank = tuple(Skipped(mask.name, "it labels no pixel") for mask in compress(labelled.masks, np.ravel(~has_any)))
    kept = labelled.subset(np.flatnonzero(has_any))
    replace(kept.images, skipped=blank).warn_of_skipped()
    return replace(kept, images=replace(kept.images, skipped=(*kept.images.skipped, *blank)))


SEGMENTATION = SegmentationEntry(
    name="segmentation",
    model_kind="segmenter",
    labels_needed="masks, strokes or outlines",
    abilities=frozenset({Ability.DRAW, Ability.EXPORT, Ability.MASKS, Ability.UNLABELLED}),
    settings_type=SegmentSettings,
    needs_every_class=False,
    is_inferred=_is_inferred,
    task="segmentation.task:Segmentation",
    model="segmentation.model:Segmenter",
    learner="segmentation.learner:SegmenterLearner",
)
ENTRIES = (SEGMENTATION,)
