"""Augmentation on the CPU, with numba: each image goes through all of its steps while it is in the processor's cache.

Loops run from 0 over flat planes, and branch only outside their innermost level, so that they compile to vector code.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from regraft.networks.augment.draws import BRIGHTNESS, CONTRAST, GREY_WEIGHTS, SATURATION, blur_radius

_f32 = np.float32
_RED, _GREEN, _BLUE = map(_f32, GREY_WEIGHTS)
_ZERO, _HALF, _ONE = _f32(0), _f32(0.5), _f32(1)


def render(pixels: np.ndarray, draws: np.ndarray, size: int) -> np.ndarray:
    """Return (images, size, size, 3) float32 from 0 to 1, from (images, side, side, 3) uint8 and a draw for each."""
    views = np.empty((len(pixels), size, size, 3), np.float32)
    _render(np.ascontiguousarray(pixels), draws, blur_radius(size), views)
    return views


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    jit = partial(numba.njit, nogil=True, fastmath=True, error_model="numpy")
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # neither the package's folder nor the user's home can be written
        return jit(function)


@_compiled
def _render(pixels: np.ndarray, draws: np.ndarray, radius: int, views: np.ndarray) -> None:
    size = views.shape[1]
    planes = np.empty((3, size, size), np.float32)
    red, green, blue = planes[0].ravel(), planes[1].ravel(), planes[2].ravel()
    for n in range(len(pixels)):
        draw = draws[n]
        source = pixels[n]
        if draw.turn_source != 0 or draw.hole[2] > 0:
            source = _rotate_and_cut_out(source, draw.turn_source, draw.aspect, draw.hole)
        _resized_crop(source, draw.box, draw.flip, planes)
        _rotate_planes(planes, draw.turn_crop)
        for step in draw.order[: 4 * draw.jitter]:
            _jitter(red, green, blue, step, draw.amounts[step])
        if draw.grey:
            _blend(red, green, blue, _ZERO, _ONE, _ZERO)
        if draw.sigma > 0:
            _blur(planes, draw.sigma, radius)
        if draw.solarise:
            _solarise(planes.ravel())
        _rotate_planes(planes, draw.turn_view)
        view = views[n].ravel()
        for i in range(size * size):
            view[3 * i], view[3 * i + 1], view[3 * i + 2] = red[i], green[i], blue[i]


@_compiled
def _rotate(source: np.ndarray, angle: float, aspect: float, target: np.ndarray) -> None:
    """Rotate a (side, side, channels) image into `target`, by nearest neighbour and with black corners.

    The square was squeezed from a frame of ratio `aspect`, and is rotated as that frame would be.
    """
    side = len(source)
    cos, sin, centre = math.cos(angle), math.sin(angle), (side - 1) / 2
    for y in range(side):
        for x in range(side):
            row = math.floor(cos * (y - centre) + sin * (x - centre) * aspect + centre + 0.5)
            column = math.floor(cos * (x - centre) - sin * (y - centre) / aspect + centre + 0.5)
            inside = 0 <= row < side and 0 <= column < side
            for channel in range(source.shape[2]):
                target[y, x, channel] = source[row, column, channel] if inside else 0


@_compiled
def _rotate_and_cut_out(source: np.ndarray, angle: float, aspect: float, hole: np.ndarray) -> np.ndarray:
    target = np.empty_like(source)
    _rotate(source, angle, aspect, target)
    target[max(0, hole[0]) : max(0, hole[0] + hole[2]), max(0, hole[1]) : max(0, hole[1] + hole[3])] = 0
    return target


@_compiled
def _rotate_planes(planes: np.ndarray, angle: float) -> None:
    if angle != 0:
        _rotate(planes.copy().transpose(1, 2, 0), angle, 1.0, planes.transpose(1, 2, 0))


@_compiled
def _resize_weights(start: int, length: int, side: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each output pixel along one axis, the source pixels and weights of an antialiased linear resize."""
    scale = length / size
    reach = max(scale, 1.0)
    count = math.ceil(2 * reach)
    places, weights = np.empty((size, count), np.uint32), np.empty((size, count), np.float32)
    for i in range(size):
        centre = (i + 0.5) * scale - 0.5
        first, total = math.floor(centre - reach) + 1, 0.0
        for k in range(count):
            weight = max(0.0, 1 - abs(first + k - centre) / reach) if 0 <= first + k < length else 0.0
            total += weight
            place = start + first + k
            weights[i, k] = weight if 0 <= place < side else 0.0
            places[i, k] = min(max(place, start, 0), start + length - 1, side - 1)
        for k in range(count):
            weights[i, k] /= total
    return places, weights


@_compiled
def _resized_crop(source: np.ndarray, box: np.ndarray, flip: int, planes: np.ndarray) -> None:
    """Write a crop into (3, size, size) `planes`, from 0 to 1. Each line is resized vertically, then across."""
    side, size = len(source), planes.shape[1]
    rows, row_weights = _resize_weights(box[0], box[2], side, size)
    columns, column_weights = _resize_weights(box[1], box[3], side, size)
    left, right = 3 * max(box[1], 0), 3 * min(box[1] + box[3], side)
    line = np.zeros(3 * side, np.float32)
    used, lines = line[left:right], source.reshape(side, 3 * side)
    three = np.uint64(3)  # unsigned indices spare numba its check for negative ones
    for y in range(size):
        used[:] = 0
        for k in range(rows.shape[1]):
            weight, values = row_weights[y, k] / _f32(255), lines[rows[y, k], left:right]
            for i in range(len(used)):
                used[i] += weight * _f32(values[i])
        for x in range(size):
            red = green = blue = _ZERO
            for k in range(columns.shape[1]):
                weight, at = column_weights[x, k], three * columns[x, k]
                red += weight * line[at]
                green += weight * line[at + np.uint64(1)]
                blue += weight * line[at + np.uint64(2)]
            to = np.uint64(size - 1 - x if flip else x)
            planes[0, y, to], planes[1, y, to], planes[2, y, to] = red, green, blue


@_compiled
def _jitter(red: np.ndarray, green: np.ndarray, blue: np.ndarray, step: int, amount: np.float32) -> None:
    """Change the brightness, contrast, saturation or hue in place."""
    if step == BRIGHTNESS:
        _blend(red, green, blue, amount, _ZERO, _ZERO)
    elif step == CONTRAST:
        total = _ZERO
        for i in range(len(red)):
            total += _RED * red[i] + _GREEN * green[i] + _BLUE * blue[i]
        _blend(red, green, blue, amount, _ZERO, (_ONE - amount) * total / _f32(len(red)))
    elif step == SATURATION:
        _blend(red, green, blue, amount, _ONE - amount, _ZERO)
    elif amount != 0:
        _shift_hue(red, green, blue, amount)


@_compiled
def _clamp(value: np.float32) -> np.float32:
    value = value if value > _ZERO else _ZERO
    return value if value < _ONE else _ONE


@_compiled
def _blend(
    red: np.ndarray, green: np.ndarray, blue: np.ndarray, own: np.float32, grey: np.float32, offset: np.float32
) -> None:
    """Replace each value by `own` times itself, plus `grey` times its pixel's greyscale, plus `offset`."""
    for i in range(len(red)):
        r, g, b = red[i], green[i], blue[i]
        shared = grey * (_RED * r + _GREEN * g + _BLUE * b) + offset
        red[i], green[i], blue[i] = _clamp(own * r + shared), _clamp(own * g + shared), _clamp(own * b + shared)


@_compiled
def _hue_distance(sector: np.float32, centre: np.float32) -> np.float32:
    """Return 0 for a hue within a sixth of the circle from a channel's own, rising to 1 at two sixths."""
    distance = sector - centre
    return _clamp(abs(distance - _f32(6) * np.floor(distance * _f32(1 / 6) + _HALF)) - _ONE)


@_compiled
def _shift_hue(red: np.ndarray, green: np.ndarray, blue: np.ndarray, shift: np.float32) -> None:
    for i in range(len(red)):
        r, g, b = red[i], green[i], blue[i]
        high, low = (r, g) if r > g else (g, r)
        high, low = high if high > b else b, low if low < b else b
        chroma = high - low
        lead = g - b if high == r else b - r + _f32(2) * chroma if high == g else r - g + _f32(4) * chroma
        sector = lead / (chroma + _f32(1e-12)) + _f32(6) * shift
        red[i] = high - chroma * _hue_distance(sector, _ZERO)
        green[i] = high - chroma * _hue_distance(sector, _f32(2))
        blue[i] = high - chroma * _hue_distance(sector, _f32(4))


@_compiled
def _blur(planes: np.ndarray, sigma: float, radius: int) -> None:
    """Apply a separable Gaussian blur with mirrored edges, in place. The filter is cut off at four sigmas."""
    size, radius = planes.shape[1], min(radius, math.ceil(4 * sigma))
    weights = np.exp(-0.5 * (np.arange(radius + 1) / sigma) ** 2)
    weights = (weights / (2 * weights.sum() - 1)).astype(np.float32)
    wide = size + 2 * radius
    padded, tall = np.empty((wide, wide), np.float32), np.empty(size * wide, np.float32)
    for plane in planes:
        for y in range(wide):
            line, values = padded[y], plane[size - 1 - abs(size - 1 - abs(y - radius))]
            middle = line[radius:]
            for x in range(size):
                middle[x] = values[x]
            for x in range(radius):
                line[x], line[wide - 1 - x] = values[radius - x], values[size - 1 - radius + x]
        _convolve(padded.ravel(), weights, wide, tall)
        _convolve(tall, weights, 1, padded.ravel()[: len(tall) - 2 * radius])
        for y in range(size):
            line, values = plane[y], padded[y]
            for x in range(size):
                line[x] = values[x]


@_compiled
def _convolve(source: np.ndarray, weights: np.ndarray, stride: int, target: np.ndarray) -> None:
    """Write to `target` a symmetric filter of values `stride` apart, in blocks that stay in the fastest cache."""
    radius = len(weights) - 1
    for start in range(0, len(target), 2048):
        block, centre = target[start : start + 2048], source[start + radius * stride :]
        for i in range(len(block)):
            block[i] = weights[0] * centre[i]
        for k in range(1, radius + 1):
            weight = weights[k]
            before, after = source[start + (radius - k) * stride :], source[start + (radius + k) * stride :]
            for i in range(len(block)):
                block[i] += weight * (before[i] + after[i])


@_compiled
def _solarise(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = values[i] if values[i] < _HALF else _ONE - values[i]
