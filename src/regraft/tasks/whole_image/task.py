"""What the tasks share that give one answer for each whole image.

Their models are all alike: features, then a head with a score for each output, then a calibration. The task turns
labels into a target matrix, out-of-fold scores into that calibration, and its outputs into rows and metrics.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.errors import some
from regraft.core.keywords import ClassWeight
from regraft.core.settings import FitSettings
from regraft.core.text import counted, percent, significant
from regraft.data.image_set import ImageSet
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.statistics.intervals import widened_for_cross_validation
from regraft.tasks.task import Outputs, Task


@dataclass(frozen=True)
class CVScore:
    """How well a head does on training images that were held out of its fit."""

    value: float | None  # the task's main metric; None if no image could be held out
    interval: tuple[float, float] | None  # at 95%
    images: int
    error: float  # lower is better. It is smoother than the metric, so choices go by it.


class Calibration(nn.Module):
    """The last layer of a model, which turns the head's scores into the task's named outputs."""

    def fit(self, scores: Tensor, targets: Tensor) -> None:
        """Learn from the scores of images that the head was not trained on."""
        raise NotImplementedError

    def set_threshold(self, scores: Tensor, targets: Tensor, groups: np.ndarray) -> OperatingPoint | None:
        """Set any threshold that the user has asked for, from the same images as `fit`, and return what it promises."""
        return None

    def forward(self, scores: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError


class ImageTask(Task[ImageSet]):
    metric_name: ClassVar[str]  # of CVScore.value
    metric_of_interval: ClassVar[dict[str, str]]  # for each interval among the scores, the field that it belongs to
    metric_is_share: ClassVar[bool] = True
    is_single_label: ClassVar[bool] = False  # whether each image has exactly one of the classes
    reads_spreads: ClassVar[bool] = False  # of each map beside its mean, for labels that name small parts of an image

    class_weight: ClassWeight | None = None  # as the user gave it

    def __init__(self, classes: tuple[str, ...]) -> None:
        self.classes = classes

    @classmethod
    def of(cls, train: ImageSet, settings: FitSettings, class_weight: ClassWeight | None = None) -> Self:
        return cls(cls.entry.classes(train, settings))

    @abstractmethod
    def as_classes(self, images: ImageSet) -> ImageSet:
        """Return the images, each labelled with one of a few classes that summarise its label. They are its strata."""

    def strata(self, labelled: ImageSet) -> np.ndarray:
        return self.as_classes(labelled).labels

    @property
    def subject(self) -> str:
        """What the model is to learn, for the user: "7 classes"."""
        return counted(len(self.classes), "class")

    def encodings(self, images: ImageSet) -> list["ImageTask"]:
        """Return this task with each of its ways of turning labels into targets, the plainest first."""
        return [self]

    @property
    def output_labels(self) -> tuple[str, ...]:
        """What to call each of the head's outputs."""
        return self.classes

    @property
    def output_count(self) -> int:
        return len(self.output_labels)

    @abstractmethod
    def targets(self, images: ImageSet) -> Tensor:
        """Return what the head should give for each image, as (images, outputs)."""

    def label_weights(self, images: ImageSet) -> Tensor:
        """Return the sample weight of an image with each of the distinct labels in `images.classes`."""
        return torch.ones(len(images.classes))

    @abstractmethod
    def loss(self, images: ImageSet) -> nn.Module:
        """Return the loss of a trained head: given its scores and `images.labels`, it gives a value for each image."""

    @abstractmethod
    def metric(self, scores: Tensor, targets: Tensor, groups: np.ndarray) -> tuple[float, tuple[float, float]]:
        """Return the main metric of a ridge head's uncalibrated scores, and its 95% interval."""

    def widened(self, value: float, interval: tuple[float, float]) -> tuple[float, float]:
        """Return the interval of a metric that was cross-validated."""
        return widened_for_cross_validation(value, interval, most=1.0 if self.metric_is_share else math.inf)

    def cross_validated(self, scores: Any) -> Any:
        """Return the scores with their intervals widened, for outputs that came from cross-validation."""
        pairs = self.metric_of_interval.items()
        return replace(scores, **{own: self.widened(getattr(scores, of), getattr(scores, own)) for own, of in pairs})

    def metric_text(self, value: float) -> str:
        return percent(value) if self.metric_is_share else significant(value)

    @abstractmethod
    def new_calibration(self) -> Calibration: ...

    def soft_targets(self, outputs: Outputs) -> Tensor:
        """Return a model's answers in the form of `targets`, for another head to learn from."""
        return torch.from_numpy(outputs["probabilities"])

    def review_weights(self, images: ImageSet) -> Tensor:
        """Return `label_weights` for the probe that looks for wrong labels."""
        return self.label_weights(images)

    @abstractmethod
    def doubts(self, scores: Tensor, targets: Tensor) -> list[tuple[int, str]]:
        """Return the rows whose out-of-fold scores contradict their labels, worst first, each with a likelier label."""

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        return cls(tuple(map(str, config["classes"])))


class TargetLoss(nn.Module):
    """A loss for each image, between a head's scores and the targets that belong to the image's label."""

    targets: Tensor

    def __init__(self, targets_of_labels: Tensor, distance: Callable[..., Tensor]) -> None:
        super().__init__()
        self.distance = distance
        self.register_buffer("targets", targets_of_labels.float(), persistent=False)

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.distance(scores, self.targets[labels], reduction="none").mean(dim=1)


def mostly_missed(per_class: Mapping[str, Mapping[str, Any]], recall: str) -> list[str]:
    """Return a caveat that names the classes of which under half is found, if there are any. `recall` is the key."""
    missed = [(own[recall], name, own["images"]) for name, own in per_class.items() if own["images"]]
    named = [
        f"{name} ({round(share * images):,} of {images:,} found)"
        for share, name, images in sorted(missed, key=itemgetter(0))
        if share < 0.5
    ]
    return [f"The model mostly misses: {some(named, 50)}. Label more of these."] if named else []
