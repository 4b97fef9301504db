"""The settings of `distill`, and the same as Python keywords. docs/distilling.md describes each."""

import math
import numbers
import re
from dataclasses import dataclass, field
from typing import Literal

from regraft.core.budget import seconds_in
from regraft.core.errors import RegraftError
from regraft.core.keywords import TrainingKeywords
from regraft.core.settings import EncoderSettings, TrainSettings, within

DEFAULT_STUDENT = "mobilenetv3_large_100.ra_in1k"


def latency_in(value: object) -> float:
    """Return the time for one image in seconds. Text needs its unit, and a number stands for seconds."""
    seconds = 0.0
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s)", value.strip().lower())):
        seconds = float(match[1]) / (1000 if match[2] == "ms" else 1)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    if not 0 < seconds < math.inf:
        raise RegraftError(f"The setting latency is {value!r}. Give a time with its unit, such as 10ms or 0.1s.")
    return seconds


@dataclass(frozen=True, kw_only=True)
class DistillSettings(EncoderSettings, TrainSettings):
    """`encoder`, `size` and `cut` are the student's."""

    encoder: str = DEFAULT_STUDENT
    cut: str | None = None
    time: float | None = field(default=None, metadata={"read": seconds_in})
    latency: float | None = field(default=None, metadata={"read": latency_in})
    projector: Literal["none", "linear", "mlp"] = "mlp"
    freeze: str | None = None  # the last stage that is not trained
    cached_views: int = within(2, 0, 100)  # crops of each image that the teacher is shown, besides the whole
    holdout: float = within(0.2, 0, 0.9)  # of all images: labelled ones that the student's encoder is not shown
    mixup: float = within(0.5, 0, 0.5)  # the largest share of another image that is blended into each
    augment: str = "gentle-crop"
    epochs: int = within(8, 1)
    batch_size: int = within(16, 2)
    optimiser: Literal["sgd", "adam", "adamw", "lars"] = "adamw"
    lr: float = within(2e-3, 0)
    weight_decay: float = within(0.05, 0)
    warmup_epochs: float = within(1.0, 0)


class DistillKeywords(TrainingKeywords, total=False):
    cut: str | None
    time: str | float | None
    latency: str | float | None
    projector: Literal["none", "linear", "mlp"] | None
    freeze: str | None
    cached_views: int | None
    holdout: float | None
    mixup: float | None
