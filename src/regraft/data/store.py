"""The pixel store: every image decoded once, into one uint8 array of squares.

Each square holds a whole frame, and the frame's true shape is kept beside it, so crops can still be drawn undistorted.
"""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from regraft.core import cache
from regraft.core.errors import RegraftError
from regraft.core.files import atomic
from regraft.core.processes import one_a_machine_first
from regraft.core.progress import collected_warnings, progress, warn
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale, is_far_outside
from regraft.data.images.files import UnreadableError, optional_decoders
from regraft.data.images.items import Item, are_learnt
from regraft.data.images.reader import Decoded, digest, read_all, read_image

_VERSION = 3  # raise it when the reader's pixels or the layout of an entry change
_CHECKED_BYTES = 256_000_000


@dataclass(frozen=True, eq=False)
class PixelStore:
    """Decoded images of one size, with their labels."""

    images: ImageSet  # the readable ones
    side: int
    scale: DepthScale
    aspects: np.ndarray  # width / height of each original
    digests: np.ndarray  # (images, 2) uint64, from the pixels
    pixels: np.ndarray | None  # None with stand-ins, or when they would not fit on the disk: `take` then decodes
    rows: np.ndarray  # where each image lies in `pixels`

    def __len__(self) -> int:
        return len(self.images)

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the pixels of some images, as (len(indices), side, side, 3) uint8."""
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
        """Return a hash of the pixels and labels, which does not depend on where the files are."""
        content = hashlib.sha256(self.digests.tobytes() + self.images.labels.tobytes()).hexdigest()
        return cache.fingerprint(content, self.images.classes)


def build_store(images: ImageSet, side: int, scale: DepthScale | None = None) -> PixelStore:
    """Decode the images, or find them decoded in the cache. Without a `scale`, one is fitted to them."""
    if (is_learnt := are_learnt(images.items)).any():
        return _with_stand_ins(images, is_learnt, side, scale or DepthScale())
    with one_a_machine_first():
        pixels, index = _cached_or_decoded(images.not_empty().items, side, scale)
    readable = images.without_unreadable(index.unreadable)
    readable.warn_of_skipped()
    return PixelStore(
        images=readable,
        side=side,
        scale=index.scale,
        aspects=index.aspects,
        digests=index.digests,
        pixels=pixels,
        rows=np.arange(len(readable)),
    )


def _with_stand_ins(images: ImageSet, is_learnt: np.ndarray, side: int, scale: DepthScale) -> PixelStore:
    """Return a store without pixels, in which each stand-in has the aspect and the digest of its original."""
    items: Sequence[Any] = images.items
    aspects, digests = np.zeros(len(images), np.float32), np.zeros((len(images), 2), np.uint64)
    for row in np.flatnonzero(is_learnt).tolist():
        aspects[row], digests[row] = items[row].aspect, np.frombuffer(items[row].digest, np.uint64)
    if not is_learnt.all():
        others = build_store(replace(images.subset(np.flatnonzero(~is_learnt)), skipped=()), side, scale)
        rows = images.rows_of(others.images.items)
        aspects[rows], digests[rows] = others.aspects, others.digests
    store = PixelStore(images, side, scale, aspects, digests, None, np.arange(len(images)))
    return store.subset(np.flatnonzero(aspects))  # an unreadable image has none


def typical_side(images: ImageSet) -> int:
    """Return the median side of the originals in pixels, estimated from a sample of them."""
    sample = images.items[:: max(1, len(images) // 32)]
    sizes = [result.size for result in read_all(sample, 8, DepthScale()) if isinstance(result, Decoded)]
    return round(float(np.median(np.sqrt(np.prod(sizes, axis=1))))) if sizes else 224


def side_for_crops(images: ImageSet, size: int) -> int:
    """Return the side at which to store images for crops of `size`: larger, if the originals have the detail."""
    return max(size, min(typical_side(images), size * 3 // 2))


class _Index(NamedTuple):
    """All that decoding found out, apart from the pixels."""

    aspects: np.ndarray
    digests: np.ndarray
    unreadable: dict[int, str]  # the reason, by row
    scale: DepthScale
    warnings: list[str]  # repeated whenever the cached entry is used
    # The suffix of the cached pixels, if there are any. Each decoding picks a new one, because Windows cannot replace
    # or delete a file that is mapped, here or in another process.
    suffix: str = ""

    def save(self, path: Path) -> None:
        notes = {
            "unreadable": self.unreadable,
            "scale": asdict(self.scale),
            "warnings": self.warnings,
            "suffix": self.suffix,
        }
        with atomic(path) as partial, partial.open("wb") as out:
            np.savez(out, aspects=self.aspects, digests=self.digests, notes=json.dumps(notes))

    @classmethod
    def load(cls, path: Path) -> "_Index":
        with path.open("rb") as file:
            stored = dict(np.load(file))
        notes = json.loads(str(stored["notes"]))
        return cls(
            aspects=stored["aspects"],
            digests=stored["digests"],
            unreadable={int(row): reason for row, reason in notes["unreadable"].items()},
            scale=DepthScale.from_json(notes["scale"]),
            warnings=notes["warnings"],
            suffix=notes["suffix"],
        )


def _cached_or_decoded(items: Sequence[Item], side: int, scale: DepthScale | None) -> tuple[np.ndarray | None, _Index]:
    """Return the mapped pixels, or None if the disk has no room for them, and their index."""
    has_room = len(items) * side * side * 3 <= cache.free_bytes()
    key = _key(items, side, scale)
    if key is None:
        if not has_room:
            return None, _decode(items, side, scale, None)
        with tempfile.TemporaryFile(dir=cache.cache_folder()) as file:
            index = _decode(items, side, scale, file)
            return _mapped(file, index, side), index

    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile):  # a missing or damaged entry is made again
        return _cached(key, side, has_room)
    pixels = None
    if has_room:
        suffix = f".{uuid.uuid4().hex[:8]}.pixels"
        path = cache.entry(key, suffix)
        with atomic(path) as partial, partial.open("wb") as out:
            index = _decode(items, side, scale, out)._replace(suffix=suffix)
        pixels = _mapped(path, index, side)
    else:
        index = _decode(items, side, scale, None)
    with suppress(RegraftError):  # another process may have the old index open; this run does not need the new one
        index.save(cache.entry(key, ".npz"))
    return pixels, index


def _cached(key: str, side: int, has_room: bool) -> tuple[np.ndarray | None, _Index]:
    """Return what the cache holds. Raise OSError, ValueError or their like if that is missing or damaged."""
    index = _Index.load(cache.entry(key, ".npz"))
    if has_room and not index.suffix:
        raise FileNotFoundError("there is room for the pixels now")
    pixels = _mapped(cache.entry(key, index.suffix), index, side) if index.suffix else None
    if pixels is not None and not _is_intact(pixels, index.digests):
        raise ValueError("the pixels do not match their digests")
    for text in index.warnings:
        warn(text)
    return pixels, index


def _mapped(file: Path | IO[bytes], index: _Index, side: int) -> np.ndarray | None:
    count = len(index.aspects)
    return np.memmap(file, np.uint8, "r", shape=(count, side, side, 3)) if count else None


def _is_intact(pixels: np.ndarray, digests: np.ndarray) -> bool:
    """Return whether the pixels match their digests. A large store is only sampled, so as not to delay every run."""
    rows = range(0, len(pixels), 1 + pixels.nbytes // _CHECKED_BYTES)
    return all(digest(pixels[row]) == digests[row].tobytes() for row in rows)


def _key(items: Sequence[Item], side: int, scale: DepthScale | None) -> str | None:
    """Return the name of the cache entry, or None for images in memory, whose changes cannot be noticed."""
    stamps = hashlib.sha256()
    for item in items:
        stamp = item.stamp()
        if stamp is None:
            return None
        stamps.update(ascii(stamp).encode())
    return cache.fingerprint(_VERSION, stamps.hexdigest(), side, scale, optional_decoders())


def _decode(items: Sequence[Item], side: int, scale: DepthScale | None, out: IO[bytes] | None) -> _Index:
    """Write the pixels to `out`, and return their index. Fitting a scale to deep images takes a second pass."""
    aspects, extents, unreadable = [], [], {}
    digests = bytearray()
    with progress("Reading images", len(items)) as advance, collected_warnings() as warnings:
        for row, result in enumerate(read_all(items, side, scale or DepthScale())):
            if isinstance(result, str):
                unreadable[row] = result
            else:
                if out:
                    out.write(result.pixels.tobytes())
                aspects.append(result.size[0] / result.size[1])
                digests += digest(result.pixels)
                if result.extent and scale is None:
                    extents.append(result.extent)
            advance(1)
    if scale is None:
        scale = DepthScale.holding(extents)
        has_odd_images = any(is_far_outside(extent, scale.range_for(extent)) for extent in extents)
        if scale != DepthScale() or has_odd_images:  # the second pass names the odd ones
            if out:
                out.seek(0)
                out.truncate()
            return _decode(items, side, scale, out)
    if out:
        out.flush()
    return _Index(
        aspects=np.array(aspects, np.float32),
        digests=np.frombuffer(digests, np.uint64).reshape(-1, 2),
        unreadable=unreadable,
        scale=scale,
        warnings=warnings,
    )
