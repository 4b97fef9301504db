"""Scoring each image with the head that has not learnt from it."""

import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch

from regraft.core.processes import gather_objects, process_count, rank
from regraft.core.progress import progress
from regraft.data.masks.mask_set import NO_LABEL, MaskSet
from regraft.tasks.fitted_model import readable_outputs
from regraft.tasks.segmentation.model import Segmenter
from regraft.tasks.segmentation.network import CELL
from regraft.tasks.segmentation.offsets import best_offsets
from regraft.tasks.segmentation.scores import counts_of, score
from regraft.tasks.segmentation.task import mask_from
from regraft.tasks.task import Evaluation

T = TypeVar("T")
_SAMPLED_PIXELS = 150_000  # that the offsets are chosen on
_MOST_KEPT_VALUES = 100_000_000  # more probabilities than this are computed twice


def tuned_and_scored(model: Segmenter, images: MaskSet, heads: np.ndarray, groups: np.ndarray) -> Evaluation[MaskSet]:
    """Give each head its offsets, and return the evaluation of each image by its one of the `heads`.

    A head's offsets are chosen on the other heads' images, and never on those that it is scored on.
    """
    rows, classes = np.arange(rank(), len(images), process_count()), len(model.classes)
    offsets = np.zeros((len(model.network.heads), classes), np.float32)

    def predicted() -> Iterator[tuple[int, np.ndarray]]:
        with progress("Scoring held-out images", len(rows)) as advance:
            for head in np.unique(heads[rows]).tolist():
                own = rows[heads[rows] == head]
                for row, outputs in zip(own, model.run(images.images.subset(own), heads=[head]), strict=True):
                    yield row, readable_outputs(images.images.items[row].name, outputs)["probabilities"]
                    advance(1)

    kept = list(predicted()) if len(rows) * classes * math.prod(model.frame) / CELL**2 <= _MOST_KEPT_VALUES else None
    if not images.are_strokes:  # which show too little of where a class ends
        samples = _from_all((row, _sample(images, row, each)) for row, each in kept or predicted())
        for head in np.unique(heads):
            if others := [samples[row] for row in np.flatnonzero(heads != head)]:
                offsets[head] = best_offsets(*map(np.concatenate, zip(*others, strict=True)))

    def counted(row: int, probabilities: np.ndarray) -> np.ndarray:
        shifted = probabilities * np.exp(offsets[heads[row]])[:, None, None]
        return counts_of(images.labels(row), mask_from(shifted / shifted.sum(axis=0), images.masks[row].size), classes)

    counts = np.stack(_from_all((row, counted(row, each)) for row, each in kept or predicted()))
    for module, own in zip(model.network.heads, offsets, strict=True):
        module.get_buffer("offsets").add_(torch.from_numpy(own).to(model.inference.device)[:, None, None])
    scores = score(images, counts, groups, classes, cross_validated=True)
    return Evaluation(images, {"counts": counts, "head": heads}, scores)


def _sample(images: MaskSet, row: int, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits and the classes of some labelled cells of an image."""
    truth = images.labels(row, (probabilities.shape[2], probabilities.shape[1])).ravel()
    cells = np.random.default_rng(row).permutation(np.flatnonzero(truth != NO_LABEL))[: _SAMPLED_PIXELS // len(images)]
    return np.log(probabilities.reshape(len(probabilities), -1)[:, cells].T + 1e-12), truth[cells]


def _from_all(own: Iterable[tuple[int, T]]) -> list[T]:
    """Return what all processes have found for their rows, in the order of the rows."""
    found = {row: value for part in gather_objects(list(own)) for row, value in part}
    return [found[row] for row in sorted(found)]
