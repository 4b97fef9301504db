"""Holding images out fairly: copies of one photo stay on one side."""

import os
import re

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from regraft.base.errors import some
from regraft.base.progress import warn
from regraft.base.text import counted
from regraft.data.store import PixelStore

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}\.\w+")


def copy_groups(*stores: PixelStore) -> np.ndarray:
    """A number for each image of the stores in turn, shared by identical images and Roboflow's copies of a photo."""
    digests = np.concatenate([store.digests for store in stores])
    by_pixels = np.unique(digests, axis=0, return_inverse=True)[1].reshape(-1)
    first_of_photo: dict[tuple[str, str | None], int] = {}
    by_name = np.arange(len(digests))
    named = (pair for store in stores for pair in zip(store.images.items, store.images.class_names(), strict=True))
    for row, (item, class_name) in enumerate(named):
        if copy := _ROBOFLOW_COPY.fullmatch(os.path.basename(item.name)):
            # With the class, as the originals of different classes are often all called 1.jpg, 2.jpg and so on.
            by_name[row] = first_of_photo.setdefault((copy[1], class_name), row)
    links = coo_array((np.ones(len(digests)), (by_pixels, by_pixels[by_name])), shape=(by_pixels.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][by_pixels]


def warn_of_conflicts(store: PixelStore, groups: np.ndarray) -> None:
    pairs = np.unique(np.stack([groups, store.images.labels], axis=1), axis=0)
    disputed = np.flatnonzero(np.bincount(pairs[:, 0]) > 1)
    if len(disputed):
        rows = sorted(np.flatnonzero(np.isin(groups, disputed)).tolist(), key=lambda row: groups[row])
        names = (store.images.items[row].name for row in rows)
        warn(f"Identical images have different labels: {some(names, 6)}. Keep the right copy of each.")


def warn_of_overlap(train: PixelStore, other: PixelStore, split: str) -> None:
    groups = copy_groups(train, other)
    shared = np.flatnonzero(np.isin(groups[len(train) :], groups[: len(train)])).tolist()
    if shared:
        warn(
            f"The training images hold copies of {counted(len(shared), f'{split} image')}, which flatters the {split} "
            f"score: {some((other.images.items[row].name for row in shared), 3)}. Remove them from one side."
        )


def hold_out(labels: np.ndarray, groups: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on and rows to hold out: about `share` of each class, but never all of one."""
    first_rows = np.unique(groups, return_index=True)[1]
    shuffled = np.random.default_rng(seed).permutation(first_rows)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = []
    for rows in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        count = min(len(rows) - 1, max(1, round(share * len(rows)))) if share else 0
        held.append(groups[rows[:count]])
    is_held = np.isin(groups, np.concatenate(held))
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def sample_by_class(labels: np.ndarray, most: int, seed: int = 0, least_a_class: int = 8) -> np.ndarray:
    """At most `most` rows, spread evenly over the classes. Some classes are left out before all get too few."""
    if len(labels) <= most:
        return np.arange(len(labels))
    random = np.random.default_rng(seed)
    classes = random.permutation(np.unique(labels))
    enough = np.cumsum(np.minimum(np.bincount(labels)[classes], least_a_class)) <= most
    rows = random.permutation(np.flatnonzero(np.isin(labels, classes[enough])))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    place_in_class = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    return np.sort(rows[np.argsort(place_in_class, kind="stable")[:most]])
