"""The signature of an image: a grey thumbnail and a coarse map of its colours, by which its copies are known."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from regraft.core.cache import scratch_array
from regraft.core.progress import progress
from regraft.core.threads import core_count, map_ahead
from regraft.data.images.items import LearntItem
from regraft.data.images.reader import UnreadableError, read_image
from regraft.data.store import PixelStore, typical_side

SIDE = 32
_COLOUR_SIDE = 4
_DECODED_SIDE = 64  # for a store whose own pixels are too few
_BATCH_BYTES = 4_000_000
_ROWS_AT_ONCE = 8192
SIGNATURE = np.dtype(
    [
        ("grey", np.uint8, (SIDE, SIDE)),
        ("colour", np.uint8, (_COLOUR_SIDE, _COLOUR_SIDE, 2)),  # Cb and Cr
        ("short_side", np.int32),  # of the original, in pixels; 0 until it has been asked for
    ]
)
# A run asks about the same stores and their subsets several times. An entry is freed with its store.
_remembered: WeakKeyDictionary[PixelStore, np.ndarray] = WeakKeyDictionary()


class Signatures:
    """The signatures of several stores' images. Rows count through the stores in turn."""

    def __init__(self, stores: Sequence[PixelStore]) -> None:
        self._stores = stores
        self._signatures = [_signatures_of(store) for store in stores]
        self._starts = np.cumsum([0, *map(len, stores)])

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return a record for each row, with the fields `grey` and `colour`."""
        taken = np.empty(len(rows), SIGNATURE)
        for start, signatures in zip(self._starts, self._signatures, strict=False):
            inside = (start <= rows) & (rows < start + len(signatures))
            taken[inside] = signatures[rows[inside] - start]
        return taken

    def short_side(self, row: int) -> int:
        """Return the shorter side of an original in pixels. The first call for an image decodes it."""
        number = int(np.searchsorted(self._starts, row, side="right")) - 1
        store, sides = self._stores[number], self._signatures[number]["short_side"]
        row -= self._starts[number]
        if not sides[row]:
            try:
                sides[row] = min(read_image(store.images.items[row].content(), 8, store.scale).size)
            except UnreadableError:  # the file has gone since it was stored, which need not stop the run
                sides[row] = store.side
        return int(sides[row])


def lasting_signatures(store: PixelStore) -> np.ndarray:
    """Return signatures that do without the originals. A size that was never asked for is taken to be the usual one."""
    signatures = np.array(_signatures_of(store))
    if len(unknown := np.flatnonzero(signatures["short_side"] == 0)):
        signatures["short_side"][unknown] = typical_side(store.images.subset(unknown))
    return signatures


def _signatures_of(store: PixelStore) -> np.ndarray:
    if store in _remembered:
        return _remembered[store]
    signatures = scratch_array((len(store),), SIGNATURE)
    missing = _fill_from_remembered(signatures, store)
    # A store without pixels decodes the originals when it is asked, and repeats none of its warnings.
    source = (
        store if store.pixels is not None and store.side >= SIDE else replace(store, side=_DECODED_SIDE, pixels=None)
    )
    step = min(64, max(1, _BATCH_BYTES // (3 * source.side**2)))
    batches = [missing[start : start + step] for start in range(0, len(missing), step)]
    results = map_ahead(lambda rows: _computed(source.take(rows)), batches, core_count())
    with progress("Looking for copies", len(missing)) as advance:
        for rows, computed in zip(batches, results, strict=True):
            signatures[rows] = computed
            advance(len(rows))
    _remembered[store] = signatures
    return signatures


def _fill_from_remembered(signatures: np.ndarray, store: PixelStore) -> np.ndarray:
    """Copy the signatures of stand-ins and of the same pixels in other stores. Return the rows still missing."""
    learnt = {row: item.signature for row, item in enumerate(store.images.items) if isinstance(item, LearntItem)}
    for row, signature in learnt.items():
        signatures[row] = signature
    missing = np.delete(np.arange(len(store)), list(learnt))
    for other, known in list(_remembered.items()):
        _, found, theirs = np.intersect1d(store.digests[missing, 0], other.digests[:, 0], return_indices=True)
        for start in range(0, len(found), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            signatures[missing[found[part]]] = known[theirs[part]]
        missing = np.delete(missing, found)
    return missing


def _computed(images: np.ndarray) -> np.ndarray:
    """Return the signatures of RGB images, (images, side, side, 3)."""
    signatures = np.zeros(len(images), SIGNATURE)
    for row, pixels in enumerate(images):
        small = Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=3)
        signatures["grey"][row] = np.asarray(small.convert("L"))
        signatures["colour"][row] = np.asarray(small.reduce(SIDE // _COLOUR_SIDE).convert("YCbCr"))[..., 1:]
    return signatures
