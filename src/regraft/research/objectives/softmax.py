"""Supervised pretraining with cross-entropy. The paper calls it SL without the projector, and SL-MLP with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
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


class CosineClassifier(nn.Module):
    """Logits of `scale` × cos(feature, class weight), for cross-entropy.

    >>> bool(CosineClassifier(8, classes=3)(100 * torch.randn(4, 8)).abs().max() <= 30)
    True
    """

    def __init__(self, in_features: int, classes: int, scale: float = 30.0) -> None:
        super().__init__()
        self.scale = scale
        self.weight = nn.Parameter(F.normalize(torch.randn(classes, in_features), dim=1))

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.scale * F.linear(F.normalize(features.float(), dim=1), F.normalize(self.weight, dim=1))


class CosineSoftmax(Softmax):
    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__(encoder, settings, classes, images)
        self.classifier = CosineClassifier(self.projector.out_features, classes, settings.cosine_scale)

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return super().defaults(given) | {"warmup_epochs": 10}
