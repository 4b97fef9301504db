"""Features of a frozen encoder: each image's are extracted once, by one of the run's processes, and cached."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from regraft.augment.fixed import FIXED_VIEWS
from regraft.augment.presets import PLAIN, View
from regraft.augment.views import Viewer
from regraft.base import cache
from regraft.base.errors import RegraftError
from regraft.base.progress import progress
from regraft.data.store import PixelStore
from regraft.features.cache import FeatureCache
from regraft.networks.encoder import Encoder
from regraft.networks.pooling import Pooling
from regraft.runtime.inference import Inference
from regraft.runtime.processes import gather_objects, process_count, rank

_VERSION = 1  # raise it when the same encoder and view would give other features
_SHARED_VALUES = 8_000_000  # that a process sends to the others at once


@dataclass(frozen=True)
class Extractor:
    encoder: Encoder
    inference: Inference
    stages: Sequence[str]
    pooling: Pooling = "mean"
    view: View = PLAIN
    cached: bool = True  # off for an encoder that is still changing
    fixed_view: str = "plain"  # applied after `view`

    @cached_property
    def _identity(self) -> str:
        return cache.fingerprint(
            _VERSION, self.encoder.fingerprint(), self.pooling, self.inference.dtype, self.fixed_view
        )

    def __call__(self, store: PixelStore, key: tuple[int, ...] = (0,)) -> list[np.ndarray]:
        """An array for each stage, with a row for each image. `key` picks one of the view's random draws."""
        shapes = [self.encoder.feature_shape(stage, self.pooling) for stage in self.stages]
        features = [cache.scratch_array((len(store), *shape), np.float32) for shape in shapes]
        viewer = Viewer(store, self.encoder.spec.size, self.inference.device)
        own = np.arange(rank(), len(store), process_count())
        for rows, found in (self._cached_or_computed if self.cached else self._computed)(viewer, own, key):
            for array, values in zip(features, found, strict=True):
                array[rows] = values.reshape(len(rows), *array.shape[1:])
        for array in features if process_count() > 1 else ():
            _share(array)
        return features

    def views(self, store: PixelStore, count: int, seed: int) -> list[list[np.ndarray]]:
        """For each stage, the features of `count` random views."""
        with progress("Extracting views", count) as advance:
            drawn = []
            for number in range(count):
                drawn.append(self(store, (seed, number)))
                advance(1)
        return [list(arrays) for arrays in zip(*drawn, strict=True)]

    def _cached_or_computed(
        self, viewer: Viewer, rows: np.ndarray, key: tuple[int, ...]
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        digests = viewer.store.digests[rows]
        draws = viewer.draws(rows, self.view, (*key, 0))
        is_plain = self.view == PLAIN  # its draws differ only in numbers that go unused
        names = {
            row: hashlib.sha256(digest.tobytes() + (b"" if is_plain else draw.tobytes())).digest()[:16]
            for row, digest, draw in zip(rows.tolist(), digests, draws, strict=True)
        }
        with closing(FeatureCache(self._identity)) as kept:
            missing = []
            for row, name in names.items():
                if found := kept.get(name, self.stages):
                    yield np.array([row]), found
                else:
                    missing.append(row)
            values = sum(np.prod(self.encoder.feature_shape(stage, self.pooling)) for stage in self.stages)
            cache.require_space(4 * len(missing) * int(values), "The cached features")
            for batch, computed in self._computed(viewer, np.array(missing, np.int64), key):
                kept.put([names[row] for row in batch], self.stages, computed)
                yield batch, computed

    def _computed(
        self, viewer: Viewer, rows: np.ndarray, key: tuple[int, ...]
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        def compute(batch: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
            (images,) = viewer.prepare(batch, [self.view], key)()
            features = self.encoder.features(FIXED_VIEWS[self.fixed_view](images), self.stages, self.pooling)
            return batch, [each.cpu().numpy() for each in features]

        batches = self.inference.batches(rows, viewer.size)
        with progress("Extracting features", len(rows)) as advance:
            for batch, features in self.inference.run(self.encoder, compute, batches):
                if not all(np.isfinite(values).all() for values in features):
                    raise RegraftError(
                        f"{self.encoder.spec.origin} gives features that are not finite. "
                        "Check its weights, or set precision to float32."
                    )
                yield batch, features
                advance(len(batch))


def _share(array: np.ndarray) -> None:
    """Fill in the rows that the other processes have extracted."""
    count = process_count()
    step = count * max(1, _SHARED_VALUES * len(array) // max(1, array.size))
    for start in range(0, len(array), step):
        block = array[start : start + step]
        for other, rows in enumerate(gather_objects(np.array(block[rank() :: count]))):
            block[other::count] = rows
