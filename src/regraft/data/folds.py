"""The one maker of folds: which images are held out together."""

import numpy as np

_FEW_LABELS = 2000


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
