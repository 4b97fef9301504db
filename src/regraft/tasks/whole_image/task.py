"""What the tasks share that give one answer for each whole image.

Their models are all alike: features, then a head with a score for each output, then a calibration. The task turns
labels into a target matrix, out-of-fold scores into that calibration, and its outputs into rows and metrics.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, ClassVar, Self, TextIO

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.csv_output import Cell
from regraft.core.errors import RegraftError
from regraft.core.keywords import ClassWeight
from regraft.core.settings import FitSettings
from regraft.core.text import counted, percent, significant
from regraft.data.image_set import ImageSet
from regraft.data.objects.sources import holds_objects
from regraft.data.sources import describe, open_for_scoring, open_splits
from regraft.tasks.alarm import Alarm, OperatingPoint
from regraft.tasks.labels import LabelReader
from regraft.tasks.statistics.intervals import widened_for_cross_validation
from regraft.tasks.task import LabelledData, Task, write_records

ImageOutputs = dict[str, np.ndarray]  # each has a row for each image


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


class ImageTask(Task[ImageSet, ImageOutputs]):
    labels_needed = "class folders or a label table"
    settings_type = FitSettings
    exports_to_onnx = True
    row_formats = (".csv", ".jsonl")
    labels: ClassVar[LabelReader]
    row_type: ClassVar[type]  # a dataclass that starts with `file`, and has `unfamiliar` and `error`
    output_names: ClassVar[tuple[str, ...]]  # of what its calibration gives
    likeliest_of: ClassVar[str | None] = None  # the output whose highest column is the answer, if there is one
    metric_name: ClassVar[str]  # of CVScore.value
    metric_of_interval: ClassVar[dict[str, str]]  # for each interval among the scores, the field that it belongs to
    learns_from_unlabelled: ClassVar[bool] = False
    alarm: Alarm | None = None
    reads_spreads: ClassVar[bool] = False  # of each map beside its mean, for labels that name small parts of an image
    metric_is_share: ClassVar[bool] = True

    def __init__(self, classes: tuple[str, ...]) -> None:
        self.classes = classes

    @classmethod
    def can_read(cls, source: LabelledData) -> bool:
        return not holds_objects(source.data, source.labels)

    @classmethod
    def read(cls, source: LabelledData) -> dict[str, ImageSet]:
        return open_splits(
            source.data, source.labels, cls.labels.columns(source.columns), unlabelled_too=source.unlabelled_too
        )

    @classmethod
    def read_for_scoring(cls, source: LabelledData) -> ImageSet:
        return open_for_scoring(source.data, source.labels, cls.labels.columns(source.columns))

    @classmethod
    def describe(cls, splits: dict[str, ImageSet]) -> str:
        return describe(splits)

    @classmethod
    def for_training(cls, train: ImageSet) -> tuple[Self, ImageSet]:
        images = cls.labels.for_training(train)
        return cls(tuple(cls.labels.class_counts(images))), images

    def scorable(self, labelled: ImageSet) -> ImageSet:
        return self.labels.for_scoring(labelled, self.classes)

    @abstractmethod
    def as_classes(self, images: ImageSet) -> ImageSet:
        """Return the images, each labelled with one of a few classes that summarise its label. They are its strata."""

    def strata(self, labelled: ImageSet) -> np.ndarray:
        return self.as_classes(labelled).labels

    def label_value(self, cell: str) -> Any:
        """Return a label as a row of `predict` would hold it."""
        return cell

    def label_text(self, cell: str) -> str:
        """Return a label as the user would write it."""
        return str(self.cell(self.label_value(cell)))

    @property
    def subject(self) -> str:
        """What the model is to learn, for the user: "7 classes"."""
        return counted(len(self.classes), "class")

    def encodings(self, images: ImageSet) -> list["ImageTask"]:
        """Return this task with each of its ways of turning labels into targets, the plainest first."""
        return [self]

    def with_alarm(self, settings: FitSettings) -> "ImageTask":
        """Return the task with a threshold between the normal class and the others."""
        raise RegraftError(
            f"--normal, --recall and --false-alarms are for classes and anomalies, and the task is {self.name}. "
            "Leave them out."
        )

    def weigh_classes(self, class_weight: ClassWeight) -> None:
        raise RegraftError(f"class_weight is for classification, and the task is {self.name}. Leave it out.")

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

    def warn_of_unvalidated(self, images: ImageSet, validated: np.ndarray) -> None:
        """Tell the user if the accuracy that will be stated says nothing of some labels."""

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

    def has_room_to_gain(self, score: CVScore) -> bool:
        """Return whether held-out images hold enough mistakes to show that a costly change helps."""
        return True

    @abstractmethod
    def new_calibration(self) -> Calibration: ...

    def pseudo_labels(self, scores: Tensor, calibration: Calibration, labelled: Tensor) -> tuple[Tensor, Tensor]:
        """Return targets and sample weights for unlabelled images, given their scores and the labels' targets.

        Only a task that `learns_from_unlabelled` is asked.
        """
        raise NotImplementedError

    def soft_targets(self, outputs: ImageOutputs) -> Tensor:
        """Return a model's answers in the form of `targets`, for another head to learn from."""
        return torch.from_numpy(outputs["probabilities"])

    @abstractmethod
    def agreement(self, first: ImageOutputs, second: ImageOutputs) -> np.ndarray:
        """Return, for each image, whether two models give the same answer."""

    def review_weights(self, images: ImageSet) -> Tensor:
        """Return `label_weights` for the probe that looks for wrong labels."""
        return self.label_weights(images)

    @abstractmethod
    def doubts(self, scores: Tensor, targets: Tensor) -> list[tuple[int, str]]:
        """Return the rows whose out-of-fold scores contradict their labels, worst first, each with a likelier label."""

    @abstractmethod
    def row(self, file: str, outputs: dict[str, Any]) -> Any:
        """Return the row of `predict` for one image, from its part of each output."""

    def answer_text(self, outputs: dict[str, Any]) -> str:
        """Return one image's answer for a caption."""
        _, answer, *_ = astuple(self.row("", outputs | {"unfamiliar": False}))
        return significant(answer) if isinstance(answer, float) else str(self.cell(answer) or "none")

    def record(self, file: str, outputs: dict[str, Any] | str) -> dict[str, Any]:
        """Return an image's row as a dictionary, with each class's probability. Text says why it has no outputs."""
        if isinstance(outputs, str):
            return asdict(self.row_type(file, error=outputs)) | {f"p_{name}": None for name in self.classes}
        probabilities = outputs["probabilities"].tolist() if self.classes else []
        return asdict(self.row(file, outputs)) | dict(
            zip((f"p_{name}" for name in self.classes), probabilities, strict=True)
        )

    def write_rows(self, rows: Iterable[Any], out: TextIO, suffix: str) -> None:
        write_records((row if isinstance(row, dict) else asdict(row) for row in rows), out, suffix, self.cell)

    def cell(self, value: Any) -> Cell:
        """Return one field of a row as a CSV file holds it."""
        return value

    def to_json(self) -> dict[str, Any]:
        return {"classes": self.classes}

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        return cls(tuple(map(str, config["classes"])))
