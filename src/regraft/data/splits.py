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
_FEW_LABELS = 2000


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
    return linked(by_pixels, np.arange(len(digests)), by_name)


def linked(groups: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The groups, after that of each row has been merged with that of its other."""
    links = coo_array((np.ones(len(rows)), (groups[rows], groups[others])), shape=(groups.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][groups]


def stated_groups(store: PixelStore) -> list[str]:
    """What a table's group column says of each image. Empty for an image that stands alone."""
    return [getattr(item, "group", "") for item in store.images.items]


def with_stated_groups(store: PixelStore, groups: np.ndarray) -> np.ndarray:
    first_of_group: dict[str, int] = {}
    firsts = [first_of_group.setdefault(name, row) if name else row for row, name in enumerate(stated_groups(store))]
    return linked(groups, np.arange(len(store)), np.array(firsts))


def across_classes(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Folds that each take one group of every class.

    With a few labels a class, leaving one image out handicaps its class alone, and understates the accuracy.
    """
    pairs = np.unique(np.stack([labels, groups], axis=1), axis=0)
    if len(pairs) > len(np.unique(groups)) or len(labels) > _FEW_LABELS:  # a group spans classes, or no need
        return groups
    folds = np.zeros(groups.max() + 1, np.int64)
    folds[pairs[:, 1]] = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return folds[groups]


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
    if both := sorted(set(stated_groups(train)) & set(stated_groups(other)) - {""}):
        warn(f"The groups {some(both)} have both training and {split} images, which flatters the {split} score.")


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
    emptied = ~np.isin(labels, labels[~is_held])  # a group may hold several classes
    is_held &= ~np.isin(groups, groups[emptied])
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
