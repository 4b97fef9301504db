"""Class means and second moments of features. They are summed in batches, so a memory map is never read whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from regraft.core.errors import RegraftError

Array = Any  # a NumPy array, a memory map, a tensor on any device, or nested lists
BATCH_VALUES = 8_000_000


def batches(features: Array) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each batch of (images, channels) features in float64, with the slice of rows that it covers."""
    features = features if hasattr(features, "shape") else np.asarray(features)
    if len(features.shape) != 2 or 0 in features.shape:
        raise RegraftError(f"The features have the shape {tuple(features.shape)}. Pass (images, channels).")
    step = max(1, BATCH_VALUES // features.shape[1])
    for start in range(0, len(features), step):
        rows = slice(start, start + step)
        batch = features[rows]
        batch = np.asarray(batch.detach().cpu().double() if hasattr(batch, "detach") else batch, dtype=np.float64)
        if not np.isfinite(batch).all():
            raise RegraftError("The features hold NaN or infinity. Check the encoder that made them.")
        yield rows, batch


def as_labels(labels: Array) -> np.ndarray:
    """Return labels as a NumPy array, from a tensor, a set or any sequence."""
    if hasattr(labels, "cpu"):
        return np.asarray(labels.cpu())
    return np.asarray(list(labels) if isinstance(labels, set) else labels)


class Classes(NamedTuple):
    """The classes among some labelled features, with each one's number of images and mean feature."""

    names: np.ndarray
    of_image: np.ndarray  # the index in `names` of each image's class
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
            cells = (index[rows], np.arange(len(batch)))
            one_hot = csr_array((np.ones(len(batch)), cells), shape=(len(names), len(batch)))
            sums += one_hot @ batch
        return cls(names=names, of_image=index, counts=counts, means=sums / counts[:, None])


def gram(features: Array, centred: bool = False) -> np.ndarray:
    """Return XᵀX, (channels, channels). With `centred`, each channel's mean is first taken from X."""
    products: Any = 0
    sums: Any = 0
    origin = None
    for _, batch in batches(features):
        if centred:
            # Subtracting the first image makes a constant channel exactly zero, and keeps large means from rounding.
            origin = batch[0].copy() if origin is None else origin
            batch = batch - origin
            sums += batch.sum(axis=0)
        products += batch.T @ batch
    return products - np.outer(sums, sums) / len(features) if centred else products
