"""How large the training images were, which tells an image that may show a wider scene from the usual ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FAR_LARGER = 1.8  # times the side of the largest training image


class TrainingSides(NamedTuple):
    """The sides of squares with the area of the training images, in their own pixels."""

    median: float
    largest: float

    @classmethod
    def of(cls, sizes: Sequence[tuple[int, int]]) -> "TrainingSides":
        sides = [math.sqrt(width * height) for width, height in sizes]
        return cls(float(np.median(sides)), max(sides))

    def is_far_larger(self, size: tuple[int, int]) -> bool:
        return math.sqrt(math.prod(size)) > _FAR_LARGER * self.largest
