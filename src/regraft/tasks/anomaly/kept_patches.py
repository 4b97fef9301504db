"""What a run keeps for updating an anomaly model: every patch of some images, and of the others those in the memory."""

from typing import NamedTuple, Self

import numpy as np
import torch

from regraft.core import limits
from regraft.data.folds import sample_by_class
from regraft.data.images.items import are_learnt
from regraft.data.learnt import Learnt
from regraft.data.store import PixelStore
from regraft.tasks.patch_bags import Bags, Sample

_SHARE_OF_THE_LIMIT = 0.75  # that whole images may take


def patches_to_keep(
    bags: Bags, rows: np.ndarray, strata: np.ndarray, memory: Sample, optimism: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the arrays to store. `rows` are the bags' among the training images, and the memory is not scaled."""
    room = int(_SHARE_OF_THE_LIMIT * limits.LEARNT_BYTES.most / (bags.counts.max() * bags.values[0].nbytes))
    is_kept = np.isin(np.arange(len(rows)), sample_by_class(strata[rows], room, least_a_class=1))
    others = memory.subset(~np.isin(memory.owners, rows[is_kept]))
    return {
        "patches": bags.values if is_kept.all() else bags.values[np.repeat(is_kept, bags.counts)],
        "patch_counts": bags.counts[is_kept],
        "patch_owners": rows[is_kept],
        "memory": others.patches.half().numpy(),
        "memory_owners": others.owners,
        "memory_weights": others.weights.numpy(),
        "optimism": optimism,
    }


class KeptPatches(NamedTuple):
    """Those arrays, by the rows of an update's training images."""

    bags: dict[int, np.ndarray]
    memory: Sample  # of the images that are only stand-ins, and have no bag
    is_at_hand: np.ndarray  # whether all of an image's patches can be had
    optimism: np.ndarray  # what each image's score owes to its say in the choice of the resolution

    @classmethod
    def of(cls, learnt: Learnt, train: PixelStore) -> Self:
        stored, old_rows = learnt.features, learnt.rows_of(train)
        whole = np.split(stored["patches"], stored["patch_counts"].cumsum()[:-1])
        by_owner = dict(zip(stored["patch_owners"].tolist(), whole, strict=True))
        bags = {row: by_owner[old] for row, old in enumerate(old_rows.tolist()) if old in by_owner}
        is_at_hand = ~are_learnt(train.images.items) | np.isin(old_rows, stored["patch_owners"])
        new_rows = np.full(len(learnt.images), -1)
        new_rows[old_rows[~is_at_hand]] = np.flatnonzero(~is_at_hand)
        owners = new_rows[stored["memory_owners"]]
        patches, weights = (torch.tensor(stored[name][owners >= 0]).float() for name in ("memory", "memory_weights"))
        optimism = np.append(stored["optimism"], 0)[old_rows]
        return cls(bags, Sample(patches, owners[owners >= 0], weights), is_at_hand, optimism)
