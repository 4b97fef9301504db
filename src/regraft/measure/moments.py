"""Sums over features, a batch of rows at a time, so that a memory-mapped file is never held whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from regraft.base.errors import RegraftError

Array = Any  # a NumPy array, a memory map, a tensor on any device, or nested lists
_BATCH_VALUES = 8_000_000


def batches(features: Array) -> Iterator[tuple[slice, np.ndarray]]:
    """Rows of (images, channels) features, in float64."""
    features = features if hasattr(features, "shape") else np.asarray(features)
    if len(features.shape) != 2 or 0 in features.shape:
        raise RegraftError(f"The features have the shape {tuple(features.shape)}. Pass (images, channels).")
    step = max(1, _BATCH_VALUES // features.shape[1])
    for start in range(0, len(features), step):
        rows = slice(start, start + step)
        batch = features[rows]
        batch = np.asarray(batch.detach().cpu().double() if hasattr(batch, "detach") else batch, dtype=np.float64)
        if not np.isfinite(batch).all():
            raise RegraftError("The features hold NaN or infinity. Check the encoder that made them.")
        yield rows, batch


def as_labels(labels: Array) -> np.ndarray:
    return np.asarray(labels.cpu() if hasattr(labels, "cpu") else list(labels) if isinstance(labels, set) else labels)


class Classes(NamedTuple):
    names: np.ndarray
    of_image: np.ndarray  # each image's place in `names`
    counts: np.ndarray
    means: np.ndarray  # (classes, channels)

    @classmethod
    def of(cls, features: Array, labels: Array) -> "Classes":
        labels = as_labels(labels)
        if labels.shape != (len(features),):
            raise RegraftError(f"There are {len(features)} images, and labels of shape {labels.shape}. Pass one each.")
        names, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        sums: Any = 0
        for rows, batch in batches(features):
            places = (index[rows], np.arange(len(batch)))
            sums += csr_array((np.ones(len(batch)), places), shape=(len(names), len(batch))) @ batch
        return cls(names, index, counts, sums / counts[:, None])


def gram(features: Array, centred: bool = False) -> np.ndarray:
    """XᵀX, (channels, channels)."""
    products: Any = 0
    sums: Any = 0
    origin = None
    for _, batch in batches(features):
        if centred:  # measured from the first image, a constant channel is exactly zero, and a large mean harmless
            origin = batch[0].copy() if origin is None else origin
            batch = batch - origin
            sums += batch.sum(axis=0)
        products += batch.T @ batch
    return products - np.outer(sums, sums) / len(features) if centred else products
