"""Reading a mask of defects: the numbers that its file holds, and not the picture that they make."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from regraft.data.images import files as image_files
from regraft.data.images.depth import DepthScale
from regraft.data.images.files import UnreadableError
from regraft.data.images.reader import TO_UPRIGHT, read_image


def read_mask(paths: Sequence[str], photo: Any, side: int) -> np.ndarray:
    """Return where any of a photo's masks is set, upright, with a longer side of `side`.

    UnreadableError says why that cannot be done.
    """
    upright = read_image(photo, side, DepthScale(), keep_aspect=True)
    height, width = upright.pixels.shape[:2]
    whole = np.zeros((height, width), np.uint8)
    for path in paths:
        mask = fitted_to(_marked_pixels(path), photo, upright.size)
        whole |= np.asarray(mask.convert("L").resize((width, height), Image.Resampling.BOX))
    if not whole.any():
        raise UnreadableError("it is empty")
    return whole > whole.max() // 4  # a hairline fades as it shrinks


def fitted_to(mask: Image.Image, photo: Any, size: tuple[int, int]) -> Image.Image:
    """Return the mask in the shape of its photo, whose upright `size` is given."""
    if not _is_same_shape(mask.size, size):  # it may have been drawn on the photo as that is stored
        mask = turned_as(mask, photo)
    if not _is_same_shape(mask.size, size):
        raise UnreadableError("its shape is not that of its photo, which has {}×{} pixels".format(*size))
    return mask


def _marked_pixels(path: str) -> Image.Image:
    """Return a 1-bit image that is set wherever the file has any value but 0."""
    read_image(path, 8, DepthScale())  # this words the reason for a damaged file
    try:
        with image_files.raised_pixel_limit(), image_files.open_image(path) as image:
            # A palette's numbers count, unless an optimiser has put another colour than black first.
            is_reordered = image.mode == "P" and any((image.getpalette() or ())[:3]) and not image.has_transparency_data
            colours = np.asarray(image.convert("RGB")) if is_reordered else None
            values = (
                colours if colours is not None and not colours.max(axis=2).all() else np.atleast_3d(np.asarray(image))
            )
            is_lossy, has_alpha = image.format == "JPEG", image.mode in ("LA", "RGBA")
    except image_files.NeedsTifffileError:
        values, is_lossy, has_alpha = np.atleast_3d(image_files.read_with_tifffile(path)[0].values), False, False
    levels = (values[..., :-1] if has_alpha else values).max(axis=2)
    marked = levels > (levels.max() // 2 if is_lossy else 0)
    if has_alpha and not values[..., -1].all():  # strokes on a transparent layer, which may be black
        is_painted = values[..., -1] > 0
        marked = marked & is_painted if (marked & is_painted).any() else is_painted
    return turned_as(Image.fromarray(marked), path)


def turned_as(mask: Image.Image, file: Any) -> Image.Image:
    """Return the mask turned by a file's EXIF orientation."""
    if not isinstance(file, str | os.PathLike | bytes):
        return mask
    try:
        with image_files.raised_pixel_limit(), image_files.open_image(file) as image:
            orientation = 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)
    except image_files.NeedsTifffileError:
        return mask
    return mask.transpose(TO_UPRIGHT[orientation]) if orientation in TO_UPRIGHT else mask


def _is_same_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return math.isclose(first[0] / first[1], second[0] / second[1], rel_tol=0.02 + 1 / min(*first, *second))
