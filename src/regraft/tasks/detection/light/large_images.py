"""Images far larger than those of training, which show either the same in more detail, or more at the same scale.

The objects tell them apart: in the right reading, they are about as large as they were in training.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.tasks.detection.light.views import usual_aspect
from regraft.tasks.training_sides import TrainingSides

_SUSPICIOUS = (
    0.35  # of the shrinking that a wider scene would show. Only its larger objects are found when it is shrunk.
)


class TrainingScale(NamedTuple):
    images: TrainingSides
    objects: dict[str, float]  # each class's usual side, as a share of its image's
    aspect: float  # the images' usual width over height

    @classmethod
    def of(cls, train: SceneSet) -> "TrainingScale":
        shares = defaultdict(list)
        for scene in train.scenes:
            for each in scene.targets:
                shares[each.label].append(_side(each.box[2:]) / _side(scene.size))
        sides = TrainingSides.of([scene.size for scene in train.scenes])
        return cls(sides, {name: float(np.median(own)) for name, own in shares.items()}, usual_aspect(train))

    @classmethod
    def from_json(cls, stored: Sequence[Any], classes: Sequence[str]) -> "TrainingScale":
        scale = cls(
            TrainingSides(*map(float, stored[0])), {name: float(stored[1][name]) for name in classes}, float(stored[2])
        )
        if not all(0 < each < math.inf for each in (*scale.images, scale.aspect, *scale.objects.values())):
            raise ValueError("a size of its training images or objects is not positive")
        return scale

    def zoom(self, size: tuple[int, int]) -> float:
        """Return how many times as large an image's side is as the usual training image's."""
        return _side(size) / self.images.median

    def growth(self, objects: Sequence[Annotation], side: float) -> float:
        """Return the logarithm of how much larger objects are than usual, where `side` pixels fill the usual frame."""
        ratios = [max(1, _side(each.box[2:])) / (side * self.objects[each.label]) for each in objects]
        return float(np.median(np.log(ratios))) if ratios else -math.inf

    def may_be_wider(self, size: tuple[int, int], growth: float) -> bool:
        """Return whether an image is worth reading at the scale of training, given its objects' growth when shrunk."""
        return self.images.is_far_larger(size) and growth < -_SUSPICIOUS * math.log(self.zoom(size))


def _side(size: Sequence[float]) -> float:
    return math.sqrt(math.prod(size))
