"""Finding the images that are copies of one photo, or show one patient or part."""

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


def duplicate_groups(*stores: PixelStore) -> np.ndarray:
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


def warn_of_conflicts(store: PixelStore, groups: np.ndarray) -> None:
    pairs = np.unique(np.stack([groups, store.images.labels], axis=1), axis=0)
    disputed = np.flatnonzero(np.bincount(pairs[:, 0]) > 1)
    if len(disputed):
        rows = sorted(np.flatnonzero(np.isin(groups, disputed)).tolist(), key=lambda row: groups[row])
        names = (store.images.items[row].name for row in rows)
        warn(f"Identical images have different labels: {some(names, 6)}. Keep the right copy of each.")


def warn_of_overlap(train: PixelStore, other: PixelStore, split: str) -> None:
    groups = duplicate_groups(train, other)
    shared = np.flatnonzero(np.isin(groups[len(train) :], groups[: len(train)])).tolist()
    if shared:
        warn(
            f"The training images hold copies of {counted(len(shared), f'{split} image')}, which flatters the {split} "
            f"score: {some((other.images.items[row].name for row in shared), 3)}. Remove them from one side."
        )
    if both := sorted(set(stated_groups(train)) & set(stated_groups(other)) - {""}):
        warn(f"The groups {some(both)} have both training and {split} images, which flatters the {split} score.")
