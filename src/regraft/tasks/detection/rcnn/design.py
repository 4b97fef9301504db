"""The shape of an R-CNN, and how it follows from the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regraft.core.errors import RegraftError
from regraft.core.progress import say
from regraft.data.objects.annotations import SceneSet
from regraft.networks.encoders.encoder import POOLED, Encoder
from regraft.tasks.detection.entry import USUAL_DETECTIONS
from regraft.tasks.detection.settings import DetectSettings

_LEVELS = 4
_PROBE_SHAPE = (128, 192)  # not square, and a multiple of every stride


@dataclass(frozen=True)
class DetectorDesign:
    """A detector's architecture and image size, as its config stores them."""

    head: str
    stages: Sequence[str]
    size: int  # the limit on an image's longer side
    short_side: int  # the limit on its shorter side
    pyramid_width: int
    anchor_sizes: Sequence[Sequence[float]]  # for each level of the pyramid
    anchor_ratios: Sequence[float]  # height / width
    proposals: int  # how many region proposals per image go on to the box head
    regions: int  # how many regions per image the box head trains on
    detections: int  # the most objects that it reports in one image

    def long_side(self, size: tuple[int, int]) -> int:
        """Return the length that the longer side of an image of that size is resized to."""
        return max(1, min(self.size, round(self.short_side * max(size) / min(size))))


def design_for(train: SceneSet, encoder: Encoder, settings: DetectSettings, device: str) -> DetectorDesign:
    """Return a design that suits the training set's objects and the device, where the settings leave it open."""
    largest = 640 if device == "cpu" else 1333
    size = settings.size or int(np.clip(np.median([max(scene.size) for scene in train.scenes]), 64, largest))
    stages = pyramid_stages(encoder)
    box_sides = np.array(
        [np.array(t.box[2:]) * size / max(scene.size) for scene in train.scenes for t in scene.targets]
    )
    smallest = settings.anchor_size or float(np.quantile(np.sqrt(box_sides.prod(axis=1)), 0.1).clip(8, 64))
    steps = (1,) if settings.anchor_size else (1, 2**0.5)
    ratios = settings.anchor_ratios or np.quantile(box_sides[:, 1] / box_sides[:, 0], (0.1, 0.5, 0.9)).clip(1 / 8, 8)
    many_objects = int(np.quantile([len(scene.targets) for scene in train.scenes], 0.9))
    if train.most_objects > USUAL_DETECTIONS:
        say(f"An image holds {train.most_objects} objects, so the model may give that many, not {USUAL_DETECTIONS}.")
    detections = max(USUAL_DETECTIONS, train.most_objects)
    return DetectorDesign(
        head=settings.head or ("mask-rcnn" if train.has_masks else "faster-rcnn"),
        stages=stages,
        size=size,
        short_side=settings.short_side or size,
        pyramid_width=settings.pyramid_width or (96 if device == "cpu" else 256),
        anchor_sizes=[[round(smallest * 2**level * step, 1) for step in steps] for level in range(len(stages) + 1)],
        anchor_ratios=[round(float(ratio), 2) for ratio in ratios],
        proposals=settings.proposals or max(2 * detections, min(1000, 8 * many_objects)),
        regions=settings.regions or int(np.clip(3 * many_objects, 64, 512)),
        detections=detections,
    )


def pyramid_stages(encoder: Encoder) -> list[str]:
    """Return the last stage at each of the four coarsest resolutions."""
    by_side = {encoder.shapes[stage][1]: stage for stage in encoder.stages if stage != POOLED}
    if len(by_side) < 2:
        raise RegraftError(
            f"The stages of {encoder.spec.origin} have one resolution, and an R-CNN needs several. "
            "Choose a convolutional encoder, such as resnet18.a1_in1k."
        )
    return list(by_side.values())[-_LEVELS:]


def stage_strides(encoder: Encoder, stages: Sequence[str]) -> list[int]:
    """Return how many pixels one cell of each stage's map covers, along a side."""
    shapes = encoder.shapes_at(*_PROBE_SHAPE, stages)
    if shapes is None:
        raise RegraftError(
            f"{encoder.spec.origin} takes images of one size only, and an R-CNN's differ in size. "
            "Choose a convolutional encoder, such as resnet18.a1_in1k."
        )
    return [2 ** round(math.log2(_PROBE_SHAPE[1] / width)) for _, _, width in shapes]
