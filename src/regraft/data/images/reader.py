"""The one image reader: it turns a file, a clip's frame, a PIL image, an array or a tensor into upright 8-bit RGB."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.core.progress import warn
from regraft.core.threads import core_count, map_ahead
from regraft.data.images import files as image_files
from regraft.data.images.clips import clip_and_time, frame_at
from regraft.data.images.depth import DepthScale, Extent, is_far_outside, is_missing, to_bytes
from regraft.data.images.files import RAW_SUFFIXES, Encoded, NeedsTifffileError, Samples, UnreadableError
from regraft.data.images.items import Item, UnturnedItem

IMAGE_SUFFIXES = RAW_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".heic", ".heif", ".hif", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
}
TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PIXELS_A_CHUNK = 64 * 512**2

Framing = bool | Callable[[float], tuple[int, int]]


class Decoded(NamedTuple):
    pixels: np.ndarray  # the whole frame: (side, side, 3), or in its own aspect ratio
    size: tuple[int, int]  # width and height of the upright original
    extent: Extent | None  # only for an image with more than 8 bits or with floats
    has_more_frames: bool  # an animation, or a file of several pages


class _Picture(NamedTuple):
    """A decoded 8-bit image that is not yet turned or resized."""

    image: Image.Image
    size: tuple[int, int]  # of the original, which `image` may be a smaller draft of
    extent: Extent | None = None
    orientation: int = 1
    has_more_frames: bool = False


def digest(pixels: np.ndarray) -> bytes:
    """Return 16 bytes that identify the pixels."""
    return hashlib.sha256(pixels.tobytes()).digest()[:16]


def is_image(path: str) -> bool:
    """Return whether a file claims to be an image, by its name or by its first bytes."""
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES or image_files.starts_like_an_image(path)


def read_image(content: Any, side: int, scale: DepthScale, keep_aspect: Framing = False) -> Decoded:
    """Return the whole frame resized to a square of `side`, or with `keep_aspect` to a longer side of `side`.

    `keep_aspect` may also be a function from the aspect ratio to a width and a height, neither far over `side`.
    The image is decoded completely. If that fails, UnreadableError gives the reason.
    """
    try:
        with image_files.raised_pixel_limit():
            picture = _picture_of(content, side, scale)
        image, (width, height) = picture.image, picture.size
        if picture.orientation in TO_UPRIGHT and not isinstance(content, UnturnedItem):
            image = image.transpose(TO_UPRIGHT[picture.orientation])
            if picture.orientation > 4:  # a quarter turn
                width, height = height, width
        pixels = _resized(_as_rgb(image, scale), side, keep_aspect, (width, height))
        return Decoded(pixels, (width, height), picture.extent, picture.has_more_frames)
    except UnreadableError:
        raise
    except FileNotFoundError:
        raise UnreadableError("the file is missing") from None
    except Image.DecompressionBombError as error:
        count = str(error).partition("(")[2].partition(")")[0]
        raise UnreadableError(f"it has {count}; the limit is {limits.PIXELS.most:,}") from None
    except Exception as error:  # decoders raise errors of every kind on damaged files
        raise UnreadableError(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def read_all(
    items: Sequence[Item], side: int, scale: DepthScale, keep_aspect: Framing = False
) -> Iterator[Decoded | str]:
    """Yield each item decoded, or the reason why it cannot be. Decoding runs ahead in threads."""

    def read(item: Item) -> Decoded | str:
        try:
            return read_image(item.content(), side, scale, keep_aspect)
        except UnreadableError as error:
            return str(error)

    step = max(1, min(64, len(items) // (4 * core_count()), _PIXELS_A_CHUNK // side**2))
    chunks = (items[start : start + step] for start in range(0, len(items), step))
    results = chain.from_iterable(map_ahead(lambda chunk: list(map(read, chunk)), chunks, core_count()))
    animations, clipped = [], []
    for number, (item, result) in enumerate(zip(items, results, strict=True), 1):
        if isinstance(result, Decoded):
            if result.has_more_frames:
                animations.append(item.name)
            if scale.seen and result.extent and is_far_outside(result.extent, scale.range_for(result.extent)):
                clipped.append(item.name)
        if number == len(items):  # not after the loop: a caller need not ask for more than the last image
            _warn_of_losses(animations, clipped)
        yield result


def _warn_of_losses(animations: Sequence[str], clipped: Sequence[str]) -> None:
    if animations:
        warn(f"Only the first frame or page is read of {some(animations)}. Save each one that matters by itself.")
    if clipped:
        warn(
            f"The values of {some(clipped)} are far from those of the other images, so they look nearly all white "
            "or black. Give all images in the same units, or remove these."
        )


def _picture_of(content: Any, side: int, scale: DepthScale) -> _Picture:
    if isinstance(content, UnturnedItem):
        content = content.path
    if isinstance(content, str):
        clip, time = clip_and_time(content)
        content = content if time is None else frame_at(clip, time)
    if isinstance(content, Image.Image):
        image_files.check_header(content)
        return _loaded(content, scale)
    if not isinstance(content, str | os.PathLike | bytes):
        return _scaled(Samples(_channels_last(content)), scale, in_memory=True)
    try:
        return _picture_in_file(content, side, scale)
    except NeedsTifffileError:
        samples, orientation, has_more_frames = image_files.read_with_tifffile(content)
        return _scaled(samples, scale)._replace(orientation=orientation, has_more_frames=has_more_frames)


def _picture_in_file(content: Encoded, side: int, scale: DepthScale) -> _Picture:
    with image_files.open_image(content) as image:
        image_files.check_header(image)
        size, has_more_frames = image.size, _has_more_frames(image)
        if scale.version > 1:
            samples = image_files.deep_colour(image, content)
            if samples is None and image_files.is_premultiplied(image):
                stored = image_files.decoded_as(content, "RGBA")
                samples = Samples(stored) if stored[..., 3].max() < 255 else None
            if samples is not None:
                orientation = 1 if image.format == "TIFF" else _orientation(image)  # a TIFF file arrives turned
                return _scaled(samples, scale)._replace(orientation=orientation, has_more_frames=has_more_frames)
        image.draft(None, (side * 3 // 2,) * 2)  # a JPEG decodes far faster at a fraction of its size
        is_draft = image.size != size
        picture = _loaded(image, scale)
        return picture._replace(size=size if is_draft else picture.size, has_more_frames=has_more_frames)


def _loaded(image: Image.Image, scale: DepthScale) -> _Picture:
    image.load()
    # Asked after loading: the HEIC and TIFF decoders turn the image themselves, and then drop the tag.
    orientation = _orientation(image)
    extent = None
    if image.mode == "F" or image.mode.startswith("I"):
        no_data = image_files.stated_no_data(image)
        scaled = _scaled(Samples(np.asarray(image), no_data, transparent=image.info.get("transparency")), scale)
        image, extent = scaled.image, scaled.extent
    return _Picture(image=image, size=image.size, extent=extent, orientation=orientation)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _has_more_frames(image: Image.Image) -> bool:
    """The further frames of an MPO file do not count: they are a camera's previews and depth maps."""
    return image.format != "MPO" and getattr(image, "is_animated", False)


def _channels_last(content: Any) -> np.ndarray:
    """Return an array or a tensor as (height, width) or (height, width, bands)."""
    is_tensor = hasattr(content, "detach")
    if is_tensor:
        content = content.detach().cpu()
        if content.is_floating_point() and content.element_size() < 4:  # NumPy has no bfloat16
            content = content.float()
    values = np.asarray(content)
    if values.ndim == 3 and values.shape[0] <= 4 and (values.shape[2] > 4 or is_tensor):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or values.shape[2:] > (4,) or not values.size:
        raise RegraftError(f"an array of shape {values.shape} and type {values.dtype} is not a grey or colour image")
    return values[..., 0] if values.shape[2:] == (1,) else values


def _scaled(samples: Samples, scale: DepthScale, in_memory: bool = False) -> _Picture:
    """Return values of any type as an 8-bit image, under the model's scale."""
    values, extent = samples.values, None
    if values.dtype in (np.uint8, np.bool_):
        pixels = values
    else:
        has_alpha = values.shape[2:] in ((2,), (4,))
        colours = values[..., :-1] if has_alpha else values
        extent = Extent.of(colours, samples.no_data, in_memory)
        black, white = scale.range_for(extent) if extent else scale.own_range(values.dtype.kind == "f")
        pixels = to_bytes(values, black, white)
        if scale.version > 1:
            if samples.no_data is not None:
                pixels[is_missing(values, samples.no_data)] = 0
            if samples.has_true_alpha:
                pixels[..., -1] = to_bytes(values[..., -1], 0, 65535)
            elif has_alpha:
                pixels[..., -1] = _alpha_bytes(values[..., -1], white)
        if samples.transparent is not None:
            is_transparent = values == samples.transparent
            pixels[is_transparent.all(axis=2) if values.ndim == 3 else is_transparent] = 255
    image = Image.fromarray(np.ascontiguousarray(pixels))
    if samples.is_premultiplied:
        image = Image.frombytes("RGBa", image.size, image.tobytes()).convert("RGBA")
    if samples.has_true_alpha:
        image = _on_white(image)
    return _Picture(image=image, size=image.size, extent=extent)


def _alpha_bytes(band: np.ndarray, white: float) -> np.ndarray:
    """Return a deep image's last band as 8-bit alpha. If no pixel is opaque, it is no alpha, and all become so."""
    opaque = float(band.max())
    if opaque > 0 and opaque in (1, 255, 65535, white):
        return to_bytes(band, 0, opaque)
    return np.full(band.shape, 255, np.uint8)


def _as_rgb(image: Image.Image, scale: DepthScale) -> Image.Image:
    """Return the image in RGB, with whatever is transparent laid on white."""
    if image.has_transparency_data and not (scale.version > 1 and _has_false_alpha(image)):
        image = _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _has_false_alpha(image: Image.Image) -> bool:
    """Return whether a fourth band is something else than alpha, such as infrared: no pixel is opaque in it."""
    if image.mode != "RGBA":
        return False
    ranges: Any = image.getextrema()
    highest_alpha = ranges[3][1]
    is_empty_canvas = highest_alpha == 0 and all(low == high for low, high in ranges)
    return highest_alpha < 255 and not is_empty_canvas


def _resized(image: Image.Image, side: int, keep_aspect: Framing, size: tuple[int, int]) -> np.ndarray:
    """`size` is that of the upright original. A draft's sides are rounded, so its shape differs a little."""
    width = height = side
    if callable(keep_aspect):
        width, height = keep_aspect(size[0] / size[1])
    elif keep_aspect:
        width, height = (max(1, round(side * (length / max(size)))) for length in size)
    if image.size != (width, height):  # Pillow would copy it, which matters at 50 megapixels
        image = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    return np.asarray(image)
