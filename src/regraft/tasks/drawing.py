"""What the tasks' drawings share: their size, their colours, and how they are saved."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from regraft.core.files import write_bytes

DRAWN_SIDE = 768  # so that names stay legible beside small objects


def colour_of(label: str, classes: Sequence[str]) -> tuple[int, ...]:
    """Return a class's colour, or grey if the model lacks it. Hues lie a golden angle apart, so any few differ."""
    if label not in classes:
        return 160, 160, 160
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(classes.index(label) * 0.382 % 1, 0.7, 1))


def free_path(folder: Path, image_name: str, suffix: str) -> Path:
    """Return a file that is named after the image, with a number if that name is taken."""
    stem = Path(image_name).stem[:150]
    path, number = folder / f"{stem}{suffix}", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}{suffix}"
    return path


def save_drawing(pixels: np.ndarray, folder: Path, image_name: str) -> Path:
    """Write a JPEG file that is named after the image, and return its path."""
    path, encoded = free_path(folder, image_name, ".jpg"), io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=90)
    write_bytes(path, encoded.getvalue())
    return path
