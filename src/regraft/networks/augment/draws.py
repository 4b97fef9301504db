"""The random parameters of each view. They are drawn here, so that the CPU and GPU kernels apply the same ones.

A draw holds the parameters for one image. It is a hash of the image and of a key, such as the seed and the epoch. So it
does not depend on batches, threads or processes, and a resumed run sees the views that an unbroken one would.
"""

import numpy as np

from regraft.networks.augment.presets import View

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
DRAW = np.dtype(
    [
        ("aspect", np.float32),  # width / height of the original
        ("turn_source", np.float32),  # radians, anticlockwise
        ("hole", np.int32, 4),  # the cutout: top, left, height, width, in the store's pixels
        ("box", np.int32, 4),  # the crop, in the same form; what lies outside the image is black
        ("flip", np.int32),
        ("turn_crop", np.float32),
        ("jitter", np.int32),
        ("order", np.int32, 4),  # in which the four colour changes run
        ("amounts", np.float32, 4),  # factors of brightness, contrast and saturation, and the shift of hue
        ("grey", np.int32),
        ("sigma", np.float32),  # 0 for no blur
        ("solarise", np.int32),
        ("turn_view", np.float32),
    ]
)
_CENTRE_SHARE = 224 / 256  # of the shorter side, in a centre crop
_SHIFT_PIXELS = 4  # the furthest that a shifted crop moves, in the view's pixels
_HOLE_PIXELS = 8  # the side of a cutout, in the view's pixels
_CROP_TRIES = 10
_WIDEST_CROP = 4 / 3  # the aspect ratio of a random crop, either way round
_SIGMAS = (0.1, 2.0)  # the range of the Gaussian blur, in pixels
_FULL_BLUR_SIZE = 224  # the papers state that range for this size, so it shrinks with a smaller view
_MIDDLE = 0.5 - 1e-9  # just under a half, so that a crop which cannot be centred exactly lies a pixel earlier


def blur_radius(size: int) -> int:
    """Return the radius of a blur filter that spans a tenth of the image: 23 px at 224."""
    return max(1, size // 20)


def draw(view: View, ids: np.ndarray, aspects: np.ndarray, side: int, size: int, key: tuple[int, ...]) -> np.ndarray:
    """Return a DRAW record for each image, for a store of `side` and a view of `size`. `ids` are uint64 hashes."""
    random = _RandomStreams(ids, key)
    draws = np.zeros(len(ids), DRAW)
    draws["aspect"] = aspects
    for step in ("turn_source", "turn_crop", "turn_view"):
        draws[step] = np.radians(getattr(view, step)) * random.between(-1, 1)
    hole = round(_HOLE_PIXELS * side / size)
    draws["hole"][:, :2] = np.floor(random.uniform(2) * side) - hole // 2
    draws["hole"][:, 2:] = hole * random.chance(view.cutout_chance)[:, None]
    draws["box"] = _crop_boxes(view, random, aspects, side, size)
    draws["flip"] = random.chance(view.flip_chance)
    draws["jitter"] = random.chance(view.jitter_chance)
    draws["order"] = random.uniform(4).argsort(axis=1)
    draws["amounts"] = (2 * random.uniform(4) - 1) * view.jitter + (1, 1, 1, 0)
    draws["grey"] = random.chance(view.grey_chance)
    draws["sigma"] = min(1, size / _FULL_BLUR_SIZE) * random.between(*_SIGMAS) * random.chance(view.blur_chance)
    draws["solarise"] = random.chance(view.solarise_chance)
    return draws


class _RandomStreams:
    """A SplitMix64 random number generator for each image."""

    def __init__(self, ids: np.ndarray, key: tuple[int, ...]) -> None:
        self.states = (ids ^ np.random.SeedSequence(key).generate_state(1, np.uint64))[:, None]

    def uniform(self, count: int) -> np.ndarray:
        """Return (images, count) numbers from 0 to 1."""
        bits = self.states + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        self.states = bits[:, -1:]
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53

    def between(self, low: float, high: float) -> np.ndarray:
        return low + (high - low) * self.uniform(1)[:, 0]

    def chance(self, probability: float) -> np.ndarray:
        return self.between(0, 1) < probability


def _crop_boxes(view: View, random: _RandomStreams, aspects: np.ndarray, side: int, size: int) -> np.ndarray:
    """Return the top, left, height and width of each image's crop, in the store's pixels."""
    whole = np.full((len(aspects), 2), side)
    if view.crop == "whole":
        return np.hstack([0 * whole, whole])
    if view.crop == "shifted":
        shift = round(_SHIFT_PIXELS * side / size)
        return np.hstack([np.floor(random.uniform(2) * (2 * shift + 1)) - shift, whole])
    if view.crop == "centre":
        shares = _CENTRE_SHARE * _largest_crop(aspects, np.ones(len(aspects)))
        places = np.full(whole.shape, _MIDDLE)
    else:
        shares, places = _random_crops(view, random, aspects)
    lengths = np.round(shares * side).clip(1, side)
    return np.hstack([np.floor(places * (side - lengths + 1)), lengths])


def _largest_crop(aspects: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Return the height and width of the largest crop with each aspect ratio, as shares of the image's."""
    return np.stack([aspects / ratios, ratios / aspects], axis=1).clip(max=1)


def _random_crops(view: View, random: _RandomStreams, aspects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each crop's height and width as shares of the image's, and its place from 0 to 1 in the room left.

    As in torchvision's RandomResizedCrop, the first of several tries that fits is taken, or else a centre crop.
    """
    low, high = view.crop_area
    areas = low + (high - low) * random.uniform(_CROP_TRIES)
    stretches = _WIDEST_CROP ** (2 * random.uniform(_CROP_TRIES) - 1) / aspects[:, None]
    tries = np.sqrt(np.stack([areas / stretches, areas * stretches], axis=2))
    fits = (tries <= 1).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    first = tries[np.arange(len(aspects)), fits.argmax(axis=1)]
    fallback = _largest_crop(aspects, aspects.clip(1 / _WIDEST_CROP, _WIDEST_CROP))
    return np.where(found, first, fallback), np.where(found, random.uniform(2), _MIDDLE)
