"""The shape of a detector, and how it follows from the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from regraft.base.errors import RegraftError
from regraft.base.progress import say
from regraft.base.settings import DetectSettings
from regraft.data.annotations import SceneSet
from regraft.networks.encoder import POOLED, Encoder

USUAL_DETECTIONS = 100
_LEVELS = 4


@dataclass(frozen=True)
class DetectorDesign:
    head: str
    stages: Sequence[str]
    size: int  # of an image's longer side
    short_side: int  # the most for its shorter one
    pyramid_width: int
    anchor_sizes: Sequence[Sequence[float]]  # for each level
    anchor_ratios: Sequence[float]  # height / width
    proposals: int  # of an image, that go on to the box head
    regions: int  # of an image, that the box head trains on
    detections: int

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DetectorDesign":
        return cls(**stored)

    def long_side(self, size: tuple[int, int]) -> int:
        """What the longer side of an image is resized to."""
        return max(1, min(self.size, round(self.short_side * max(size) / min(size))))


def design_for(train: SceneSet, encoder: Encoder, settings: DetectSettings, device: str) -> DetectorDesign:
    if settings.head == "mask-rcnn" and not train.has_masks:
        raise RegraftError(f"{train.images.origin} holds no masks for mask-rcnn to learn. Leave --head out.")
    largest = 640 if device == "cpu" else 1333
    size = settings.size or int(np.clip(np.median([max(scene.size) for scene in train.scenes]), 64, largest))
    stages = pyramid_stages(encoder)
    shapes = np.array([np.array(t.box[2:]) * size / max(scene.size) for scene in train.scenes for t in scene.targets])
    smallest = settings.anchor_size or float(np.quantile(np.sqrt(shapes.prod(axis=1)), 0.1).clip(8, 64))
    steps = (1,) if settings.anchor_size else (1, 2**0.5)
    ratios = settings.anchor_ratios or np.quantile(shapes[:, 1] / shapes[:, 0], (0.1, 0.5, 0.9)).clip(1 / 8, 8)
    busy = int(np.quantile([len(scene.targets) for scene in train.scenes], 0.9))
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
        proposals=settings.proposals or max(2 * detections, min(1000, 8 * busy)),
        regions=settings.regions or int(np.clip(3 * busy, 64, 512)),
        detections=detections,
    )


def pyramid_stages(encoder: Encoder) -> list[str]:
    """The last stage at each of the four coarsest resolutions."""
    by_side = {encoder.shapes[stage][1]: stage for stage in encoder.stages if stage != POOLED}
    if len(by_side) < 2:
        raise RegraftError(
            f"The stages of {encoder.spec.origin} have one resolution, and a detector needs several. "
            "Choose a convolutional encoder, such as resnet18.a1_in1k."
        )
    return list(by_side.values())[-_LEVELS:]
