"""The projector paper's evaluations: linear classifiers on frozen features, trained by SGD over a grid of settings.

The paper picks its setting on the test set. Here it is picked on held-out training images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.core.settings import TrainSettings
from regraft.data.folds import Folds
from regraft.networks.augment.presets import PRESETS, View
from regraft.networks.pooling import Pooling
from regraft.tasks.statistics.intervals import effective_count, wilson_interval
from regraft.tasks.whole_image.task import CVScore
from regraft.train.batches import CachedViews
from regraft.train.launching import Fabric
from regraft.train.loop import Loop
from regraft.train.objective import Group, Objective

CENTRE_CROP = PRESETS["centre-crop"].first
_HELD_OUT = 0.3
_SCORED_AT_ONCE = 4096


class Setting(NamedTuple):
    lr: float
    weight_decay: float
    batch_size: int


class ProbeGrid(Objective):
    """Linear classifiers that differ only in learning rate and weight decay, trained at once on the same batches."""

    def __init__(self, width: int, classes: int, grid: Sequence[tuple[float, float]], batch_norm: bool) -> None:
        super().__init__()
        self.grid = grid
        # It has no parameters, so all the classifiers can share it.
        self.norm = nn.BatchNorm1d(width, affine=False) if batch_norm else nn.Identity()
        self.weights = nn.ParameterList(torch.zeros(classes, width) for _ in grid)
        self.biases = nn.ParameterList(torch.zeros(classes) for _ in grid)

    def logits(self, features: Tensor) -> Tensor:
        """Return logits of (images, classifiers, classes), from one matrix product."""
        joint = F.linear(self.norm(features), torch.cat(list(self.weights)), torch.cat(list(self.biases)))
        return joint.unflatten(1, (len(self.grid), -1)).float()

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        """Return the sum of the classifiers' losses, so that each gets the gradient that it would get alone."""
        count = len(self.grid)
        return F.cross_entropy(self.logits(views[0]).flatten(0, 1), labels[:, None].expand(-1, count).flatten()) * count

    def groups(self) -> list[Group]:
        return [
            Group([weight, bias], lr_factor=lr, weight_decay=decay)
            for weight, bias, (lr, decay) in zip(self.weights, self.biases, self.grid, strict=True)
        ]


@dataclass(frozen=True)
class LinearProtocol:
    training: TrainSettings
    rates: Sequence[float]
    decays: Sequence[float] = (0.0,)
    batch_sizes: Sequence[int] = (4096,)
    batch_norm: bool = False
    training_view: View | None = None  # drawn afresh each epoch; None trains on the centre crop
    pooling: Pooling = "mean"
    every_stage: bool = False

    def choose(
        self, views: Sequence[np.ndarray], plain: np.ndarray, labels: np.ndarray, folds: Folds, fabric: Fabric
    ) -> tuple[Setting, CVScore]:
        """Return the best setting of the grid, and its score on the images that were held out of its training."""
        rows, held = folds.split(_HELD_OUT, self.training.seed)
        if not len(held):
            raise RegraftError("No class has two images, so none can be held out. Label more images.")
        scores = {}
        for batch_size in self.batch_sizes:
            grid = list(product(self.rates, self.decays))
            trained = self.train(views, labels, rows, grid, batch_size, fabric)
            for pair, score in zip(grid, score_grid(trained, plain, labels, held, folds.groups[held]), strict=True):
                scores[Setting(*pair, batch_size)] = score
        return min(scores.items(), key=lambda item: item[1].error)

    def train(
        self,
        views: Sequence[np.ndarray],
        labels: np.ndarray,
        rows: np.ndarray,
        grid: Sequence[tuple[float, float]],
        batch_size: int,
        fabric: Fabric,
    ) -> ProbeGrid:
        objective = ProbeGrid(views[0].shape[1], int(labels.max()) + 1, grid, self.batch_norm)
        settings = replace(self.training, batch_size=batch_size)
        Loop(objective, CachedViews(views, labels, rows, fabric.device), settings, fabric).train()
        return objective.eval()


@torch.no_grad()
def score_grid(
    trained: ProbeGrid, features: np.ndarray, labels: np.ndarray, rows: np.ndarray, groups: np.ndarray
) -> list[CVScore]:
    """Return a score for each classifier of the grid. Its error is the share that is wrong; the loss breaks ties."""
    right, losses = torch.zeros(len(trained.grid)), torch.zeros(len(trained.grid))
    for start in range(0, len(rows), _SCORED_AT_ONCE):
        some = rows[start : start + _SCORED_AT_ONCE]
        logits = trained.logits(torch.from_numpy(features[some]).to(trained.weights[0].device)).cpu()
        truth = torch.from_numpy(labels[some])[:, None].expand(-1, len(trained.grid))
        right += (logits.argmax(dim=2) == truth).sum(dim=0)
        losses += F.cross_entropy(logits.mT, truth, reduction="none", ignore_index=-1).sum(dim=0) / len(rows)
    errors = 1 - (right - losses / (1 + losses) / 2) / len(rows)
    accuracies, count = [int(own) / len(rows) for own in right], effective_count(groups)
    return [
        CVScore(accuracy, wilson_interval(accuracy, count), len(rows), float(error))
        for accuracy, error in zip(accuracies, errors, strict=True)
    ]


_LINEAR = LinearProtocol(
    TrainSettings(epochs=100, lr=1.0, lr_batch_size=4096, precision="float32"),
    rates=(0.16, 0.48, 1.44, 4.8, 14.4, 48.0),
)
PROTOCOLS = {
    "linear": _LINEAR,
    "stagewise": replace(_LINEAR, pooling="grid", every_stage=True),
    "twelve-domain": LinearProtocol(
        TrainSettings(
            epochs=50, lr=1.0, nesterov=False, schedule="step", drops=(25 / 50, 37 / 50), precision="float32"
        ),
        rates=(0.001, 0.01, 0.1),
        decays=(0.0, 1e-4, 1e-5),
        batch_sizes=(32, 128),
        batch_norm=True,
        training_view=PRESETS["crop-flip"].first,
    ),
}
