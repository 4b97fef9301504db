"""What a run keeps of the images that its model has learnt from, so that `update` can do without them.

It can give those images away, so it lies in a file of its own, which only its owner may read.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile, ZipFile

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.files import atomic, check_format, unreadable
from regraft.data.copies.signatures import SIGNATURE, Signatures, lasting_signatures
from regraft.data.image_set import ImageSet
from regraft.data.images.items import LearntItem, clip_of, ways_picked
from regraft.data.store import PixelStore

_FORMAT = 1
_OWNER_ONLY = 0o600
_NOTES, _NOTES_AN_IMAGE = 100_000, 100  # bytes
_ROUNDING = 2  # of 255: the most that Pillow 12 and 13 differ by in a signature, over 200 photos
_PARTS = ("features", "answers")


@dataclass(frozen=True, eq=False, kw_only=True)
class Learnt:
    """The images that a model has learnt from, labelled ones first, and what is kept of them."""

    images: ImageSet  # of stand-ins
    side: int  # at which their digests were taken
    features: dict[str, np.ndarray]  # whatever their learner needs to fit again
    held_out: np.ndarray  # the rows that were scored by a head that had not learnt from them, in order
    answers: dict[str, np.ndarray]  # the outputs for those rows
    choices: Mapping[str, Any]  # the user's `settings` and `class_weight`

    def rows_of(self, store: PixelStore) -> np.ndarray:
        """Return, for each image of a store, the row of an identical one here, or else -1."""
        return np.array([self._rows.get(digest.tobytes(), -1) for digest in store.digests], np.int64)

    @cached_property
    def _rows(self) -> dict[bytes, int]:
        items: Sequence[Any] = self.images.items
        return {item.digest: row for row, item in enumerate(items)}

    def is_all_of(self, train: PixelStore) -> bool:
        """Return whether a training set is just the labelled images here, in order and with the same labels."""
        own = self.images.labelled()
        return (list(own.items), own.class_names()) == (list(train.images.items), train.images.class_names())

    def write(self, path: Path, model_checksum: str) -> None:
        items: Sequence[Any] = self.images.items
        notes = {
            "format": _FORMAT,
            "model": model_checksum,
            "side": self.side,
            "choices": self.choices,
            "images": [(own.name, own.group, own.clip, own.picked, own.digest.hex(), own.aspect) for own in items],
            "labels": self.images.class_names(),
            "are_cells": bool(self.images.cells),
        }
        own: dict[str, Any] = {
            "notes": np.frombuffer(json.dumps(notes).encode(), np.uint8),
            "signatures": np.array([item.signature for item in items], SIGNATURE),
            "held_out": self.held_out,
        }
        own |= {f"{part}.{name}": array for part in _PARTS for name, array in getattr(self, part).items()}
        with atomic(path) as partial:
            partial.touch(_OWNER_ONLY)
            with partial.open("wb") as out:
                np.savez(out, **own)

    @classmethod
    def read(cls, path: Path, model_checksum: str) -> Self:
        """Return what `write` wrote for that model. The archive's own checksums tell any damage."""
        try:
            with path.open("rb") as file, ZipFile(file) as archive:
                limits.LEARNT_BYTES.check(sum(member.file_size for member in archive.infolist()), path)
                arrays = dict(np.lib.npyio.NpzFile(file))
            notes = json.loads(arrays["notes"].tobytes())
            check_format(notes["format"], _FORMAT, path)
            if notes["model"] != model_checksum:
                raise RegraftError(f"{path} belongs to another model than the one beside it. {limits.FIT_AGAIN}")
            listed = zip(notes["images"], arrays["signatures"].view(SIGNATURE), strict=True)
            items = [
                LearntItem(name, group, clip, picked, bytes.fromhex(digest), aspect, signature)
                for (name, group, clip, picked, digest, aspect), signature in listed
            ]
            images = _of_items(items, notes["labels"], notes["are_cells"])
            parts = {
                part: {name.partition(".")[2]: own for name, own in arrays.items() if name.startswith(f"{part}.")}
                for part in _PARTS
            }
            return cls(
                images=images, side=notes["side"], held_out=arrays["held_out"], choices=notes["choices"], **parts
            )
        except PermissionError as error:
            raise unreadable(path, error) from None
        except (OSError, BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise RegraftError(f"{path} is damaged ({error}). Restore it from a copy. {limits.FIT_AGAIN}") from None


def with_known_digests(new: PixelStore, old: PixelStore) -> PixelStore:
    """Return the new store, in which an image that the model knows has its old digest, whichever Pillow read it.

    Releases of Pillow round differently in resizing. So an image is known too by its file's name, its shape and its
    signature. The name must agree, as a small defect may change a signature no more than rounding does.
    """
    by_name = defaultdict(list)
    for row in np.flatnonzero(~np.isin(old.digests[:, 0], new.digests[:, 0])).tolist():
        by_name[os.path.basename(old.images.items[row].name), old.aspects[row]].append(row)
    digests, signatures = np.array(new.digests), Signatures([old, new])
    for row in np.flatnonzero(~np.isin(new.digests[:, 0], old.digests[:, 0])).tolist():
        if rows := by_name[os.path.basename(new.images.items[row].name), new.aspects[row]]:
            own, theirs = signatures.take(np.array([len(old) + row])), signatures.take(np.array(rows))
            gaps = [np.abs(own[part].astype(int) - theirs[part]).reshape(len(rows), -1) for part in ("grey", "colour")]
            if (largest := np.hstack(gaps).max(axis=1)).min() <= _ROUNDING:
                digests[row] = old.digests[rows[largest.argmin()]]
    return replace(new, digests=digests)


def stored_bytes(stores: Sequence[PixelStore], arrays: Iterable[np.ndarray]) -> int:
    """Return a little more than the size of the file for these images and arrays."""
    texts = (text for store in stores for item in store.images.items for text in (item.name, item.group, clip_of(item)))
    labels = (label for store in stores for label in store.images.class_names())
    listed = sum(len(json.dumps(text)) for text in chain(texts, labels))
    each = SIGNATURE.itemsize + _NOTES_AN_IMAGE
    return _NOTES + listed + each * sum(map(len, stores)) + sum(array.nbytes for array in arrays)


def stand_ins(stores: Sequence[PixelStore]) -> ImageSet:
    """Return the images of the stores in turn, each replaced by a stand-in."""
    items = []
    for store in stores:
        own, signatures = store.images.items, lasting_signatures(store)
        for row, (item, picked) in enumerate(zip(own, ways_picked(own), strict=True)):
            digest, aspect = store.digests[row].tobytes(), float(store.aspects[row])
            items.append(LearntItem(item.name, item.group, clip_of(item), picked, digest, aspect, signatures[row]))
    labels = [label for store in stores for label in store.images.class_names()]
    return _of_items(items, labels, bool(stores[0].images.cells))


def _of_items(items: Sequence[LearntItem], labels: Sequence[str | None], are_cells: bool) -> ImageSet:
    images = ImageSet.of("the model", items, labels)
    return replace(images.as_cells() if are_cells else images, unlabelled_expected=True)
