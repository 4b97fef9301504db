"""BYOL: from one view, predict the target network's projection of another view of the same image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.projector import Projector
from regraft.research.objectives.pretraining import SHORT_RUNS, Pretraining
from regraft.research.objectives.target import Target


class BYOLLoss(nn.Module):
    """The mean of 2 − 2 cos(prediction, target), for one direction. No gradient reaches the target.

    >>> import torch
    >>> BYOLLoss()(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 3.0]]))
    tensor(2.)
    """

    def forward(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return 2 - 2 * F.cosine_similarity(predictions.float(), targets.detach().float(), dim=1).mean()


class BYOL(Pretraining):
    """Bootstrap Your Own Latent (Grill et al., 2020). The target's momentum rises to 1 on a cosine."""

    view_count = 2
    needs_labels = False

    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__(encoder, settings, classes, images)
        width = self.projector.out_features
        self.predictor = Projector(
            width, settings.projector_hidden, width, layout=settings.predictor, activation=settings.activation
        )
        self.target = Target(self.encoder, self.projector)
        self.first_momentum = settings.target_momentum
        self.loss = BYOLLoss()

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        # A predictor that keeps up with the projector stops the features from narrowing to a few directions.
        own = {"augment": "blur-or-solarise", "lr": 1e-3, "predictor_lr_factor": 10}
        # Without an MLP projector, an MLP predictor would take its place above the encoder.
        return SHORT_RUNS | own | {"predictor": "linear" if given.get("projector") in ("linear", "none") else "mlp"}

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        targets = [self.target(view) for view in views]
        predictions = [self.predictor(self.projector(self.encoder(view))) for view in views]
        return self.loss(predictions[0], targets[1]) + self.loss(predictions[1], targets[0])

    def after_step(self, progress: float) -> None:
        momentum = 1 - (1 - self.first_momentum) * (1 + math.cos(math.pi * progress)) / 2
        self.target.follow(self.encoder, self.projector, momentum)
