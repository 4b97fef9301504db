"""Running a branch over many images: in batches, shared between the processes of a run, and through the cache."""

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from regraft.core import cache
from regraft.core.errors import RegraftError
from regraft.core.processes import broadcast, gather_objects, process_count, rank
from regraft.core.progress import progress
from regraft.data.store import PixelStore, build_store
from regraft.features.branch import Branch
from regraft.features.cache import FeatureCache
from regraft.networks.augment.presets import PLAIN, View
from regraft.networks.augment.views import Viewer, as_images, pinned, sent
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.runtime.inference import Inference

_VERSION = 2  # raise it when the same encoder and view would give other features
_VALUES_A_MESSAGE = 8_000_000  # that one process sends to the others at once

Features = list[np.ndarray]  # an array for each stage, with a row for each image
CacheUse = Literal["read-write", "read", "none"]


class NotFiniteError(RegraftError):
    """An encoder has given NaN or infinity."""


class FeatureExtractor:
    """The one path from stored pixels to features.

    An extractor that uses the cache takes an encoder's weights to be fixed, so one that is still training needs
    `cache="none"`. Unless it works `alone`, every process of a run must make the same calls. With `remember`, the
    features of plain images also stay in memory, where asking for them again costs nothing.
    """

    def __init__(
        self, inference: Inference, *, cache: CacheUse = "read-write", alone: bool = False, remember: bool = False
    ) -> None:
        self.inference = inference
        self._cache = cache
        self._alone = alone
        self._remember = remember
        self._remembered: WeakKeyDictionary[PixelStore, dict[object, np.ndarray]] = WeakKeyDictionary()
        self._fingerprints: WeakKeyDictionary[Encoder, str] = WeakKeyDictionary()
        self._paces: WeakKeyDictionary[Encoder, float] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model leaves behind what its extractor has noted about this process."""
        return partial(FeatureExtractor, cache=self._cache, alone=self._alone), (self.inference,)

    def __call__(self, branches: Sequence[Branch], store: PixelStore) -> Features:
        """Return the features of every stage of every branch, in order."""
        features = []
        for branch in branches:
            by_view = [self._plain(branch.changed(views=[view]), store) for view in branch.views]
            features += [
                stage[0] if len(stage) == 1 else np.mean(stage, axis=0) for stage in zip(*by_view, strict=True)
            ]
        return features

    def augmented(self, branch: Branch, store: PixelStore, view: View, key: tuple[int, ...] = (0,)) -> Features:
        """Return the features of one random draw of an augmentation. The same `key` gives the same draw."""
        features = [cache.scratch_array((len(store), *shape), np.float32) for shape in branch.shapes]
        processes, own_rank = (1, 0) if self._alone else (process_count(), rank())
        viewer = Viewer(store, branch.size, self.inference.device)
        # Whole maps take longer to write than to compute, and an adapted encoder is never seen again.
        is_cached = self._cache != "none" and branch.pooling != "map" and not branch.is_adapted
        extract = self._cached_or_computed if is_cached else self._computed
        for rows, found in extract(branch, viewer, np.arange(own_rank, len(store), processes), view, key):
            for array, values in zip(features, found, strict=True):
                array[rows] = values.reshape(len(rows), *array.shape[1:])
        if processes > 1:
            for array in features:
                fill_in_from_other_processes(array)
        return features

    def draws(self, branch: Branch, store: PixelStore, view: View, count: int, seed: int) -> list[Features]:
        """Return, for each stage, the features of `count` random draws of an augmentation."""
        drawn = []
        with progress("Extracting views", count) as advance:
            for number in range(count):
                drawn.append(self.augmented(branch, store, view, (seed, number)))
                advance(1)
        return [list(stage) for stage in zip(*drawn, strict=True)]

    def seconds_per_image(self, branch: Branch, store: PixelStore) -> float:
        """Return what the branch costs on this machine. Each encoder is timed once, on a few images."""
        if branch.encoder not in self._paces:
            extract, one_view = FeatureExtractor(self.inference, cache="none"), branch.changed(views=["plain"])
            count = self.inference.workers * process_count() * self.inference.batch_size(branch.size)
            few = store.subset(np.arange(count) % len(store))
            extract.augmented(one_view, few.subset(np.arange(count // 4 + 1)), PLAIN)  # this sets the kernels up
            started = time.monotonic()
            extract.augmented(one_view, few, PLAIN)
            self._paces[branch.encoder] = broadcast((time.monotonic() - started) / count)
        return self._paces[branch.encoder] * len(branch.views)

    def _plain(self, branch: Branch, store: PixelStore) -> Features:
        known = self._remembered.setdefault(store, {}) if self._remember else {}
        keys = [(branch.encoder, branch.pooling, branch.views, stage) for stage in branch.stages]
        if not all(key in known for key in keys):
            if store.side < branch.size:  # the originals hold more detail than the store
                store = build_store(replace(store.images, skipped=()), branch.size, store.scale)
            known.update(zip(keys, self.augmented(branch, store, PLAIN), strict=True))
        return [known[key] for key in keys]

    def _cached_or_computed(
        self, branch: Branch, viewer: Viewer, rows: np.ndarray, view: View, key: tuple[int, ...]
    ) -> Iterator[tuple[np.ndarray, Features]]:
        draws = [b""] * len(rows) if view == PLAIN else [draw.tobytes() for draw in viewer.draws(rows, view, (*key, 0))]
        names = {
            row: hashlib.sha256(digest.tobytes() + draw).digest()[:16]
            for row, digest, draw in zip(rows.tolist(), viewer.store.digests[rows], draws, strict=True)
        }
        if branch.encoder not in self._fingerprints:
            self._fingerprints[branch.encoder] = branch.encoder.fingerprint()
        fingerprint = self._fingerprints[branch.encoder]
        identity = cache.fingerprint(_VERSION, fingerprint, branch.pooling, self.inference.dtype, *branch.views)
        may_write = self._cache == "read-write"
        with closing(FeatureCache(identity, create=may_write)) as stored:
            missing = []
            for row, name in names.items():
                if found := stored.get(name, branch.stages):
                    yield np.array([row]), found
                else:
                    missing.append(row)
            if not missing:
                return
            if may_write:
                cache.require_space(4 * len(missing) * sum(map(math.prod, branch.shapes)), "The cached features")
            for batch, computed in self._computed(branch, viewer, np.array(missing, np.int64), view, key):
                if may_write:
                    stored.put([names[row] for row in batch], branch.stages, computed)
                yield batch, computed

    def _computed(
        self, branch: Branch, viewer: Viewer, rows: np.ndarray, view: View, key: tuple[int, ...]
    ) -> Iterator[tuple[np.ndarray, Features]]:
        def compute(batch: np.ndarray) -> tuple[np.ndarray, Features]:
            if view == PLAIN:
                images = images_on(self.inference.device, viewer.store, batch)
            else:
                (images,) = viewer.prepare(batch, [view], key)()
            return batch, [stage.cpu().numpy() for stage in branch(images)]

        with progress("Extracting features", len(rows)) as advance:
            for batch, features in self.inference.run(branch, compute, self.inference.batches(rows, branch.size)):
                if not all(np.isfinite(values).all() for values in features):
                    raise NotFiniteError(
                        f"{branch.encoder.spec.origin} gives features that are not finite. "
                        "Check its weights, or set precision to float32."
                    )
                yield batch, features
                advance(len(batch))


def images_on(device: torch.device, store: PixelStore, rows: np.ndarray) -> Tensor:
    """Return some of a store's images as (images, 3, side, side), with values from 0 to 1."""
    return as_images(sent(pinned(store.take(rows), device), device))


def tensors(features: Sequence[np.ndarray], rows: np.ndarray | slice = slice(None)) -> list[Tensor]:
    return [torch.from_numpy(np.asarray(stage[rows])) for stage in features]


def fill_in_from_other_processes(array: np.ndarray) -> None:
    """Complete an array of which each process has computed every n-th row, starting at its rank."""
    processes = process_count()
    step = processes * max(1, _VALUES_A_MESSAGE * len(array) // max(1, array.size))
    for start in range(0, len(array), step):
        block = array[start : start + step]
        for other, rows in enumerate(gather_objects(np.array(block[rank() :: processes]))):
            block[other::processes] = rows
