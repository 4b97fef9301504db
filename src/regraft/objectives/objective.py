"""What the loop asks of an objective, and what those that pretrain an encoder have in common."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from regraft.base.settings import PretrainSettings
from regraft.networks.encoder import Encoder
from regraft.networks.projector import Projector

# Defaults for BYOL, MoCo and SupCon. Their papers' optimisers are made for large batches and hundreds of epochs.
SHORT_RUNS = {"optimiser": "adamw", "lr": 2e-3, "lr_batch_size": 128, "weight_decay": 0.05, "warmup_epochs": 10}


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


class Pretraining(Objective):
    """An encoder with a projector on top. Only the encoder is kept."""

    needs_labels: ClassVar[bool] = True

    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.projector = Projector(
            encoder.width,
            settings.projector_hidden,
            settings.projector_out,
            layout=self.projector_layout(settings.projector),
            activation=settings.activation,
            count=settings.projector_count,
        )

    @staticmethod
    def projector_layout(name: str) -> str:
        return name

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return this objective's default settings, which may depend on those that the user has `given`."""
        raise NotImplementedError
