"""Classification with a threshold between the normal class and all others, as --recall or --false-alarms ask."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.data.image_set import ImageSet
from regraft.tasks.alarm import Alarm, OperatingPoint, operating_point
from regraft.tasks.whole_image.classification import Classification, Scores, TemperatureScaling
from regraft.tasks.whole_image.task import Calibration, ImageOutputs


@dataclass(frozen=True)
class ThresholdedScores(Scores):
    """A classifier's metrics, with the shares of the other classes and of the normal one that it flags."""

    recall: float | None = None
    false_alarms: float | None = None

    def summary(self, split: str = "") -> list[str]:
        shares = {"recall": self.recall, "false alarms": self.false_alarms}
        line = ", ".join(f"{name}: {share:.1%}" for name, share in shares.items() if share is not None)
        return [*super().summary(split), f"{split} {line}".strip().capitalize()]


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


class ThresholdedClassification(Classification):
    scores_type = ThresholdedScores
    output_names = ("probabilities", "allowed", "log_odds")
    likeliest_of = "allowed"
    alarm: Alarm

    def __init__(self, classes: tuple[str, ...], alarm: Alarm) -> None:
        super().__init__(classes)
        self.alarm = alarm

    def new_calibration(self) -> Calibration:
        return ThresholdedSoftmax(self.alarm, self.classes)

    def is_defect(self, images: ImageSet) -> np.ndarray:
        return images.labels_among(self.classes) != self.classes.index(self.alarm.normal)

    def metrics(self, labelled: ImageSet, outputs: ImageOutputs, groups: np.ndarray) -> ThresholdedScores:
        is_defect = self.is_defect(labelled)
        is_flagged = self.answer_of(outputs) != self.classes.index(self.alarm.normal)
        recall, false_alarms = (
            float(is_flagged[rows].mean()) if rows.any() else None for rows in (is_defect, ~is_defect)
        )
        return ThresholdedScores(
            **vars(super().metrics(labelled, outputs, groups)), recall=recall, false_alarms=false_alarms
        )

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"alarm": asdict(self.alarm)}
