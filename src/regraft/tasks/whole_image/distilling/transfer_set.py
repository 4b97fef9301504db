"""The transfer set: the images that a student learns from, with the teacher's embedding of each and its answer.

The teacher is slow, so it sees each image, and each fixed crop of one, only once. Its features go to the cache.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from regraft.core import cache
from regraft.core.budget import Budget
from regraft.core.processes import broadcast, process_count
from regraft.core.progress import progress, warn
from regraft.core.settings import DistillSettings
from regraft.data.folds import Folds, rank_within_runs
from regraft.data.image_set import ImageSet
from regraft.data.images.reader import digest
from regraft.data.store import PixelStore
from regraft.features.extraction import FeatureExtractor
from regraft.networks.augment.presets import View
from regraft.networks.augment.views import Viewer
from regraft.tasks.distillation import Counts
from regraft.tasks.task import Outputs
from regraft.tasks.whole_image.model import Model

MOST_IMAGES = 20_000  # labelled, unlabelled or cropped, of each kind
_CROP = View(crop="random", crop_area=(0.35, 1.0), flip_chance=0.5)
_WHOLE_IMAGES_SHARE = 0.55  # of the time that is left at the start, by which the teacher stops on whole images
_CROPS_SHARE = 0.4  # and on crops
_LEAST_A_STRATUM = 3  # labels that are used however short the time is
_MOST_HELD_OUT = 1000


@dataclass(frozen=True, eq=False, kw_only=True)
class TransferSet:
    counts: Counts
    labelled_rows: np.ndarray  # the labelled images that the teacher had time for
    labelled_outputs: Outputs  # the teacher's
    held_out: np.ndarray  # the places among those of the images that are not in `store`, whole or cropped
    store: PixelStore  # at the student's size: the other labelled images, then the unlabelled ones, then crops
    outputs: Outputs  # the teacher's, for those

    @property
    def rows_without_label(self) -> np.ndarray:
        return np.arange(len(self.labelled_rows) - len(self.held_out), len(self.store))

    @property
    def embeddings(self) -> Tensor:
        return torch.from_numpy(self.outputs["embedding"])


def transfer_set(
    teacher: Model[Any, Any],
    labelled: PixelStore,
    folds: Folds,
    unlabelled: PixelStore | None,
    *,
    settings: DistillSettings,
    size: int,
    budget: Budget | None,
    counts: Counts | None = None,
) -> TransferSet:
    """Show the teacher as many images as its share of the budget allows, or the `counts` of a run that is resumed."""
    oracle, random = _Oracle(teacher, size), np.random.default_rng(settings.seed)
    whole_budget, crops_budget = (
        budget.less((1 - share) * budget.left) if budget and not counts else None
        for share in (_WHOLE_IMAGES_SHARE, _CROPS_SHARE)
    )
    most = counts or Counts(MOST_IMAGES, MOST_IMAGES, MOST_IMAGES)

    # The strata take turns, so that the labels are spread evenly over them wherever the time runs out.
    by_stratum = np.lexsort((random.permutation(len(labelled)), folds.strata))
    ranks = rank_within_runs(folds.strata[by_stratum])
    order = by_stratum[np.argsort(ranks, kind="stable")][: most.labelled]
    least = int((ranks < _LEAST_A_STRATUM).sum())
    known = oracle.ask("labelled images", oracle.chunks(labelled, order), len(order), whole_budget, least)
    rows = order[: len(known)]
    _warn_if_cut_short(len(known), len(labelled), "labelled")

    extra, extra_rows = oracle.nothing(), np.arange(0)
    if unlabelled:
        order = random.permutation(len(unlabelled))[: most.unlabelled]
        extra = oracle.ask("unlabelled images", oracle.chunks(unlabelled, order), len(order), whole_budget)
        extra_rows = order[: len(extra)]
        _warn_if_cut_short(len(extra), len(unlabelled), "unlabelled")

    shown, held_out = _split(folds.subset(rows), len(rows) + len(extra), settings)
    sources = [labelled.subset(rows[shown]), *([unlabelled.subset(extra_rows)] if unlabelled else [])]
    total = min(most.crops, settings.cached_views * sum(map(len, sources)))
    crops = oracle.ask("crops", oracle.crops(sources, total, settings.seed), total, crops_budget)

    seen = _Seen.joined([known.subset(shown), extra, crops])
    items = [item for source in sources for item in source.images.items]
    items = [items[row % len(items)] for row in range(len(seen))]
    return TransferSet(
        counts=Counts(len(known), len(extra), len(crops)),
        labelled_rows=rows,
        labelled_outputs=known.outputs,
        held_out=held_out,
        store=_store_of(seen.pixels, ImageSet.of(labelled.images.origin, items, [None] * len(items)), labelled),
        outputs=seen.outputs,
    )


def _split(folds: Folds, images: int, settings: DistillSettings) -> tuple[np.ndarray, np.ndarray]:
    """Return the labelled rows to show and to hold out. Beside enough unlabelled images, all are held out."""
    labelled = len(folds.strata)
    wanted = min(settings.holdout * images, _MOST_HELD_OUT)
    if wanted >= 0.9 * labelled and images >= 2 * labelled:
        return np.arange(0), np.arange(labelled)
    return folds.split(min(1.0, wanted / labelled), settings.seed)


def _warn_if_cut_short(used: int, given: int, kind: str) -> None:
    if used < min(given, MOST_IMAGES):
        warn(f"--time lets the teacher see only {used:,} of {given:,} {kind} images. Give more time to use all.")


@dataclass(frozen=True, eq=False)
class _Seen:
    """Some images at the student's size, and the teacher's outputs for them."""

    pixels: np.ndarray
    outputs: Outputs

    def __len__(self) -> int:
        return len(self.pixels)

    def subset(self, rows: np.ndarray) -> "_Seen":
        return _Seen(self.pixels[rows], {name: values[rows] for name, values in self.outputs.items()})

    @classmethod
    def joined(cls, parts: list["_Seen"]) -> "_Seen":
        parts = [part for part in parts if len(part)]
        pixels = cache.scratch_array((sum(map(len, parts)), *parts[0].pixels.shape[1:]), np.uint8)
        np.concatenate([part.pixels for part in parts], out=pixels)
        return cls(pixels, _joined_outputs([part.outputs for part in parts]))


class _Oracle:
    """Puts images to the teacher a few at a time, so that it can stop when the time is up."""

    def __init__(self, teacher: Model[Any, Any], size: int) -> None:
        self.teacher = teacher
        self.size = size
        self.extractor = FeatureExtractor(teacher.inference)
        self.step = max(1, teacher.chunk_size // 4) * process_count()

    def nothing(self) -> _Seen:
        return _Seen(np.empty((0, self.size, self.size, 3), np.uint8), {})

    def chunks(self, store: PixelStore, rows: np.ndarray) -> Iterator[PixelStore]:
        return (store.subset(rows[start : start + self.step]) for start in range(0, len(rows), self.step))

    def crops(self, sources: list[PixelStore], total: int, seed: int) -> Iterator[PixelStore]:
        """Yield `total` random crops: one of each image, then a second of each, and so on."""
        number = 0
        while total:
            for source in sources:
                rows = np.arange(min(len(source), total))
                for chunk in self.chunks(source, rows):
                    viewer = Viewer(chunk, chunk.side, torch.device("cpu"))
                    (views,) = viewer.prepare(np.arange(len(chunk)), [_CROP], (seed, number))()
                    yield _store_of((255 * views.permute(0, 2, 3, 1)).round().byte().numpy(), chunk.images, chunk)
                total -= len(rows)
            number += 1

    def ask(self, kind: str, chunks: Iterable[PixelStore], total: int, budget: Budget | None, least: int = 0) -> _Seen:
        """Return the teacher's outputs for the chunks, or for those that it gets through within the budget."""
        pixels, outputs, done = cache.scratch_array((total, self.size, self.size, 3), np.uint8), [], 0
        started = time.monotonic() - 1e-6
        with progress(f"Showing the teacher {kind}", total) as advance:
            for chunk in chunks:
                if budget and done >= least and broadcast(budget.left <= 0):
                    break
                outputs.append(self.teacher.chunk_outputs(chunk, self.extractor))
                for image in chunk.take(np.arange(len(chunk))):
                    pixels[done] = Image.fromarray(image).resize((self.size, self.size), Image.Resampling.BICUBIC)
                    done += 1
                affordable = done * max(0, budget.left) / (time.monotonic() - started) if budget else total
                advance(len(chunk), min(total, max(least, done + int(affordable))))
        return _Seen(pixels[:done], _joined_outputs(outputs))


def _joined_outputs(parts: list[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def _store_of(pixels: np.ndarray, images: ImageSet, like: PixelStore) -> PixelStore:
    """Return a store of pixels that were made in memory. They count as square images in their own right."""
    return replace(
        like,
        images=images,
        side=pixels.shape[1],
        aspects=np.ones(len(pixels), np.float32),
        digests=np.frombuffer(b"".join(map(digest, pixels)), np.uint64).reshape(-1, 2),
        pixels=pixels,
        rows=np.arange(len(pixels)),
    )
