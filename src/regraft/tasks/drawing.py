"""Boxes and masks drawn on an image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from regraft.base.text import printable
from regraft.data import masks
from regraft.data.annotations import Annotation
from regraft.data.reader import Decoded

SURE = 0.5
_LEAST_SIDE = 768  # so that names stay legible beside small objects


def colour_of(label: str, classes: Sequence[str]) -> tuple[int, ...]:
    """Hues a golden angle apart, so that any few differ. Grey for a class that the model lacks."""
    if label not in classes:
        return 160, 160, 160
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(classes.index(label) * 0.382 % 1, 0.7, 1))


def drawn(image: Decoded, things: Sequence[Annotation], classes: Sequence[str]) -> np.ndarray:
    """Objects that score at least `SURE`, the small over the large. The surest of each class is named."""
    zoom = max(_LEAST_SIDE, *image.pixels.shape[:2]) / max(image.size)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    canvas = Image.fromarray(image.pixels).resize((width, height))
    shown = sorted((thing for thing in things if thing.score >= SURE), key=lambda thing: -thing.box[2] * thing.box[3])
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(max(width, height) // 45)
    for thing in shown:
        colour, (x, y, box_width, box_height) = colour_of(thing.label, classes), (zoom * each for each in thing.box)
        if thing.mask:
            canvas.paste(colour, mask=Image.fromarray(masks.decoded(thing.mask) * 90).resize(canvas.size))
        pen.rectangle((x, y, x + box_width, y + box_height), outline=colour, width=2)
    for label, thing in {thing.label: thing for thing in sorted(shown, key=lambda thing: thing.score)}.items():
        text = printable(label)[:40] + (f" {thing.score:.0%}" if thing.score < 1 else "")
        x = max(0, min(zoom * thing.box[0] + 3, width - font.getbbox(text)[2]))
        pen.text((x, zoom * thing.box[1]), text, colour_of(label, classes), font, stroke_width=2, stroke_fill="black")
    return np.asarray(canvas)
