"""What a joined head can read: some stages of an encoder at one size, averaged over some views."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from regraft.data.store import PixelStore, build_store
from regraft.features.extraction import Extractor
from regraft.models.classifier import Branch
from regraft.networks.encoder import PIXELS, Encoder
from regraft.networks.pooling import Pooling
from regraft.runtime.inference import Inference
from regraft.runtime.processes import broadcast, process_count


class Reader:
    """An encoder's features at all of `stages`. Those of a store are extracted in one pass, and kept."""

    def __init__(self, encoder: Encoder, stages: Sequence[str], inference: Inference, adapted: bool = False) -> None:
        self.encoder, self.stages, self.adapted = encoder, tuple(stages), adapted
        self.pooling: Pooling = "grid" if PIXELS in stages else "mean"  # the mean of the pixels is only a colour
        self._extractors = {"plain": Extractor(encoder, inference, self.stages, self.pooling, cached=not adapted)}
        self._kept: dict[tuple[PixelStore, str], list[np.ndarray]] = {}
        self._pace = 0.0
        self.seconds = 0.0  # that it has spent

    def __call__(self, store: PixelStore, view: str = "plain") -> list[np.ndarray]:
        if (store, view) not in self._kept:
            extract = self._extractors.setdefault(view, replace(self._extractors["plain"], fixed_view=view))
            started = time.monotonic()
            self._kept[store, view] = extract(self._large_enough(store))
            self.seconds += time.monotonic() - started
        return self._kept[store, view]

    def pace(self, store: PixelStore) -> float:
        """Seconds an image. It is timed on a few of the store's, past the cache."""
        if not self._pace:
            extract = replace(self._extractors["plain"], cached=False)
            count = extract.inference.workers * process_count() * extract.inference.batch_size(self.encoder.spec.size)
            few = store.subset(np.arange(count) % len(store))
            extract(few.subset(np.arange(count // 4 + 1)))  # the first call sets the kernels up
            started = time.monotonic()
            extract(few)
            self._pace = broadcast((time.monotonic() - started) / count)
        return self._pace

    def _large_enough(self, store: PixelStore) -> PixelStore:
        size = self.encoder.spec.size
        return store if store.side >= size else build_store(replace(store.images, skipped=()), size, store.scale)


@dataclass(frozen=True, eq=False)
class Source:
    reader: Reader
    stages: tuple[str, ...]
    views: tuple[str, ...] = ("plain",)

    def __call__(self, store: PixelStore) -> list[np.ndarray]:
        """An array for each stage."""
        by_view = [self.reader(store, view) for view in self.views]
        places = [self.reader.stages.index(stage) for stage in self.stages]
        return [by_view[0][p] if len(by_view) == 1 else np.mean([own[p] for own in by_view], axis=0) for p in places]

    @cached_property
    def branch(self) -> Branch:
        return Branch(self.reader.encoder, self.stages, self.reader.pooling, self.views)

    def __str__(self) -> str:
        spec = self.reader.encoder.spec
        views = f", averaged over {' and '.join(self.views)} views" if len(self.views) > 1 else ""
        return f"{spec.origin}{', adapted,' if self.reader.adapted else ''} at {spec.size} px{views}"
