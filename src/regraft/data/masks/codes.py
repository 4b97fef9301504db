"""Reading a mask as a code for each pixel, before it is known which class a code stands for.

A code is the number that the file holds, or `COLOUR` plus a 24-bit colour that is not grey, or `TRANSPARENT`.
"""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from regraft.data.images import files as image_files
from regraft.data.images.depth import DepthScale
from regraft.data.images.files import UnreadableError
from regraft.data.images.masks import fitted_to, turned_as
from regraft.data.images.reader import read_image
from regraft.data.objects import masks as outlines
from regraft.data.objects.annotations import Scene

TRANSPARENT = -1
COLOUR = 1 << 24


class _Stored(NamedTuple):
    codes: np.ndarray  # (height, width)
    is_lossy: bool = False
    palette: tuple[int, ...] = ()  # red, green and blue of each number in turn


@dataclass(frozen=True, eq=False, kw_only=True)
class Mask:
    """What is known of one photo's mask. Its pixels are not kept, but read again when they are needed."""

    name: str
    size: tuple[int, int]  # the width and height of the upright photo
    read: Callable[[], np.ndarray]  # the codes, upright, perhaps at another scale than the photo
    pixels: Counter[int]  # of each code
    flat_pixels: Counter[int]  # those amid their own code, as those on a smoothed edge are not
    is_lossy: bool
    palette: dict[int, int]  # the colour of each number in use
    checksum: int


def open_mask(content: Any, photo: Any, name: str) -> Mask:
    """Return the mask in a file, a PIL image or an array. UnreadableError says why it or its photo cannot be used."""
    size = read_image(photo, 8, DepthScale()).size
    try:
        stored = _upright(content, photo, size)
    except UnreadableError as error:
        raise UnreadableError(f"its mask {name} cannot be used: {error}") from None
    return _summarised(stored, name, size, lambda: _upright(content, photo, size).codes)


def filled_outlines(scene: Scene, numbers: Mapping[str, int], name: str) -> Mask:
    """Return an image's objects as one mask, the small over the large, and with 0 for the rest."""
    read = partial(_filled, scene, numbers)
    return _summarised(_Stored(read()), name, scene.size, read)


def code_of(colours: np.ndarray) -> np.ndarray:
    """Return the codes of (..., 3) colours. A grey has its brightness for a code."""
    red, green, blue = (colours[..., band].astype(np.int32) for band in range(3))
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def colour_of(codes: np.ndarray) -> np.ndarray:
    """Return the (..., 3) colours of some codes."""
    return np.stack([np.where(codes < COLOUR, codes, codes >> shift & 255) for shift in (16, 8, 0)], axis=-1)


def runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the code and the length of each run of equal pixels. There are far fewer of them than pixels."""
    flat = codes.ravel()
    starts = np.flatnonzero(np.append(flat.size > 0, flat[1:] != flat[:-1]))
    return flat[starts], np.diff(starts, append=flat.size)


def _filled(scene: Scene, numbers: Mapping[str, int]) -> np.ndarray:
    codes = np.zeros(scene.size[::-1], np.uint16, order="F")
    objects = [(each.mask, numbers[each.label]) for each in scene.annotations if each.mask]
    for outline, number in sorted(objects, key=lambda pair: -outlines.area(pair[0])):
        codes[outlines.decoded(outline) > 0] = number
    return codes


def _summarised(stored: _Stored, name: str, size: tuple[int, int], read: Callable[[], np.ndarray]) -> Mask:
    codes = np.ascontiguousarray(stored.codes)
    # JPEG's noise leaves no area exactly flat.
    coarse = np.where(codes < 0, codes, code_of(colour_of(codes) & 0xE0 | 0x10)) if stored.is_lossy else codes
    centre = coarse[1:-1, 1:-1]
    is_flat = np.ones(centre.shape, bool)
    for corner in (coarse[:-2, :-2], coarse[:-2, 2:], coarse[2:, :-2], coarse[2:, 2:]):
        is_flat &= centre == corner
    pixels, colours = _counted(codes), code_of(np.array(stored.palette, int).reshape(-1, 3)).tolist()
    return Mask(
        name=name,
        size=size,
        read=read,
        pixels=pixels,
        flat_pixels=_counted(centre[is_flat]),
        is_lossy=stored.is_lossy,
        palette={number: colours[number] for number in pixels if 0 <= number < len(colours)},
        checksum=zlib.crc32(codes.data),
    )


def _counted(codes: np.ndarray) -> Counter[int]:
    values, lengths = runs(codes)
    distinct, places = np.unique(values, return_inverse=True)
    return Counter(dict(zip(distinct.tolist(), np.bincount(places, lengths).astype(int).tolist(), strict=True)))


def _upright(content: Any, photo: Any, size: tuple[int, int]) -> _Stored:
    is_file = isinstance(content, str | os.PathLike)
    stored = _in_file(os.fspath(content)) if is_file else _in_memory(content)
    image = Image.fromarray(stored.codes)
    return stored._replace(codes=np.asarray(fitted_to(turned_as(image, content), photo, size)))


def _in_file(path: str) -> _Stored:
    read_image(path, 8, DepthScale())  # this words the reason for a damaged file
    try:
        with image_files.raised_pixel_limit(), image_files.open_image(path) as image:
            return _in_memory(image)
    except image_files.NeedsTifffileError:
        return _in_memory(image_files.read_with_tifffile(path)[0].values)


def _in_memory(content: Any) -> _Stored:
    if not isinstance(content, Image.Image):
        return _in_array(np.asarray(content))
    if content.mode == "P":
        stored = _Stored(np.asarray(content), palette=tuple(content.getpalette() or ()))
    else:
        is_grey = content.mode in ("1", "L", "F") or content.mode.startswith("I")
        stored = _in_array(np.asarray(content if is_grey else content.convert("RGB")))
    if content.has_transparency_data:
        stored = _where_painted(stored, np.asarray(content.convert("RGBA").getchannel("A")))
    return stored._replace(is_lossy=stored.is_lossy or content.format in ("JPEG", "MPO"))


def _in_array(values: np.ndarray) -> _Stored:
    if values.ndim == 3 and 1 in (len(values), values.shape[2]):
        values = values[0] if len(values) == 1 else values[..., 0]
    is_colour = values.ndim == 3 and values.shape[2] in (3, 4) and values.dtype == np.uint8
    if not (values.size and (is_colour or (values.ndim == 2 and values.dtype.kind in "buif"))):
        raise UnreadableError(f"an array of shape {values.shape} and type {values.dtype} is no mask")
    if is_colour:
        stored = _Stored(code_of(values))
        return _where_painted(stored, values[..., 3]) if values.shape[2] == 4 else stored
    if values.dtype in (np.uint8, np.bool_):
        return _Stored(values.astype(np.uint8))
    is_blended = False
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=TRANSPARENT)
        is_blended = bool((values != values.round()).any())
        values = (255 * values if is_blended and values.max() <= 1 else values).round()
    if values.max() >= COLOUR:
        raise UnreadableError(f"it holds {values.max():.0f}, which is too large for the number of a class")
    return _Stored(np.where(values < 0, TRANSPARENT, values.clip(0).astype(np.int32)), is_blended)


def _where_painted(stored: _Stored, alpha: np.ndarray) -> _Stored:
    """Strokes may be see-through, so a pixel counts as painted from half of the highest opacity."""
    return stored._replace(codes=np.where(alpha > alpha.max() // 2, stored.codes.astype(np.int32), TRANSPARENT))
