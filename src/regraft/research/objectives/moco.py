"""MoCo: pick an image's own key out of a queue. It is v2 with the MLP projector, and v1 with a linear one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.research.objectives.contrast import Contrast, similarities


class InfoNCELoss(nn.Module):
    """The mean of −log(exp(q·k / τ) / (exp(q·k / τ) + Σ exp(q·n / τ))), over unit vectors.

    >>> InfoNCELoss(1.0)(torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]]))
    tensor(0.3133)
    """

    def __init__(self, temperature: float = 0.2) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, queries: Tensor, keys: Tensor, negatives: Tensor) -> Tensor:
        positives = F.cosine_similarity(queries.float(), keys.float(), dim=1)
        logits = torch.cat([positives[:, None], similarities(queries, negatives)], dim=1) / self.temperature
        return -logits.log_softmax(dim=1)[:, 0].mean()


class MoCo(Contrast):
    needs_labels = False

    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__(encoder, settings, classes, images)
        self.loss = InfoNCELoss(settings.temperature)

    @staticmethod
    def projector_layout(name: str) -> str:
        return "fc-relu-fc" if name == "mlp" else name  # v2's MLP has no BatchNorm

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        is_v1 = given.get("projector") in ("linear", "none")
        version = {"temperature": 0.07, "augment": "crop-colour"} if is_v1 else {"temperature": 0.2}
        return super().defaults(given) | {"projector_hidden": 2048, "projector_out": 128} | version

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        queries, keys = self.queries_and_keys(views)
        loss = self.loss(queries, keys, self.queue.keys)
        self.queue.push(keys, labels)  # only now, or each key would be its own negative
        return loss
