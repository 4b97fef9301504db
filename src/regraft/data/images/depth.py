"""How images with more than 8 bits, or with floats, become 8-bit ones.

A model has one scale, since stretching each image by itself would hide how bright it is. `Extent.of` measures one
image, `DepthScale.holding` fits the scale to the training images, and `DepthScale.range_for` applies it to any image.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import RegraftError

Range = tuple[float, float]  # the values that become black and white

_UNIT: Range = (0.0, 1.0)
_EIGHT_BITS: Range = (0.0, 255.0)
_SIXTEEN_BITS: Range = (0.0, 65535.0)
_BIT_DEPTH_TOPS = tuple(2**bits - 1 for bits in range(8, 17))

_SAMPLED_VALUES = 20_000
_NO_DATA = (-9999, -32767, -32768, -99999, -999999, -(2**31), 2**31 - 1, 2**32 - 1)
_NO_DATA_FROM = 1e30  # float32's limits and their like
_NO_DATA_IF_DETACHED = (-999, -1, 0, 9999, 32767, 65535)
_DETACHED = 2  # a value is an outlier if it lies this many times the content's span beyond the content
_OVERSHOOT = 0.25  # of a range: bicubic resizing and added noise push values a little outside it


class Extent(NamedTuple):
    """The values that one image's real content spans, without no-data values and outliers."""

    is_float: bool
    low: float
    high: float
    median: float
    is_whole: bool  # no value has a fraction
    is_array: bool  # handed over from Python in a type that says nothing about its range, such as float32 or int64

    @classmethod
    def of(cls, values: np.ndarray, no_data: float | None = None, in_memory: bool = False) -> "Extent | None":
        """Measure a sample of an image's values. Return None for a blank image, which suits any scale."""
        step = values.size // _SAMPLED_VALUES + 1
        while math.gcd(step, values.size) > 1:  # otherwise the sample might keep to one band or a few columns
            step += 1
        sample = values.reshape(-1)[::step]
        sample = sample[~is_missing(sample, no_data)].astype(np.float64)
        sample = np.sort(sample[(np.abs(sample) < _NO_DATA_FROM) & ~np.isin(sample, _NO_DATA)])
        if not sample.size or (sample[0] == sample[-1] and sample[0] in _NO_DATA_IF_DETACHED):
            return None
        is_array = in_memory and (values.dtype.kind == "f" or values.itemsize != 2)
        if is_array and sample[0] >= 0 and sample[-1] <= 255:  # an ordinary photo: black and highlights are content
            content = _trimmed(sample)
        else:
            content = _without_outliers(_without_fill_values(sample))
        return cls(
            is_float=values.dtype.kind == "f",
            low=float(content[0]),
            high=float(content[-1]),
            median=float(content[len(content) // 2]),
            is_whole=bool((content == content.round()).all()),
            is_array=is_array,
        )

    @property
    def kind(self) -> str:
        return "floats" if self.is_float else "integers"


def is_missing(values: np.ndarray, no_data: float | None) -> np.ndarray:
    """Return where the values are NaN, or equal to the no-data value that their file states."""
    if no_data is None:
        return np.isnan(values)
    with np.errstate(over="ignore"):
        return np.isnan(values) | (values == no_data)


def _without_fill_values(ordered: np.ndarray) -> np.ndarray:
    """Drop values such as 0 and 65535 where they lie far from all the others, however many pixels have them."""
    is_suspect = np.isin(ordered, _NO_DATA_IF_DETACHED)
    if is_suspect.all() or not is_suspect.any():
        return ordered
    others = _without_outliers(ordered[~is_suspect])
    reach = _DETACHED * (others[-1] - others[0])
    if not reach:
        return ordered
    is_detached = (ordered < others[0] - reach) | (ordered > others[-1] + reach)
    return ordered[~(is_suspect & is_detached)]


def _trimmed(ordered: np.ndarray) -> np.ndarray:
    """Drop the outer 0.1% at each end."""
    count = len(ordered) // 1000
    return ordered[count : len(ordered) - count]


def _without_outliers(ordered: np.ndarray) -> np.ndarray:
    """Drop the outer 0.1% at each end, and whatever of the outer 1% lies beyond a wide gap."""
    ordered = _trimmed(ordered)
    first = min(len(ordered) // 100 + 1, (len(ordered) - 1) // 2)
    last = len(ordered) - 1 - first
    reach = _DETACHED * (ordered[last] - ordered[first])
    if not reach:  # small objects on a flat ground
        return ordered
    after_gaps = np.flatnonzero(np.diff(ordered) > reach) + 1
    start = max(after_gaps[after_gaps <= first], default=0)
    end = min(after_gaps[after_gaps > last], default=len(ordered))
    return ordered[start:end]


class Seen(NamedTuple):
    """What the training images of one kind spanned, the odd ones included."""

    lowest: float
    dimmest_peak: float
    highest: float

    def includes(self, extent: Extent) -> bool:
        """Return whether an image is like the training images, with some room for being darker or brighter."""
        room = _OVERSHOOT * (self.highest - self.lowest)
        lowest_peak = self.dimmest_peak / 4 if self.dimmest_peak > 0 else self.dimmest_peak - room
        return self.lowest - room <= extent.low and lowest_peak <= extent.high <= self.highest + room


@dataclass(frozen=True)
class DepthScale:
    """The values that mean black and white to a model. `DepthScale()` is not fitted yet, and refuses no image."""

    integers: Range = _SIXTEEN_BITS
    floats: Range = _UNIT
    # Version 1 reads only the high byte of 16-bit colour, takes any fourth band as alpha and knows no no-data values.
    # Models that were fitted that way keep it.
    version: int = 2
    # By "integers" and "floats"; empty after a fit on 8-bit images. It changes no pixel of a training image, so
    # scales that differ only here are equal, and the images need not be decoded again.
    seen: Mapping[str, Seen] | None = field(default=None, compare=False)

    @classmethod
    def holding(cls, extents: Sequence[Extent]) -> "DepthScale":
        """Return the scale under which the content of these images fills the 8 bits."""
        ranges, seen = {"integers": _SIXTEEN_BITS, "floats": _UNIT}, {}
        for kind in ranges:
            if own := [extent for extent in extents if extent.kind == kind]:
                ranges[kind] = _range_holding(own)
                peaks = [extent.high for extent in own]
                seen[kind] = Seen(min(extent.low for extent in own), min(peaks), max(peaks))
        return cls(integers=ranges["integers"], floats=ranges["floats"], seen=seen)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DepthScale":
        """Return the scale that `dataclasses.asdict` stored."""
        seen = stored["seen"]
        return cls(
            integers=_stored_range(stored["integers"]),
            floats=_stored_range(stored["floats"]),
            version=int(stored["version"]),
            seen=None if seen is None else {kind: Seen(*map(float, own)) for kind, own in dict(seen).items()},
        )

    def own_range(self, is_float: bool) -> Range:
        return self.floats if is_float else self.integers

    def range_for(self, extent: Extent) -> Range:
        """Return the black and white of an image. Raise RegraftError if its values allow no single reading."""
        own = self.own_range(extent.is_float)
        if self.seen is None or (extent.kind in self.seen and self.seen[extent.kind].includes(extent)):
            return own
        expected = self._expected_range(extent, self.seen)
        if expected is None or (extent.is_array and expected in (_UNIT, _EIGHT_BITS)):
            if found := _usual_range(extent):
                return found
        elif not is_far_outside(extent, expected) and not (self.version > 1 and _turns_black(extent, expected)):
            return expected
        raise RegraftError(_refusal(extent, expected))

    def _expected_range(self, extent: Extent, seen: Mapping[str, Seen]) -> Range | None:
        """Return the range of the training images most like this one, or None if they were ordinary 8-bit ones."""
        own = self.own_range(extent.is_float)
        if self.version == 1:  # it did not record what it had seen, so its unused ranges cannot be told from used ones
            return None if own == _SIXTEEN_BITS and extent.is_array and extent.high <= 255 else own
        if extent.kind in seen:
            return own
        other = self.own_range(not extent.is_float)  # the same camera's images may come cast to another type
        return other if seen and other not in (_UNIT, _EIGHT_BITS) else None


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Return the values as uint8, clipped to the range. NaN becomes black."""
    with np.errstate(over="ignore"):
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def is_far_outside(extent: Extent, expected: Range) -> bool:
    """Return whether a range would turn the image all black or mostly white. A small hot spot does not count."""
    black, white = expected
    span = white - black
    is_elsewhere = not black - span <= extent.median <= white + span
    is_much_wider = extent.high - extent.low > 20 * span
    is_much_narrower = extent.is_array and 0 <= extent.low < extent.high <= min(255, span / 100)
    return is_elsewhere or is_much_wider or is_much_narrower


def _turns_black(extent: Extent, expected: Range) -> bool:
    """Return whether only the darkest few levels would be left, as of 10 bits that are read as 16."""
    black, white = expected
    return black == 0 and extent.low < extent.high < white / 50


def _range_holding(extents: Sequence[Extent]) -> Range:
    """Return a usual range, such as 12 bits or 0 to 1, if the content fills enough of it, or else the content's own."""
    low, high = _span_of_most(extents)
    is_float = extents[0].is_float
    is_array = all(extent.is_array for extent in extents)
    for top in (1, 255, 1023, 4095, 65535) if is_float else _BIT_DEPTH_TOPS:
        # Ordinary photos in another type must get the pixels that their 8-bit files would, even if they are dull.
        may_be_photos = top <= 255 and (is_array or not is_float)
        margin = top * _OVERSHOOT / 2 if is_array and is_float and top <= 255 else 0
        if -margin <= low and high <= top + margin:
            if high == low or high - low >= top * (0.25 if may_be_photos else 0.5):
                return 0.0, float(top)
            break
    return low, high if high > low else low + max(1, abs(low))


def _span_of_most(extents: Sequence[Extent]) -> Range:
    """Return the lowest and highest value, leaving out up to a tenth of the images if they lie far from the rest."""
    lows = np.sort([extent.low for extent in extents])
    highs = np.sort([extent.high for extent in extents])
    odd = (len(extents) + 5) // 10
    usual_low, usual_high = lows[odd], highs[-1 - odd]
    if reach := _DETACHED * (usual_high - usual_low):
        lows, highs = lows[lows >= usual_low - reach], highs[highs <= usual_high + reach]
    return float(lows[0]), float(highs[-1])


def _usual_range(extent: Extent) -> Range | None:
    """Return the one usual range that the values can have, if there is one."""
    if extent.is_float and extent.low >= -_OVERSHOOT and extent.high <= 1 + _OVERSHOOT:
        return _UNIT
    if extent.is_whole and extent.low >= 0 and extent.high <= 255:
        return _EIGHT_BITS
    # Small values with fractions are what normalising by a mean and a standard deviation leaves.
    if not extent.is_whole and 16 < extent.high <= 255 * (1 + _OVERSHOOT) and extent.low >= -extent.high * _OVERSHOOT:
        return _EIGHT_BITS
    if not extent.is_float and extent.low >= 0 and 2**14 <= extent.high <= 65535:  # cameras give up to 14 bits
        return _SIXTEEN_BITS
    return None


def _refusal(extent: Extent, expected: Range | None) -> str:
    found = f"its values run from {extent.low:.6g} to {extent.high:.6g}"
    if expected is not None and expected not in (_UNIT, _EIGHT_BITS):
        return (
            f"{found}, and the model was fitted on values from {expected[0]:.6g} to {expected[1]:.6g}; "
            "give it in the units of the training images"
        )
    if extent.is_array:
        return f"{found}, so it is unclear what is white; pass values from 0 to 255 or 0 to 1, without normalising them"
    return f"{found}, unlike those of the training images; save it with 8 bits, or fit a model on images like it"


def _stored_range(stored: Sequence[float]) -> Range:
    black, white = map(float, stored)
    if not -math.inf < black < white < math.inf:
        raise ValueError(f"{stored} is not a range from black to white")
    return black, white
