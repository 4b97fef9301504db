"""The supervised loss of a grafted head, with or without stages below it that train too."""

from collections.abc import Sequence

from torch import Tensor, nn

from regraft.train.objective import Group, Objective


class Supervised(Objective):
    """`loss` gives a value for each image from its scores and its label's number; by default, the cross-entropy."""

    label_weights: Tensor

    def __init__(
        self,
        below: nn.Module,
        head: nn.Module,
        label_weights: Tensor,
        lr_factor_below: float = 1.0,
        loss: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("label_weights", label_weights, persistent=False)
        self.below = below
        self.head = head
        self.lr_factor_below = lr_factor_below
        self.loss = loss or nn.CrossEntropyLoss(reduction="none")

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        losses = self.loss(self.head(self.below(views[0])).float(), labels)
        return (losses * self.label_weights[labels]).mean()

    def groups(self) -> list[Group]:
        return [Group(self.head.parameters()), Group(self.below.parameters(), self.lr_factor_below)]
