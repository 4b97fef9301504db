"""The random choices behind each view, made apart from the pixels so that both kernels apply the same ones.

A draw is a hash of the image, the seed and the round. So it does not depend on batches, threads or processes, and a
resumed run sees what an unbroken one would.
"""

import numpy as np

from regraft.augment.presets import View

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
DRAW = np.dtype(
    [
        ("aspect", np.float32),
        ("turn_source", np.float32),  # radians, anticlockwise
        ("hole", np.int32, 4),  # top, left, height, width, in the store's pixels
        ("box", np.int32, 4),  # the same; what lies outside the image is black
        ("flip", np.int32),
        ("turn_crop", np.float32),
        ("jitter", np.int32),
        ("order", np.int32, 4),
        ("amounts", np.float32, 4),
        ("grey", np.int32),
        ("sigma", np.float32),  # 0 for no blur
        ("solarise", np.int32),
        ("turn_view", np.float32),
    ]
)
_CENTRE_SHARE, _SHIFT_PIXELS, _HOLE_PIXELS, _CROP_TRIES = 224 / 256, 4, 8, 10
_WIDEST_CROP, _SIGMAS = 4 / 3, (0.1, 2.0)
_MIDDLE = 0.5 - 1e-9  # of two middle places, the first


def blur_radius(size: int) -> int:
    """The kernel spans a tenth of the image: 23 px at 224."""
    return max(1, size // 20)


def draw(view: View, ids: np.ndarray, aspects: np.ndarray, side: int, size: int, key: tuple[int, ...]) -> np.ndarray:
    """A DRAW for each image, from a store of `side` to a view of `size`. `ids` are uint64."""
    dice = _Dice(ids, key)
    draws = np.zeros(len(ids), DRAW)
    draws["aspect"] = aspects
    for step in ("turn_source", "turn_crop", "turn_view"):
        draws[step] = np.radians(getattr(view, step)) * dice.between(-1, 1)
    hole = round(_HOLE_PIXELS * side / size)
    draws["hole"][:, :2] = np.floor(dice.uniform(2) * side) - hole // 2
    draws["hole"][:, 2:] = hole * dice.chance(view.cutout_chance)[:, None]
    draws["box"] = _boxes(view, dice, aspects, side, size)
    draws["flip"] = dice.chance(view.flip_chance)
    draws["jitter"] = dice.chance(view.jitter_chance)
    draws["order"] = dice.uniform(4).argsort(axis=1)
    draws["amounts"] = (2 * dice.uniform(4) - 1) * view.jitter + (1, 1, 1, 0)
    draws["grey"] = dice.chance(view.grey_chance)
    draws["sigma"] = dice.between(*_SIGMAS) * dice.chance(view.blur_chance)
    draws["solarise"] = dice.chance(view.solarise_chance)
    return draws


class _Dice:
    """A SplitMix64 stream for each image."""

    def __init__(self, ids: np.ndarray, key: tuple[int, ...]) -> None:
        self.states = (ids ^ np.random.SeedSequence(key).generate_state(1, np.uint64))[:, None]

    def uniform(self, count: int) -> np.ndarray:
        bits = self.states + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        self.states = bits[:, -1:]
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53

    def between(self, low: float, high: float) -> np.ndarray:
        return low + (high - low) * self.uniform(1)[:, 0]

    def chance(self, probability: float) -> np.ndarray:
        return self.between(0, 1) < probability


def _boxes(view: View, dice: _Dice, aspects: np.ndarray, side: int, size: int) -> np.ndarray:
    whole = np.full((len(aspects), 2), side)
    if view.crop == "whole":
        return np.hstack([0 * whole, whole])
    if view.crop == "shifted":
        shift = round(_SHIFT_PIXELS * side / size)
        return np.hstack([np.floor(dice.uniform(2) * (2 * shift + 1)) - shift, whole])
    if view.crop == "centre":
        shares, places = _CENTRE_SHARE * _largest(aspects, np.ones(len(aspects))), np.full(whole.shape, _MIDDLE)
    else:
        shares, places = _random_shares(view, dice, aspects)
    lengths = np.round(shares * side).clip(1, side)
    return np.hstack([np.floor(places * (side - lengths + 1)), lengths])


def _largest(aspects: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Height and width of the largest box of each ratio, as shares of the image's."""
    return np.stack([aspects / ratios, ratios / aspects], axis=1).clip(max=1)


def _random_shares(view: View, dice: _Dice, aspects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of several random boxes that fits the true frame, or else the largest in its centre."""
    low, high = view.crop_area
    areas = low + (high - low) * dice.uniform(_CROP_TRIES)
    stretches = _WIDEST_CROP ** (2 * dice.uniform(_CROP_TRIES) - 1) / aspects[:, None]
    tries = np.sqrt(np.stack([areas / stretches, areas * stretches], axis=2))
    fits = (tries <= 1).all(axis=2)
    found, first = fits.any(axis=1, keepdims=True), tries[np.arange(len(aspects)), fits.argmax(axis=1)]
    fallback = _largest(aspects, aspects.clip(1 / _WIDEST_CROP, _WIDEST_CROP))
    return np.where(found, first, fallback), np.where(found, dice.uniform(2), _MIDDLE)
