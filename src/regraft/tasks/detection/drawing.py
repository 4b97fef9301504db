"""Boxes and masks drawn on an image."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from regraft.core.text import printable
from regraft.data.images.reader import Decoded
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation
from regraft.tasks.drawing import DRAWN_SIDE, colour_of


def drawn(image: Decoded, objects: Sequence[Annotation], classes: Sequence[str]) -> np.ndarray:
    """Return the image with its objects drawn on, the small over the large. The surest of each class is named."""
    zoom = max(DRAWN_SIDE, *image.pixels.shape[:2]) / max(image.size)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    canvas = Image.fromarray(image.pixels).resize((width, height))
    shown = sorted(objects, key=lambda each: -each.box[2] * each.box[3])
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(max(width, height) // 45)
    for each in shown:
        colour, (x, y, box_width, box_height) = colour_of(each.label, classes), (zoom * each for each in each.box)
        if each.mask:
            canvas.paste(colour, mask=Image.fromarray(masks.decoded(each.mask) * 90).resize(canvas.size))
        pen.rectangle((x, y, x + box_width, y + box_height), outline=colour, width=2)
    for label, each in {each.label: each for each in sorted(shown, key=lambda each: each.score)}.items():
        text = printable(label)[:40] + (f" {each.score:.0%}" if each.score < 1 else "")
        x = max(0, min(zoom * each.box[0] + 3, width - font.getbbox(text)[2]))
        pen.text((x, zoom * each.box[1]), text, colour_of(label, classes), font, stroke_width=2, stroke_fill="black")
    return np.asarray(canvas)
