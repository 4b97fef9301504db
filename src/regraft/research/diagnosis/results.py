"""What `diagnose` finds."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from regraft.core.text import percent, significant
from regraft.research.diagnosis.profile import FeatureMap


@dataclass(frozen=True)
class StageResult:
    """`accuracy` and its 95% `interval` are on held-out training images. `test_accuracy` steers nothing."""

    encoder: str
    stage: str
    accuracy: float
    interval: tuple[float, float]
    error: float  # what the ranking goes by; lower is better
    logme: float
    test_accuracy: float | None
    setting: dict[str, float]


@dataclass(frozen=True)
class EncoderResult:
    encoder: str
    size: int
    stages: list[str]
    measures: dict[str, float]  # of the pooled features
    history: list[dict[str, float]] = field(default_factory=list)  # the same, for each snapshot of its run


@dataclass(frozen=True)
class Diagnosis:
    recommendation: str
    command: str
    protocol: str
    images: int
    ranking: list[StageResult]  # best first
    encoders: list[EncoderResult]
    metric: str = "accuracy"  # what each stage's `accuracy` holds: for tags and numbers, their main metric
    metric_is_share: bool = True

    def metric_text(self, value: float | None) -> str:
        return percent(value) if self.metric_is_share or value is None else significant(value)


class Pictures(NamedTuple):
    """The t-SNE maps of one encoder, and the captioned pictures of its channels."""

    maps: list[FeatureMap]
    channels: list[tuple[str, np.ndarray]]
