"""Cross-entropy for any network that scores classes: a grafted head, with or without stages below it."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from regraft.objectives.objective import Group, Objective


class Supervised(Objective):
    class_weights: Tensor

    def __init__(self, below: nn.Module, head: nn.Module, class_weights: Tensor, lr_factor_below: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.below, self.head, self.lr_factor_below = below, head, lr_factor_below

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        losses = F.cross_entropy(self.head(self.below(views[0])).float(), labels, reduction="none")
        return (losses * self.class_weights[labels]).mean()

    def groups(self) -> list[Group]:
        return [Group(self.head.parameters()), Group(self.below.parameters(), self.lr_factor_below)]
