"""What the objectives that pretrain an encoder have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.projector import Projector
from regraft.train.objective import Group, Objective

# Defaults for BYOL, MoCo and SupCon. Their papers' optimisers are made for large batches and hundreds of epochs.
SHORT_RUNS = {
    "optimiser": "adamw",
    "lr": 2e-3,
    "lr_batch_size": 128,
    "weight_decay": 0.05,
    "warmup_epochs": 10,
    "refresh_batch_norm": True,  # their views are far from the images that the encoder is used on
}


class Pretraining(Objective):
    """An encoder with a projector on top. Only the encoder is kept."""

    needs_labels: ClassVar[bool] = True

    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.lr_factors = {"encoder": settings.encoder_lr_factor, "predictor": settings.predictor_lr_factor}
        self.projector = Projector(
            encoder.width,
            settings.projector_hidden,
            settings.projector_out,
            layout=self.projector_layout(settings.projector),
            activation=settings.activation,
            count=settings.projector_count,
        )

    def groups(self) -> list[Group]:
        """Return a group for each multiple of the learning rate. The predictor always has one of its own."""
        groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for name, part in self.named_children():
            groups.setdefault((self.lr_factors.get(name, 1.0), name == "predictor"), []).extend(part.parameters())
        return [Group(parameters, factor) for (factor, _), parameters in groups.items()]

    @staticmethod
    def projector_layout(name: str) -> str:
        return name

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return this objective's default settings, which may depend on those that the user has `given`."""
        raise NotImplementedError
