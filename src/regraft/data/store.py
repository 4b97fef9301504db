"""The pixel store: every image decoded once, into one uint8 array of squares.

Each square holds a whole frame, and the frame's true shape is kept beside it, so crops can still be drawn undistorted.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np

from regraft.base import cache
from regraft.base.errors import RegraftError
from regraft.base.files import atomic
from regraft.base.progress import collected_warnings, progress, warn
from regraft.data.depth import DepthScale
from regraft.data.image_set import ImageSet
from regraft.data.items import Item
from regraft.data.reader import Decoded, UnreadableError, digest, read_all, read_image
from regraft.runtime.processes import one_a_machine_first

_VERSION = 1  # raise it when the reader's pixels change
_CHECKED_BYTES = 256_000_000


@dataclass(frozen=True, eq=False)
class PixelStore:
    images: ImageSet  # the readable ones
    side: int
    scale: DepthScale
    aspects: np.ndarray  # width / height of each original
    digests: np.ndarray  # (images, 2) uint64, from the pixels
    pixels: np.ndarray | None  # None when they would not fit on the disk: `take` then decodes
    rows: np.ndarray  # where each image lies in `pixels`

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: np.ndarray) -> np.ndarray:
        """(len(indices), side, side, 3)"""
        if self.pixels is not None:
            return np.asarray(self.pixels[self.rows[indices]])
        items = [self.images.items[index] for index in indices]
        try:
            return np.stack([read_image(item.content(), self.side, self.scale).pixels for item in items])
        except UnreadableError as error:
            raise RegraftError(
                f"An image in {self.images.origin} changed during the run ({error}). Restore it."
            ) from None

    def subset(self, indices: np.ndarray) -> "PixelStore":
        return replace(
            self,
            images=self.images.subset(indices),
            aspects=self.aspects[indices],
            digests=self.digests[indices],
            rows=self.rows[indices],
        )

    def fingerprint(self) -> str:
        """The same for the same images with the same labels, wherever they lie."""
        content = hashlib.sha256(self.digests.tobytes() + self.images.labels.tobytes()).hexdigest()
        return cache.fingerprint(content, self.images.classes)


def build_store(images: ImageSet, side: int, scale: DepthScale | None = None) -> PixelStore:
    """Decode the images, or find them decoded in the cache. Without a `scale`, one is fitted to them."""
    with one_a_machine_first():
        pixels, index = _cached_or_decoded(images.not_empty().items, side, scale)
    notes = json.loads(str(index["notes"]))
    readable = images.without_unreadable({int(row): reason for row, reason in notes["unreadable"].items()})
    readable.warn_of_skipped()
    scale = DepthScale.from_json(notes["scale"])
    return PixelStore(readable, side, scale, index["aspects"], index["digests"], pixels, np.arange(len(readable)))


def typical_side(images: ImageSet) -> int:
    """The median side of the originals, judged from a few of them."""
    sample = images.items[:: max(1, len(images) // 32)]
    sizes = [result.size for result in read_all(sample, 8, DepthScale()) if isinstance(result, Decoded)]
    return round(float(np.median(np.sqrt(np.prod(sizes, axis=1))))) if sizes else 224


def side_for_crops(images: ImageSet, size: int) -> int:
    """A store for crops of `size` keeps some more detail, where the originals have it."""
    return max(size, min(typical_side(images), size * 3 // 2))


def _cached_or_decoded(
    items: Sequence[Item], side: int, scale: DepthScale | None
) -> tuple[np.ndarray | None, dict[str, Any]]:
    def mapped(file: Any, index: dict[str, Any]) -> np.ndarray | None:
        count = len(index["aspects"])
        return np.memmap(file, np.uint8, "r", shape=(count, side, side, 3)) if count else None

    fits = len(items) * side * side * 3 <= cache.free_bytes()
    if (key := _key(items, side, scale)) is None:
        with tempfile.TemporaryFile(dir=cache.cache_folder()) as file:
            index = _decode(items, side, scale, file if fits else None)
            return mapped(file, index) if fits else None, index

    pixels_path, index_path = cache.entry(key, ".pixels"), cache.entry(key, ".npz")
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), index_path.open("rb") as stored:  # or rebuild
        index = dict(np.load(stored))
        pixels = mapped(pixels_path, index) if fits or pixels_path.exists() else None
        if pixels is not None and not _is_intact(pixels, index["digests"]):
            raise ValueError
        for text in json.loads(str(index["notes"]))["warnings"]:
            warn(text)
        return pixels, index
    if fits:
        with atomic(pixels_path) as partial, partial.open("wb") as out:
            index = _decode(items, side, scale, out)
    else:
        index = _decode(items, side, scale, None)
    with atomic(index_path) as partial, partial.open("wb") as out:
        np.savez(out, **index)
    return mapped(pixels_path, index) if fits else None, index


def _is_intact(pixels: np.ndarray, digests: np.ndarray) -> bool:
    """A large store is only sampled, as reading all of it would delay every run."""
    rows = range(0, len(pixels), 1 + pixels.nbytes // _CHECKED_BYTES)
    return all(digest(pixels[row]) == digests[row].tobytes() for row in rows)


def _key(items: Sequence[Item], side: int, scale: DepthScale | None) -> str | None:
    stamps = hashlib.sha256()
    for item in items:
        if (stamp := item.stamp()) is None:
            return None
        stamps.update(ascii(stamp).encode())
    return cache.fingerprint(_VERSION, stamps.hexdigest(), side, scale)


def _decode(items: Sequence[Item], side: int, scale: DepthScale | None, out: IO[bytes] | None) -> dict[str, Any]:
    """Write the pixels to `out`, and return what else was learnt of the images."""
    used = scale or DepthScale()
    write: Callable[[bytes], object] = out.write if out else len
    aspects, digests, extents, unreadable = [], bytearray(), [], {}
    with progress("Reading images", len(items)) as advance, collected_warnings() as warnings:
        for row, result in enumerate(read_all(items, side, used)):
            if isinstance(result, str):
                unreadable[row] = result
            else:
                write(result.pixels.tobytes())
                aspects.append(result.size[0] / result.size[1])
                digests += digest(result.pixels)
                extents += [result.extent] if result.extent else []
            advance(1)
    if scale is None and (fitted := DepthScale.holding(extents)) != used:
        if out:
            out.seek(0)
        return _decode(items, side, fitted, out)
    if out:
        out.flush()
    return {
        "aspects": np.array(aspects, np.float32),
        "digests": np.frombuffer(digests, np.uint64).reshape(-1, 2),
        "notes": json.dumps({"unreadable": unreadable, "scale": asdict(used), "warnings": warnings}),
    }
