"""What the loop asks of an objective."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn


@dataclass(frozen=True)
class Group:
    """Parameters that share a multiple of the learning rate, and perhaps a weight decay of their own."""

    parameters: Iterable[nn.Parameter]
    lr_factor: float = 1.0
    weight_decay: float | None = None


class Objective(nn.Module):
    """A module that turns a batch of views and labels into a loss."""

    view_count: ClassVar[int] = 1
    shares_batch_norm: ClassVar[bool] = True  # whether BatchNorm is synchronised between GPUs

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        """Return the batch's mean loss, in float32."""
        raise NotImplementedError

    def groups(self) -> list[Group]:
        return [Group(self.parameters())]

    def after_step(self, progress: float) -> None:
        """Called after each optimiser step, with the fraction of the run that was done before that step."""
