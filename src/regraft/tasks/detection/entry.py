"""The entry of detection."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from regraft.core.errors import RegraftError, look_up, some
from regraft.core.settings import DEFAULT_ENCODER
from regraft.core.text import natural_order
from regraft.data.image_set import ImageSet
from regraft.data.objects.annotations import SceneSet, describe_scenes
from regraft.data.objects.sources import holds_objects, open_objects
from regraft.tasks.detection.settings import LIGHT, DetectSettings
from regraft.tasks.entry import Ability, LabelledData, TaskEntry

USUAL_DETECTIONS = 100
_EPOCHS_WITH_TIME = 100  # the clock then decides
_LIGHT_DEFAULTS = {"head": LIGHT, "encoder": DEFAULT_ENCODER, "epochs": 20, "lr": 4e-3}
_OF_LIGHT = {"cached_views", "most_objects"}
_OF_RCNN = {"short_side", "training_short_sides", "pyramid_width", "anchor_size", "anchor_ratios", "proposals"}
_OF_RCNN |= {"training_proposals", "regions", "freeze_batch_norm"}
_ZOOMS = (5 / 6, 1.0, 7 / 6)  # with only a few image sizes, the device can reuse the kernels that it has tuned


class Augmentation(NamedTuple):
    flip_chance: float
    zooms: tuple[float, ...]  # one is drawn for each batch


AUGMENTATIONS = {
    "none": Augmentation(flip_chance=0, zooms=(1,)),
    "flip": Augmentation(flip_chance=0.5, zooms=(1,)),
    "scale": Augmentation(flip_chance=0, zooms=_ZOOMS),
    "flip-scale": Augmentation(flip_chance=0.5, zooms=_ZOOMS),
}


def classes_in(scenes: SceneSet) -> tuple[str, ...]:
    """Return the classes that have at least one object to learn."""
    return tuple(sorted({each.label for scene in scenes.scenes for each in scene.targets}, key=natural_order))


def _calls_for_rcnn(pinned: Mapping[str, Any]) -> bool:
    """Return whether a setting is an R-CNN's own, or asks for a convolutional encoder to be trained."""
    return bool(
        pinned.keys() & _OF_RCNN or pinned.get("scratch") or not str(pinned.get("cut", "block")).startswith("block")
    )


@dataclass(frozen=True, kw_only=True)
class DetectionEntry(TaskEntry[SceneSet]):
    def can_read(self, source: LabelledData) -> bool:
        return holds_objects(source.data, source.labels)

    def settings(self, pinned: Mapping[str, Any]) -> DetectSettings:
        is_light = pinned["head"] == LIGHT if "head" in pinned else not _calls_for_rcnn(pinned)
        defaults = (_LIGHT_DEFAULTS if is_light else {}) | ({"epochs": _EPOCHS_WITH_TIME} if "time" in pinned else {})
        settings = super().settings({**defaults, **pinned})
        look_up("augmentation for a detector", settings.augment, AUGMENTATIONS)
        if foreign := sorted(pinned.keys() & (_OF_RCNN if is_light else _OF_LIGHT)):
            raise RegraftError(
                f"{'The light head' if is_light else 'An R-CNN'} has no {some(foreign)}. Leave that out."
            )
        return replace(settings, head=None) if settings.head == "rcnn" else settings  # the annotations then choose

    def read(self, source: LabelledData) -> dict[str, SceneSet]:
        return open_objects(source.data, source.labels, source.columns)

    def describe(self, splits: dict[str, SceneSet], unlabelled: ImageSet | None = None) -> str:
        return describe_scenes(splits)

    def images(self, labelled: SceneSet) -> ImageSet:
        return labelled.images

    def with_images(self, labelled: SceneSet, images: ImageSet) -> SceneSet:
        if len(images) != len(labelled):  # reading the objects has already left out those that cannot be read
            raise RegraftError(f"An image in {images.origin} changed during the run. Restore it.")
        return replace(labelled, images=images)

    def has_labels(self, labelled: SceneSet) -> bool:
        return bool(classes_in(labelled))

    def for_training(self, train: SceneSet, settings: DetectSettings) -> SceneSet:
        if not self.has_labels(train):
            raise RegraftError(f"{train.images.origin} holds no usable object. Annotate some.")
        if settings.head == "mask-rcnn" and not train.has_masks:
            raise RegraftError(f"{train.images.origin} holds no masks for mask-rcnn to learn. Leave --head out.")
        return train

    def class_counts(self, labelled: SceneSet) -> dict[str, int]:
        counts = Counter(target.label for scene in labelled.scenes for target in scene.targets)
        return {name: counts[name] for name in classes_in(labelled)}

    def for_scoring(self, labelled: SceneSet, classes: Sequence[str]) -> SceneSet:
        labelled = labelled.spelt_as(classes)
        present = classes_in(labelled)
        if not set(present) & set(classes):
            found = f"the classes {some(present)}, and shares none with the training images ({some(classes)})"
            raise RegraftError(
                f"{labelled.images.origin} has {found if present else 'no objects'}. Check its annotations."
            )
        return labelled


DETECTION = DetectionEntry(
    name="detection",
    model_kind="detector",
    labels_needed="COCO annotations, or boxes in another format",
    abilities=frozenset({Ability.DRAW, Ability.EXPORT}),
    settings_type=DetectSettings,
    row_formats=(".json",),
    record_formats=(".csv",),
    task="detection.task:Detection",
    model="detection.choice:AnyDetector",
    learner="detection.choice:AnyLearner",
)
ENTRIES = (DETECTION,)
