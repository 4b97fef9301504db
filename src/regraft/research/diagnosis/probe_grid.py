"""Linear classifiers that differ only in learning rate and weight decay, trained at once on the same batches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.train.objective import Group, Objective


class ProbeGrid(Objective):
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
