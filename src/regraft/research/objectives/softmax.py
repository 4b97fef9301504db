"""Supervised pretraining with cross-entropy. The paper calls it SL without the projector, and SL-MLP with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.research.objectives.pretraining import Pretraining


class Softmax(Pretraining):
    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__(encoder, settings, classes, images)
        self.classifier: nn.Module = nn.Linear(self.projector.out_features, classes)

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "augment": "crop-jitter-flip",
            "lr": 0.4,
            "lr_batch_size": 1024,
            "weight_decay": 1e-4,
            "decay_norms_and_biases": True,
            "warmup_epochs": 3,
            "warmup_from": 0.25,
        }

    def logits(self, features: Tensor) -> Tensor:
        return self.classifier(self.projector(features)).float()

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(self.encoder(views[0])), labels)
