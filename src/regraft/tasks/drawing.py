"""Boxes and masks drawn on an image."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from regraft.core.files import write_bytes
from regraft.core.text import printable
from regraft.data.images.reader import Decoded
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation

LEAST_SCORE = 0.5  # of the detections that are drawn
DRAWN_SIDE = 768  # so that names stay legible beside small objects


def colour_of(label: str, classes: Sequence[str]) -> tuple[int, ...]:
    """Return a class's colour, or grey if the model lacks it. Hues lie a golden angle apart, so any few differ."""
    if label not in classes:
        return 160, 160, 160
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(classes.index(label) * 0.382 % 1, 0.7, 1))


def drawn(image: Decoded, objects: Sequence[Annotation], classes: Sequence[str]) -> np.ndarray:
    """Return the image with its objects drawn on, the small over the large. The surest of each class is named."""
    zoom = max(DRAWN_SIDE, *image.pixels.shape[:2]) / max(image.size)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    canvas = Image.fromarray(image.pixels).resize((width, height))
    shown = sorted((each for each in objects if each.score >= LEAST_SCORE), key=lambda each: -each.box[2] * each.box[3])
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


def save_drawing(pixels: np.ndarray, folder: Path, image_name: str) -> Path:
    """Write a JPEG file that is named after the image, with a number if that name is taken, and return its path."""
    stem = Path(image_name).stem[:150]
    path, number = folder / f"{stem}.jpg", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}.jpg"
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=90)
    write_bytes(path, encoded.getvalue())
    return path
