"""Supervised contrastive learning: pull each image towards the queued keys of its class."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.settings import PretrainSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.research.objectives.contrast import Contrast, similarities


class SupConLoss(nn.Module):
    """For each query, the mean of −log softmax(q·k / τ) over the keys of its class. A query with none is left out.

    >>> import torch
    >>> SupConLoss(1.0)(torch.eye(2), torch.tensor([0, 1]), torch.eye(2), torch.tensor([0, 1]))
    tensor(0.3133)
    """

    def __init__(self, temperature: float = 0.07) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, queries: Tensor, labels: Tensor, keys: Tensor, key_labels: Tensor) -> Tensor:
        positive = (labels[:, None] == key_labels).float()
        counts = positive.sum(dim=1)
        shares = positive / counts.clamp(min=1)[:, None]
        logits = similarities(queries, keys) / self.temperature
        return F.cross_entropy(logits, shares, reduction="sum") / (counts > 0).sum().clamp(min=1)


class SupCon(Contrast):
    def __init__(self, encoder: Encoder, settings: PretrainSettings, classes: int, images: int) -> None:
        super().__init__(encoder, settings, classes, images)
        self.loss = SupConLoss(settings.temperature)

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        queries, keys = self.queries_and_keys(views)
        self.queue.push(keys, labels)  # first, so that every query has a positive
        return self.loss(queries, labels, self.queue.keys, self.queue.labels)
