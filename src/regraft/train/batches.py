"""What the loop trains on: live views of a store, or features of a few views that were extracted beforehand."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from regraft.networks.augment.presets import Preset
from regraft.networks.augment.views import Viewer, pinned, sent


class Batches(Protocol):
    labels: np.ndarray

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        """Runs ahead in a thread. The loop calls the result to get the views on its device."""


class LiveViews:
    def __init__(self, viewer: Viewer, preset: Preset, count: int, seed: int) -> None:
        self.viewer, self.seed, self.labels = viewer, seed, viewer.store.images.labels
        self.views = [preset.view(number) for number in range(count)]

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        return self.viewer.prepare(rows, self.views, (self.seed, epoch))


class CachedViews:
    """Each image cycles through its views, from a start of its own. `rows` picks the images to train on."""

    def __init__(self, views: Sequence[np.ndarray], labels: np.ndarray, rows: np.ndarray, device: torch.device) -> None:
        self.views, self.labels, self.rows, self.device = views, labels[rows], rows, device

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        rows = self.rows[rows]
        if len(self.views) == 1:
            features = self.views[0][rows]
        else:
            features = np.stack([self.views[(row + epoch) % len(self.views)][row] for row in rows])
        ready = pinned(features, self.device)
        return lambda: [sent(ready, self.device)]
