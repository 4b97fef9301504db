"""Cross-entropy for any network that scores classes: a grafted head, with or without stages below it."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from regraft.objectives.objective import Group, Objective


class Supervised(Objective):
    def __init__(self, below: nn.Module, head: nn.Module, lr_factor_below: float = 1.0) -> None:
        super().__init__()
        self.below, self.head, self.lr_factor_below = below, head, lr_factor_below

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.below(views[0])).float(), labels)

    def groups(self) -> list[Group]:
        return [Group(self.head.parameters()), Group(self.below.parameters(), self.lr_factor_below)]
