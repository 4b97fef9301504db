"""What the tasks' drawings share: their size, their colours, and how they are saved."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from regraft.core.files import write_bytes
from regraft.data.images.clips import clip_and_time

DRAWN_SIDE = 768  # so that names stay legible beside small objects
_MOST_MAP_SIDE = 2048


def colour_of(label: str, classes: Sequence[str]) -> tuple[int, ...]:
    """Return a class's colour, or grey if the model lacks it. Hues lie a golden angle apart, so any few differ."""
    if label not in classes:
        return 160, 160, 160
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(classes.index(label) * 0.382 % 1, 0.7, 1))


def with_longer_side(size: tuple[int, int], side: int) -> tuple[int, int]:
    width, height = (max(1, round(length * side / max(size))) for length in size)
    return width, height


def enlarged(scores: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a map of patch scores with that width and height."""
    return np.asarray(Image.fromarray(scores.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))


class Drawing(NamedTuple):
    """An image with its answer drawn on it."""

    pixels: np.ndarray
    scores: np.ndarray | None = None  # of its patches, for a model that has them
    original_size: tuple[int, int] = (1, 1)  # which those are enlarged to

    def jpeg(self) -> bytes:
        Image.fromarray(self.pixels).save(encoded := io.BytesIO(), "JPEG", quality=90)
        return encoded.getvalue()

    def save(self, folder: Path, image_name: str) -> None:
        """Write a JPEG file that is named after the image, and beside it any scores as a .npy file."""
        write_bytes(path := free_path(folder, image_name, ".jpg"), self.jpeg())
        if self.scores is not None:
            size = with_longer_side(self.original_size, min(_MOST_MAP_SIDE, max(self.original_size)))
            np.save(encoded := io.BytesIO(), enlarged(self.scores, size))
            write_bytes(path.with_suffix(".npy"), encoded.getvalue())


def free_path(folder: Path, image_name: str, suffix: str) -> Path:
    """Return a file that is named after the image, with a number if that name is taken."""
    file, time = clip_and_time(image_name)
    stem = Path(file).stem[:150] + ("" if time is None else f"-{time:.4f}")
    path, number = folder / f"{stem}{suffix}", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}{suffix}"
    return path
