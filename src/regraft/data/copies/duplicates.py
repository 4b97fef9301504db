"""Finding the images that are copies of one photo, or show one patient or part."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import scipy

from regraft.core.errors import some
from regraft.core.progress import warn
from regraft.data.copies.near_duplicates import near_duplicate_leaders
from regraft.data.copies.signatures import Signatures
from regraft.data.images.items import clip_of
from regraft.data.store import PixelStore
from regraft.data.tables.label_cells import tags_in

_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}\.\w+")


def duplicate_groups(*stores: PixelStore, turned_too: bool = True) -> np.ndarray:
    """Return a group number, counted from 0, for each image of the stores in turn. Copies of one photo share it.

    Copies are identical images, near-duplicates by their pixels, and the files that Roboflow names after one original.
    Without `turned_too`, an image differs from itself mirrored or turned, as an arrow or the digit 6 does.
    """
    if not any(len(store) for store in stores):
        return np.empty(0, int)
    digests = np.concatenate([store.digests for store in stores])
    _, distinct, identical = np.unique(digests, axis=0, return_index=True, return_inverse=True)
    groups = near_duplicate_leaders(Signatures(stores), distinct, turned_too)[identical.reshape(-1)]
    groups = np.unique(groups, return_inverse=True)[1]
    return linked(groups, np.arange(len(groups)), _roboflow_partners(stores, groups))


def _roboflow_partners(stores: Sequence[PixelStore], groups: np.ndarray) -> np.ndarray:
    """Return, for each image, the row of one that Roboflow made from the same original, or else its own row."""
    labels = [label for store in stores for label in _comparable_labels(store)]
    rows_by_original = defaultdict(list)
    for row, item in enumerate(item for store in stores for item in store.images.items):
        if match := _ROBOFLOW_COPY.fullmatch(os.path.basename(item.name)):
            rows_by_original[match[1]].append(row)

    partners = np.arange(len(groups))
    has_labelled_copy = np.isin(groups, groups[[label is not None for label in labels]])
    for rows in rows_by_original.values():
        # The label must agree too, as the originals of different classes are often all called 1.jpg, 2.jpg and so on.
        first_by_label: dict[Hashable, int] = {}
        for row in rows:
            if labels[row] is not None:
                partners[row] = first_by_label.setdefault(labels[row], row)
        # An image without a label may be a copy of any of those. Joining one keeps it out of self-training, whereas
        # joining several would merge distinct photos.
        first = next(iter(first_by_label.values()), rows[0])
        for row in rows:
            if labels[row] is None and (len(first_by_label) <= 1 or not has_labelled_copy[row]):
                partners[row] = first
    return partners


def _comparable_labels(store: PixelStore) -> list[Hashable]:
    """Return each image's label, or None, in a form that equates `3` with `3.0` and the tags `a;b` with `b; a`."""

    def comparable(label: str) -> Hashable:
        if re.fullmatch(r"-?\d+\.\d*", label):
            label = label.rstrip("0").rstrip(".")
        return frozenset(tag.strip() for tag in tags_in(label))

    by_name = {name: comparable(name) for name in store.images.classes}
    return [None if name is None else by_name[name] for name in store.images.class_names()]


def linked(groups: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return new group numbers, in which the group of each `rows[i]` is merged with that of `others[i]`."""
    links = scipy.sparse.coo_array((np.ones(len(rows)), (groups[rows], groups[others])), shape=(groups.max() + 1,) * 2)
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][groups]


def stated_groups(store: PixelStore) -> list[str]:
    """Return each image's entry in the table's group column, else the clip that it is a frame of, else ""."""
    return [item.group or clip_of(item) for item in store.images.items]


def joint_groups(*stores: PixelStore, identical_only: bool = False) -> list[np.ndarray]:
    """Return a number for each image of each store, which is shared within a set of copies, a group or a clip.

    With `identical_only`, images that merely look alike are not taken for copies.
    """
    if identical_only:
        groups = np.unique(np.concatenate([store.digests for store in stores]), axis=0, return_inverse=True)[1].ravel()
    else:
        groups = duplicate_groups(*stores)
    items = [item for store in stores for item in store.images.items]
    for names in ([item.group for item in items], map(clip_of, items)):
        first_of_group: dict[str, int] = {}
        firsts = [first_of_group.setdefault(name, row) if name else row for row, name in enumerate(names)]
        groups = linked(groups, np.arange(len(groups)), np.array(firsts))
    return np.split(groups, np.cumsum([len(store) for store in stores[:-1]], dtype=int))


def warn_of_conflicts(store: PixelStore, groups: np.ndarray) -> None:
    """Warn if copies of one photo have different labels."""
    labelled = {pair for pair in zip(groups.tolist(), _comparable_labels(store), strict=True) if pair[1] is not None}
    disputed = np.flatnonzero(np.bincount([group for group, _ in labelled]) > 1)
    if len(disputed):
        rows = sorted(np.flatnonzero(np.isin(groups, disputed)).tolist(), key=lambda row: groups[row])
        names = (store.images.items[row].name for row in rows)
        warn(
            f"Images that look like copies of one picture have different labels: {some(names, 6)}. "
            "Where they are copies, keep the one with the right label."
        )
