"""How images with more than 8 bits, or with floats, become 8-bit ones."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Extent(NamedTuple):
    """The values that one deep image spans."""

    is_float: bool
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Extent":
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        return cls(values.dtype.kind == "f", low, high)


@dataclass(frozen=True)
class DepthScale:
    """The values that mean black and white. A model has one scale, as stretching each image would hide brightness."""

    integers: tuple[float, float] = (0, 65535)
    floats: tuple[float, float] = (0, 1)

    @classmethod
    def holding(cls, extents: list[Extent]) -> "DepthScale":
        integers = _range([e for e in extents if not e.is_float], (255, 1023, 4095, 65535))
        return cls(integers, _range([e for e in extents if e.is_float], (1,)))

    @classmethod
    def from_json(cls, stored: dict[str, list[float]]) -> "DepthScale":
        (black, white), (low, high) = stored["integers"], stored["floats"]
        return cls((float(black), float(white)), (float(low), float(high)))

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        low, high = self.floats if values.dtype.kind == "f" else self.integers
        scaled = (values.astype(np.float32) - low) * (255 / (high - low))
        return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _range(extents: list[Extent], usual_tops: tuple[int, ...]) -> tuple[float, float]:
    if not extents:
        return 0, usual_tops[-1]
    low, high = min(e.low for e in extents), max(e.high for e in extents)
    if low >= 0 and high <= usual_tops[-1]:
        return 0, next(top for top in usual_tops if high <= top)
    return low, high if high > low else low + 1
