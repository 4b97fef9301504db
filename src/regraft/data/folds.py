"""The one maker of folds, which decides what is held out together, and stratified samples.

A stratum is a set of images that should be spread evenly over the folds: a class, or a band of values. A group is a set
of images that must stay on one side of every split: the copies of one photo, or the images of one patient.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from regraft.data.copies.duplicates import joint_groups
from regraft.data.store import PixelStore

_MOST_IMAGES_TO_STRATIFY = 2000


@dataclass(frozen=True, eq=False)
class Folds:
    """The stratum and the group of each image, and the ways of holding images out that follow from them."""

    strata: np.ndarray
    groups: np.ndarray

    @cached_property
    def ids(self) -> np.ndarray:
        """The fold of each image, for leaving one fold out at a time.

        With a few labels a class, leaving one image out handicaps its class alone and understates the accuracy. So a
        fold takes one group of every stratum. With many labels, or groups that span strata, each group is a fold.
        """
        strata, groups = self._pairs.T
        if len(groups) > len(np.unique(groups)) or len(self.strata) > _MOST_IMAGES_TO_STRATIFY:
            return self.groups
        fold_of_group = np.zeros(groups.max() + 1, np.int64)
        fold_of_group[groups] = rank_within_runs(strata)
        return fold_of_group[self.groups]

    @cached_property
    def validated(self) -> np.ndarray:
        """Whether each image's stratum still has an example when the image's group is left out."""
        return np.bincount(self._pairs[:, 0])[self.strata] > 1

    @cached_property
    def _pairs(self) -> np.ndarray:
        """The distinct pairs of stratum and group, sorted by stratum."""
        return np.unique(np.stack([self.strata, self.groups], axis=1), axis=0)

    def subset(self, rows: np.ndarray) -> "Folds":
        return Folds(self.strata[rows], self.groups[rows])

    def merged(self, most: int) -> list[np.ndarray]:
        """Return the rows of each of at most `most` larger folds, for work that has to be repeated for each."""
        merged = np.unique(self.ids, return_inverse=True)[1] % most
        return [np.flatnonzero(merged == fold) for fold in np.unique(merged)]

    def split(self, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows to train on and the rows to hold out: about `share` of each stratum, but never all of one."""
        return hold_out(self.strata, self.groups, share, seed)


def make_folds(store: PixelStore, strata: np.ndarray) -> Folds:
    """Return the folds of some images. They follow from the pixels and the stated groups, never from an encoder."""
    return Folds(strata, groups_of(store))


def groups_of(store: PixelStore, identical_only: bool = False) -> np.ndarray:
    """Return a number for each image, which copies of one photo and the images of one stated group share."""
    return joint_groups(store, identical_only=identical_only)[0]


def hold_out(strata: np.ndarray, groups: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    first_rows = np.unique(groups, return_index=True)[1]
    shuffled = np.random.default_rng(seed).permutation(first_rows)
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    held_groups = []
    for rows in np.split(by_stratum, np.flatnonzero(np.diff(strata[by_stratum])) + 1):
        count = min(len(rows) - 1, max(1, round(share * len(rows)))) if share else 0
        held_groups.append(groups[rows[:count]])
    is_held = np.isin(groups, np.concatenate(held_groups))
    emptied = ~np.isin(strata, strata[~is_held])  # a group that spans strata may take the last image of one
    is_held &= ~np.isin(groups, groups[emptied])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def sample_by_class(labels: np.ndarray, most: int, seed: int = 0, least_a_class: int = 8) -> np.ndarray:
    """Return at most `most` rows, spread evenly over the classes.

    If there is no room for `least_a_class` images of every class, some classes are left out.
    """
    if len(labels) <= most:
        return np.arange(len(labels))
    random = np.random.default_rng(seed)
    classes = random.permutation(np.unique(labels))
    has_room = np.cumsum(np.minimum(np.bincount(labels)[classes], least_a_class)) <= most
    rows = random.permutation(np.flatnonzero(np.isin(labels, classes[has_room])))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    return np.sort(rows[np.argsort(rank_within_runs(labels[rows]), kind="stable")[:most]])


def random_sample(count: int, most: int, seed: int) -> np.ndarray:
    """Return at most `most` of the rows below `count`, in order."""
    return sample_by_class(np.zeros(count, np.int64), most, seed, least_a_class=1)


def rank_within_runs(ordered: np.ndarray) -> np.ndarray:
    """Return 0 for the first of each run of equal values, 1 for the second, and so on."""
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
