"""Masks in colour, and laid over their images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from regraft.core.text import printable
from regraft.data.images.reader import Decoded
from regraft.data.masks.mask_set import NO_LABEL
from regraft.data.masks.meanings import BACKGROUND
from regraft.tasks.drawing import DRAWN_SIDE, colour_of
from regraft.tasks.segmentation.scores import pixels_of_classes

_OPACITY = 115  # of 255, so that the image shows through
_UNLABELLED_GREY = (64, 64, 64)
_NAMED_CLASSES = 12


def is_background(name: str) -> bool:
    return name.strip("_").casefold() in (BACKGROUND, "0", "#000000")


def class_colour(name: str, classes: Sequence[str]) -> tuple[int, ...]:
    return (0, 0, 0) if is_background(name) else colour_of(name, classes)


def in_colours(mask: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Return a palette image that holds the mask's own numbers."""
    palette = [class_colour(name, classes) for name in classes] + [_UNLABELLED_GREY] * (NO_LABEL + 1 - len(classes))
    image = Image.fromarray(mask)
    image.putpalette(np.array(palette, np.uint8).tobytes())
    return image


def overlaid(image: Decoded, mask: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Return the image with each class in its colour. The background stays clear, and what is unlabelled is dimmed."""
    zoom = max(DRAWN_SIDE, *image.pixels.shape[:2]) / max(image.size)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    colours = in_colours(mask, classes).resize((width, height), Image.Resampling.NEAREST)
    opacities = np.full(NO_LABEL + 1, _OPACITY, np.uint8)
    opacities[[place for place, name in enumerate(classes) if is_background(name)]] = 0
    canvas = Image.fromarray(image.pixels).resize((width, height))
    return Image.composite(colours.convert("RGB"), canvas, Image.fromarray(opacities[np.asarray(colours)]))


def drawn(image: Decoded, mask: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return the same with the names and the shares of the largest classes."""
    canvas, shares = overlaid(image, mask, classes), pixels_of_classes(mask, len(classes)) / mask.size
    line = max(canvas.size) // 45
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(line)
    shown = [place for place in np.argsort(-shares) if shares[place] and not is_background(classes[place])]
    for number, place in enumerate(shown[:_NAMED_CLASSES]):
        text, colour = f"{printable(classes[place])[:40]} {shares[place]:.1%}", class_colour(classes[place], classes)
        pen.text((6, 4 + 1.2 * line * number), text, colour, font, stroke_width=2, stroke_fill="black")
    return np.asarray(canvas)
