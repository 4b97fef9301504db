"""Heat maps, laid over their images."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from regraft.core.text import printable
from regraft.data.images.reader import Decoded
from regraft.tasks.drawing import DRAWN_SIDE, with_longer_side

_COLOUR = "#ff6a00"
_MOST_OPAQUE = 170  # of 255, so that the image shows through
_RAMP = 3.0  # the scores, on each side of the threshold, over which the colour sets in


def anomaly_heat(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return a map from 0 to 1, in which an image without a suspicious patch stays nearly clear."""
    low = max(threshold - _RAMP, (threshold + scores.max()) / 4 if threshold > 0 else -np.inf)
    return ((scores - low) / (max(threshold + _RAMP, scores.max()) - low)).clip(0, 1)


def highlighted(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Return the image in grey, and the more orange the higher `heat` is, which runs from 0 to 1 over the frame."""
    grey = image.convert("L").convert("RGB")
    strength = Image.fromarray((_MOST_OPAQUE * heat).astype(np.uint8)).resize(grey.size, Image.Resampling.BICUBIC)
    return Image.composite(Image.new("RGB", grey.size, _COLOUR), grey, strength)


def heat_map(image: Decoded, heat: np.ndarray, caption: str) -> np.ndarray:
    """Return the pixels of the highlighted image with its caption."""
    size = with_longer_side(image.size, max(DRAWN_SIDE, *image.pixels.shape[:2]))
    canvas = highlighted(Image.fromarray(image.pixels).resize(size), heat)
    font = ImageFont.load_default(max(size) // 40)
    ImageDraw.Draw(canvas).text((6, 4), printable(caption)[:60], "white", font, stroke_width=2, stroke_fill="black")
    return np.asarray(canvas)
