"""Opening image files with Pillow, leaving its settings as they were, and reading what its 8-bit modes would lose."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from threading import Lock
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from regraft.core import limits
from regraft.core.extras import install_command

Encoded = str | os.PathLike[str] | bytes  # an image file, or its bytes

RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
# Named one by one, because some of Pillow's other formats hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GDAL_NO_DATA = 42113
_NEARLY_OPAQUE = 240  # of 255: a soft 16-bit gradient seldom reaches the very top
_IS_RAW = "a camera RAW file; export it as JPEG or TIFF"
_IS_MULTISPECTRAL = "multispectral, with {} bands; save three of them as RGB"


class UnreadableError(Exception):
    """An image cannot be read. The text gives the reason."""


class NeedsTifffileError(Exception):
    """A TIFF file is of a kind that Pillow does not read, or reads wrongly: `read_with_tifffile` may do it."""


class Samples(NamedTuple):
    """An image's values as its file holds them."""

    values: np.ndarray  # (height, width) or (height, width, bands)
    no_data: float | None = None  # the value that marks pixels without a measurement
    transparent: Any = None  # the grey value or colour that marks transparent pixels
    is_premultiplied: bool = False  # the colours are already multiplied by alpha
    has_true_alpha: bool = False  # the last band is 16-bit alpha, even if no pixel is quite opaque


class _PixelLimit:
    """Pillow's limit refuses the photos of recent phones, and is global. It is raised only while a thread decodes."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._readers = 0
        self._original: int | None = None

    @contextmanager
    def raised(self) -> Iterator[None]:
        with self._lock:
            if not self._readers:
                self._original = Image.MAX_IMAGE_PIXELS
                if self._original is not None:
                    Image.MAX_IMAGE_PIXELS = max(self._original, limits.PIXELS.most)
            self._readers += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1
                if not self._readers:
                    Image.MAX_IMAGE_PIXELS = self._original


raised_pixel_limit = _PixelLimit().raised


def optional_decoders() -> list[str]:
    """Return the installed packages on which it depends whether a file is readable."""
    return [name for name in ("pillow_heif", "tifffile", "imagecodecs") if find_spec(name)]


def open_image(content: Encoded) -> ImageFile.ImageFile:
    """Return the image with only its header read. Its format is told by its content."""
    if isinstance(content, bytes):
        if not content:
            raise UnreadableError("it holds no data")
    elif os.path.splitext(content)[1].lower() in RAW_SUFFIXES:  # Pillow would return the small preview inside
        raise UnreadableError(_IS_RAW)
    elif not os.path.getsize(content):
        raise UnreadableError("the file is empty")
    try:
        return Image.open(_source(content), formats=_available_formats())
    except UnidentifiedImageError:
        start = _first_bytes(content)
    if _is_heif(start):
        return _open_heif(content)
    if start.startswith(_TIFF_STARTS):
        raise NeedsTifffileError
    raise UnreadableError("not an image in a known format")


def starts_like_an_image(path: str) -> bool:
    """Return whether a file has the header of an image, even one that cannot be read."""
    try:
        start = _first_bytes(path)
        if _is_heif(start) or start.startswith(_TIFF_STARTS):
            return True
        with raised_pixel_limit(), open_image(path):
            return True
    except Exception:  # decoders raise errors of every kind on files that are not theirs
        return False


def check_header(image: Image.Image) -> None:
    """Refuse, before decoding it, an image that is too large or is not a grey or colour picture."""
    limits.PIXELS.check(image.width * image.height, "it")
    tags = _tiff_tags(image)
    if ExifTags.Base.DNGVersion in tags:
        raise UnreadableError(_IS_RAW)
    bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    if bands > 4:
        raise UnreadableError(_IS_MULTISPECTRAL.format(bands))


def stated_no_data(image: Image.Image) -> float | None:
    """Return the no-data value of a GeoTIFF, if it states one."""
    return _number(_tiff_tags(image).get(_GDAL_NO_DATA))


def deep_colour(image: ImageFile.ImageFile, content: Encoded) -> Samples | None:
    """Return all 16 bits of a colour image that is not loaded yet, or None if Pillow's own modes lose nothing.

    Pillow keeps only the high byte of each value. Told that the bytes are in the other order, it keeps the low one.
    """
    tags = _tiff_tags(image)
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and tags.get(ExifTags.Base.SamplesPerPixel, 1) >= 3
    if is_planar and max(tags.get(ExifTags.Base.BitsPerSample, (8,))) > 8:
        raise NeedsTifffileError
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return None
    tile = image.tile[0]
    if tile.codec_name == "ppm" and isinstance(tile.args, tuple) and tile.args[-1] == 65535:
        with _opened(content) as file:
            file.seek(tile.offset)
            data = file.read(image.width * image.height * 6)
        if len(data) < image.width * image.height * 6:
            raise UnreadableError("the file is truncated")
        return Samples(np.frombuffer(data, ">u2").reshape(image.height, image.width, 3))
    bands, _, depth = _raw_mode(image).partition(";")
    if depth not in ("16B", "16L", "16N") or image.format not in ("PNG", "TIFF"):
        return None
    if bands == "LA":  # its four bytes a pixel pass for 8-bit RGBA
        return Samples(decoded_as(content, "RGBA").view(">u2"), has_true_alpha=True)
    is_big_endian = depth == "16B" or (depth == "16N" and sys.byteorder == "big")
    first, second = (decoded_as(content, f"{bands.upper()};16{order}") for order in "BL")
    high, low = (first, second) if is_big_endian else (second, first)
    return Samples(
        values=high.astype(np.uint16) << 8 | low,
        has_true_alpha=image.format == "PNG" and bands == "RGBA" and high[..., 3].max() >= _NEARLY_OPAQUE,
        no_data=stated_no_data(image),
        transparent=image.info.get("transparency"),
        is_premultiplied=bands == "RGBa",
    )


def is_premultiplied(image: ImageFile.ImageFile) -> bool:
    """Return whether Pillow will divide the colours of an 8-bit image, not loaded yet, by its fourth band."""
    return bool(image.tile) and _raw_mode(image) == "RGBa"


def decoded_as(content: Encoded, raw_mode: str) -> np.ndarray:
    """Return the pixels that Pillow decodes when told that the file stores them in `raw_mode`."""
    with open_image(content) as image:
        image.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in image.tile
        ]
        return np.array(image)


def read_with_tifffile(content: Encoded) -> tuple[Samples, int, bool]:
    """Return a TIFF file's first page, its EXIF orientation, and whether more pages follow."""
    if not find_spec("tifffile"):
        raise UnreadableError(
            "a TIFF file that is damaged, multispectral or of a rarer kind, such as colour in floats; "
            "for the last, run: pip install tifffile"
        )
    import tifffile

    with _opened(content) as file, tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise UnreadableError("the file is truncated")
        page: Any = tiff.pages[0]
        limits.PIXELS.check(page.imagewidth * page.imagelength * page.imagedepth, "it")
        if ExifTags.Base.DNGVersion in page.tags or page.photometric == tifffile.PHOTOMETRIC.CFA:
            raise UnreadableError(_IS_RAW)
        if page.samplesperpixel not in (1, 3, 4):
            raise UnreadableError(_IS_MULTISPECTRAL.format(page.samplesperpixel))
        is_grey_or_rgb = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if not is_grey_or_rgb or page.axes not in ("YX", "YXS", "SYX") or page.dtype.kind not in "buif":
            raise UnreadableError("a TIFF file that holds neither grey nor RGB values; save it as RGB")
        try:
            values = page.asarray(maxworkers=1)
        except (ValueError, ImportError) as error:
            if "imagecodecs" not in str(error):
                raise
            raise UnreadableError("its compression needs another package; run: pip install imagecodecs") from None
        if page.axes == "SYX":
            values = values.transpose(1, 2, 0)
        if page.extrasamples[-1:] == (tifffile.EXTRASAMPLE.UNSPECIFIED,):
            values = values[..., :3]
        samples = Samples(values, no_data=_number(page.tags.valueof(_GDAL_NO_DATA)))
        return samples, int(page.tags.valueof(ExifTags.Base.Orientation.value, 1)), len(tiff.pages) > 1


def _available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _is_heif(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS


def _open_heif(content: Encoded) -> ImageFile.ImageFile:
    if not find_spec("pillow_heif"):
        raise UnreadableError(f"a HEIC file; to read it, run: {install_command('heic')}")
    from pillow_heif import HeifImageFile  # used directly, as registering it would change Pillow for the whole program

    return HeifImageFile(_source(content))


def _source(content: Encoded) -> str | IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else os.fspath(content)


def _opened(content: Encoded) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else open(content, "rb")


def _first_bytes(content: Encoded) -> bytes:
    with _opened(content) as file:
        return file.read(12)


def _tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Return Pillow's name for the way in which the file stores a pixel, such as "RGB;16B"."""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _number(text: Any) -> float | None:
    try:
        return float(text)
    except (TypeError, ValueError):
        return None
