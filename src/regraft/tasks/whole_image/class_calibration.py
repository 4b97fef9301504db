"""From a classifier's scores to probabilities, and to a threshold beside the normal class if one is asked for."""

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.tasks.alarm import Alarm, OperatingPoint, operating_point
from regraft.tasks.whole_image.task import Calibration

_CALIBRATION_IMAGES = 5000
_CALIBRATION_VALUES = 5_000_000


class TemperatureScaling(Calibration):
    """A softmax of the scores times one factor, which makes the model as sure as it is right."""

    logit_factor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("logit_factor", torch.tensor(1.0))

    def fit(self, scores: Tensor, targets: Tensor) -> None:
        stride = max(len(scores) // _CALIBRATION_IMAGES, scores.numel() // _CALIBRATION_VALUES) + 1
        scores, labels = scores[::stride].detach().double(), targets[::stride].argmax(dim=1)
        spread = float(scores.std(dim=1).mean()) or 1.0
        # The labels are softened as in Platt's method, so that a few images, all right, do not yield certainty.
        smoothing = 1 / (len(labels) + 2)

        def loss(log_factor: float) -> float:
            return float(F.cross_entropy(scores * np.exp(log_factor) / spread, labels, label_smoothing=smoothing))

        self.logit_factor.fill_(
            np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-4, 4), method="bounded").x) / spread
        )

    def forward(self, scores: Tensor) -> dict[str, Tensor]:
        return {"probabilities": (scores * self.logit_factor).softmax(dim=1)}


class ThresholdedSoftmax(TemperatureScaling):
    """Gives the probabilities, and as `allowed` those of the classes on the image's side of the threshold.

    The threshold is on the log odds against the normal class, which do not saturate as a probability does.
    """

    threshold: Tensor
    is_normal: Tensor

    def __init__(self, alarm: Alarm, classes: tuple[str, ...]) -> None:
        super().__init__()
        self.alarm, self.normal = alarm, classes.index(alarm.normal)
        self.register_buffer("threshold", torch.tensor(0.0))
        self.register_buffer("is_normal", torch.arange(len(classes)) == self.normal, persistent=False)

    def log_odds(self, scores: Tensor) -> Tensor:
        logits = scores * self.logit_factor
        return logits.masked_fill(self.is_normal, -1e9).logsumexp(dim=1) - logits[:, self.normal]

    def set_threshold(self, scores: Tensor, targets: Tensor, groups: np.ndarray) -> OperatingPoint | None:
        odds, is_defect = self.log_odds(scores.detach()).numpy(), (targets[:, self.normal] == 0).numpy()
        if is_defect.all() or not is_defect.any():
            return None
        self.threshold.fill_(self.alarm.threshold(odds, is_defect, groups))
        return operating_point(float(self.threshold), odds, is_defect, groups)

    def forward(self, scores: Tensor) -> dict[str, Tensor]:
        outputs, odds = super().forward(scores), self.log_odds(scores)
        is_ruled_out = (odds > self.threshold)[:, None] == self.is_normal
        return outputs | {"allowed": outputs["probabilities"].masked_fill(is_ruled_out, -1), "log_odds": odds}
