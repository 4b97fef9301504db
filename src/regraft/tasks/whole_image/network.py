"""A model for whole images as one module, which is what is run, stored and exported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regraft.features.branch import Branch
from regraft.networks.heads import Head
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector
from regraft.tasks.whole_image.task import Calibration


class Network(nn.Module):
    """A whole model as one module, from images with values between 0 and 1 to its named outputs."""

    def __init__(
        self, branches: Sequence[Branch], head: Head, calibration: Calibration, ood_detector: OutOfDistributionDetector
    ) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList(branches)
        self.head = head
        self.calibration = calibration
        self.ood_detector = ood_detector
        self.size = max(branch.size for branch in branches)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.from_features([stage for branch in self.branches for stage in branch(images)])

    def from_features(self, features: Sequence[Tensor]) -> dict[str, Tensor]:
        with torch.autocast(features[0].device.type, enabled=False):  # only the encoders gain from half precision
            hidden = self.head.embed(features)
            outputs = self.calibration(self.head.classifier(hidden))
            embedding = self.ood_detector.embed(features, hidden)
            return outputs | {"unfamiliar": self.ood_detector(embedding), "embedding": embedding}
