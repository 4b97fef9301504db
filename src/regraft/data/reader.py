"""The one image reader: anything that holds a picture in, upright 8-bit RGB out."""

import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from regraft.base import limits
from regraft.base.errors import RegraftError, some
from regraft.base.progress import warn
from regraft.data.depth import DepthScale, Extent
from regraft.data.items import Item, UnturnedItem
from regraft.runtime.threads import core_count, map_ahead

RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
IMAGE_SUFFIXES = RAW_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".heic", ".heif", ".hif", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
}
# Named, because some of Pillow's other formats hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
_RAW = "a camera RAW file; export it as JPEG or TIFF"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Decoded(NamedTuple):
    pixels: np.ndarray  # the whole frame: (side, side, 3), or in its own aspect
    size: tuple[int, int]  # width and height of the upright original
    extent: Extent | None  # for more than 8 bits
    is_stack: bool


def digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.tobytes()).digest()[:16]


class _Frame(NamedTuple):
    side: int
    keep_aspect: bool
    upright: bool


class UnreadableError(Exception):
    """Its text is the reason."""


def read_image(content: Any, side: int, scale: DepthScale, keep_aspect: bool = False) -> Decoded:
    """Decode an image completely, and fit its whole frame into a square, or its longer side to `side`."""
    frame = _Frame(side, keep_aspect, upright=not isinstance(content, UnturnedItem))
    try:
        if isinstance(content, str | os.PathLike | bytes | UnturnedItem):
            with _open(content.path if isinstance(content, UnturnedItem) else content) as image:
                return _decode(image, frame, scale, ours=True)
        if isinstance(content, Image.Image):
            return _decode(content, frame, scale, ours=False)
        image, extent = _from_array(_channels_last(content), scale)
        return Decoded(_fitted(image, frame), image.size, extent, False)
    except UnreadableError:
        raise
    except FileNotFoundError:
        raise UnreadableError("the file is missing") from None
    except UnidentifiedImageError:
        raise UnreadableError("not a grey or colour image in a known format; it may be multispectral") from None
    except Image.DecompressionBombError as error:
        count = str(error).partition("(")[2].partition(")")[0]
        raise UnreadableError(f"it has {count}; the limit is {limits.PIXELS.most:,}") from None
    except Exception as error:  # decoders raise errors of every kind on damaged files
        raise UnreadableError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def read_all(items: Sequence[Item], side: int, scale: DepthScale, keep_aspect: bool = False) -> Iterator[Decoded | str]:
    """Each item decoded, or the reason why it cannot be. Decoding runs ahead in threads."""

    def read(item: Item) -> Decoded | str:
        try:
            return read_image(item.content(), side, scale, keep_aspect)
        except UnreadableError as error:
            return str(error)

    _formats()  # before the threads start, as it changes Pillow's tables
    step = max(1, min(64, len(items) // (4 * core_count())))
    chunks = (items[start : start + step] for start in range(0, len(items), step))
    results = (r for chunk in map_ahead(lambda chunk: list(map(read, chunk)), chunks, core_count()) for r in chunk)
    stacks = []
    for item, result in zip(items, results, strict=True):
        if isinstance(result, Decoded) and result.is_stack:
            stacks.append(item.name)
        yield result
    if stacks:
        warn(f"Only the first page is read of the TIFF stacks {some(stacks)}. Save each page that matters by itself.")


def is_image(path: str) -> bool:
    """Whether a file claims to be an image, by its name or by its first bytes."""
    if os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES:
        return True
    try:
        with _open(path):
            return True
    except Exception:
        return False


@cache
def _formats() -> tuple[str, ...]:
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit refuses the photos of recent phones
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.PIXELS.most)
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _open(content: str | os.PathLike[str] | bytes) -> Image.Image:
    if isinstance(content, bytes):
        if not content:
            raise UnreadableError("it holds no data")
        return Image.open(io.BytesIO(content), formats=_formats())
    if os.path.splitext(content)[1].lower() in RAW_SUFFIXES:  # Pillow would return the small preview inside
        raise UnreadableError(_RAW)
    if not os.path.getsize(content):
        raise UnreadableError("the file is empty")
    return Image.open(content, formats=_formats())


def _decode(image: Image.Image, frame: _Frame, scale: DepthScale, ours: bool) -> Decoded:
    limits.PIXELS.check(image.width * image.height, "it")
    tiff_tags = getattr(image, "tag_v2", {})
    if ExifTags.Base.DNGVersion in tiff_tags:
        raise UnreadableError(_RAW)
    if (bands := tiff_tags.get(ExifTags.Base.SamplesPerPixel, 1)) > 4:
        raise UnreadableError(f"multispectral, with {bands} bands; save three of them as RGB")
    is_stack = image.format == "TIFF" and getattr(image, "is_animated", False)
    width, height = image.size
    if ours:  # a JPEG decodes far faster at a fraction of its size
        image.draft(None, (frame.side * 3 // 2,) * 2)
    image.load()
    # Asked after loading: HEIC and TIFF decoders turn the image themselves, and then drop the tag.
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    extent = None
    if image.mode == "F" or image.mode.startswith("I"):
        image, extent = _from_array(np.asarray(image), scale, image.info.get("transparency"))
    if turn is not None and frame.upright:
        image = image.transpose(turn)
    if (image.width > image.height) != (width > height):
        width, height = height, width
    return Decoded(_fitted(image, frame), (width, height), extent, is_stack)


def _channels_last(content: Any) -> np.ndarray:
    is_tensor = hasattr(content, "detach")
    values = np.asarray(content.detach().cpu() if is_tensor else content)
    if values.ndim == 3 and values.shape[0] <= 4 and (values.shape[2] > 4 or is_tensor):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or values.shape[2:] > (4,) or not values.size:
        raise RegraftError(f"an array of shape {values.shape} and type {values.dtype} is not a grey or colour image")
    return values[..., 0] if values.shape[2:] == (1,) else values


def _from_array(
    values: np.ndarray, scale: DepthScale, transparent: int | None = None
) -> tuple[Image.Image, Extent | None]:
    if values.dtype in (np.uint8, np.bool_):
        return Image.fromarray(np.ascontiguousarray(values)), None
    pixels = scale.to_bytes(values)
    if transparent is not None:
        pixels[values == transparent] = 255
    return Image.fromarray(np.ascontiguousarray(pixels)), Extent.of(values)


def _fitted(image: Image.Image, frame: _Frame) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    width, height = (max(1, round(frame.side * (n / max(image.size) if frame.keep_aspect else 1))) for n in image.size)
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3))
