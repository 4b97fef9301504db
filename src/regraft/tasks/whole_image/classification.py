"""Classification: each image has exactly one of the classes."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.errors import RegraftError, look_up, some
from regraft.core.progress import warn
from regraft.core.settings import FitSettings
from regraft.core.text import percent
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.tables.label_cells import cell_text, label_text
from regraft.tasks.alarm import Alarm, normal_class
from regraft.tasks.labels import ClassLabels
from regraft.tasks.statistics.intervals import effective_count, wilson_interval
from regraft.tasks.task import TaskScores
from regraft.tasks.whole_image.label_noise import mislabel_probabilities
from regraft.tasks.whole_image.pseudo_labels import balanced_pseudo_labels, skew
from regraft.tasks.whole_image.task import Calibration, ClassWeight, CVScore, ImageOutputs, ImageTask

_UNEQUAL = 2  # classes are unequal if the largest has this many times the images of the smallest
_SHARPENING = 2.0  # of the logits that become pseudo-labels
_PSEUDO_LABEL_WEIGHT = 0.5  # of a certain one; a true label has weight 1
_LEAST_DOUBT = 0.25  # the probability of being wrong from which a label is worth a look
_CALIBRATION_IMAGES = 5000
_CALIBRATION_VALUES = 5_000_000


@dataclass(frozen=True, slots=True)
class Prediction:
    """A classifier's answer for one image. An image that cannot be read has an `error`, and nothing else.

    `confidence` is the probability of `label`. `unfamiliar` says that the image is unlike the training images.
    """

    file: str
    label: str | None = None
    confidence: float | None = None
    unfamiliar: bool | None = None
    error: str | None = None


@dataclass(frozen=True)
class Scores(TaskScores):
    """A classifier's metrics. Accuracies run from 0 to 1, and intervals are at 95%.

    `balanced_accuracy` is the mean of the classes' own accuracies. `loss` is the cross-entropy over the images whose
    class the model knows.
    """

    accuracy: float
    interval: tuple[float, float]
    balanced_accuracy: float
    loss: float
    per_class: dict[str, dict[str, Any]]  # images, accuracy and precision; None where there is nothing to count
    unknown_classes: tuple[str, ...] = ()  # their images count as wrong
    skipped: tuple[dict[str, str], ...] = ()  # the file and the reason of each
    balanced_interval: tuple[float, float] | None = None  # models of format 1 did not store it

    def __str__(self) -> str:
        return self._with_interval(self.accuracy, self.interval)

    @property
    def has_unequal_classes(self) -> bool:
        sizes = [own["images"] for own in self.per_class.values() if own["images"]]
        return max(sizes) >= _UNEQUAL * min(sizes)

    def figures(self) -> list[tuple[str, str]]:
        plain = ("accuracy", str(self))
        balanced = ("balanced accuracy", self._with_interval(self.balanced_accuracy, self.balanced_interval))
        return [*([balanced, plain] if self.has_unequal_classes else [plain, balanced]), ("loss", f"{self.loss:.3f}")]

    def summary(self, split: str = "") -> list[str]:
        lines = super().summary(split)
        if self.has_unequal_classes:
            lines[0] += ". The classes differ in size, and this figure counts each alike."
        return lines[: 1 + self.has_unequal_classes] if split else lines

    def caveats(self) -> list[str]:
        scored = {name: own for name, own in self.per_class.items() if own["images"]}
        missed = [
            f"{name} ({round(own['accuracy'] * own['images']):,} of {own['images']:,} found)"
            for name, own in sorted(scored.items(), key=lambda item: item[1]["accuracy"])
            if own["accuracy"] < 0.5
        ]
        caveats = [f"The model mostly misses: {some(missed, 50)}. Label more of these."] if missed else []
        commonest = max(scored, key=lambda name: scored[name]["images"])
        share = scored[commonest]["images"] / self.images
        if len(scored) > 1 and share >= self.interval[0]:
            caveats.append(
                f"Always giving the commonest answer, '{commonest}', would get {share:.1%} right, "
                f"which is {'as good or better' if share >= self.accuracy else 'about as good'}."
            )
        return caveats

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        return ("class", "images", "accuracy", "precision"), [
            (name, own["images"], percent(own["accuracy"]), percent(own["precision"]))
            for name, own in self.per_class.items()
        ]

    def _with_interval(self, share: float, interval: tuple[float, float] | None) -> str:
        span = f"95% interval {interval[0]:.1%} to {interval[1]:.1%}, " if interval else ""
        return f"{share:.1%} ({span}{self.images:,} images)"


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


class Classification(ImageTask):
    name = "classification"
    model_kind = "classifier"
    labels = ClassLabels()
    scores_type: ClassVar[type[Scores]] = Scores
    row_type = Prediction
    output_names: ClassVar[tuple[str, ...]] = ("probabilities",)
    likeliest_of = "probabilities"
    metric_name = "accuracy"
    metric_of_interval: ClassVar = {"interval": "accuracy", "balanced_interval": "balanced_accuracy"}
    learns_from_unlabelled = True
    # An image's weight falls with the root of its class's size. That goes half way to equal classes: a rare class is
    # found more often, at little cost to plain accuracy.
    _power = -0.5
    _chosen_weights: Mapping[str, float] = MappingProxyType({})

    def as_classes(self, images: ImageSet) -> ImageSet:
        return images

    def targets(self, images: ImageSet) -> Tensor:
        """Return one-hot rows, in bytes because there may be thousands of classes."""
        labels = images.labels_among(self.classes)
        known = np.flatnonzero(labels != UNLABELLED)
        targets = torch.zeros(len(images), len(self.classes), dtype=torch.uint8)
        targets[known, labels[known]] = 1
        return targets

    def with_alarm(self, settings: FitSettings) -> ImageTask:
        if not (settings.recall or settings.false_alarms):
            raise RegraftError("--normal alone changes nothing. Add --recall, --false-alarms or --task anomaly.")
        normal = normal_class(self.classes, settings.normal)
        return _thresholded(
            self.classes, Alarm(normal=normal, recall=settings.recall, false_alarms=settings.false_alarms)
        )

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Any:
        task = super().from_json(config)
        return _thresholded(task.classes, Alarm(**config["alarm"])) if "alarm" in config else task

    def answer_of(self, outputs: ImageOutputs) -> np.ndarray:
        """Return the place of each image's answer among the classes."""
        return outputs[str(self.likeliest_of)].argmax(axis=-1)

    def agreement(self, first: ImageOutputs, second: ImageOutputs) -> np.ndarray:
        return self.answer_of(first) == self.answer_of(second)

    def weigh_classes(self, class_weight: ClassWeight) -> None:
        if isinstance(class_weight, str):
            self._power = look_up("class_weight", class_weight, {"balanced": -1.0})
            return
        weights = {label_text(cell_text(name)): weight for name, weight in class_weight.items()}
        for name, weight in weights.items():
            look_up("class in class_weight called", name, dict.fromkeys(self.classes))
            if not (isinstance(weight, numbers.Real) and 0 < weight < math.inf):
                raise RegraftError(f"class_weight gives '{name}' the weight {weight!r}. Make it a number above 0.")
        self._power, self._chosen_weights = 0.0, weights

    def label_weights(self, images: ImageSet) -> Tensor:
        chosen = np.array([self._chosen_weights.get(name, 1.0) for name in images.classes], float)
        return _normalised(chosen * _class_sizes(images) ** self._power, images)

    def warn_of_unvalidated(self, images: ImageSet, validated: np.ndarray) -> None:
        if lone := [images.classes[label] for label in np.unique(images.labels[~validated])]:
            warn(f"Only one distinct image or group shows each of: {some(lone)}. They are trained on, but unvalidated.")

    def loss(self, images: ImageSet) -> nn.Module:
        return nn.CrossEntropyLoss(reduction="none")

    def metric(self, scores: Tensor, targets: Tensor, groups: np.ndarray) -> tuple[float, tuple[float, float]]:
        accuracy = int(targets.gather(1, scores.argmax(dim=1, keepdim=True)).sum()) / len(scores)
        return accuracy, wilson_interval(accuracy, effective_count(groups))

    def new_calibration(self) -> Calibration:
        return TemperatureScaling()

    def has_room_to_gain(self, score: CVScore) -> bool:
        return score.value is not None and score.value < 0.9

    def pseudo_labels(self, scores: Tensor, calibration: Calibration, labelled: Tensor) -> tuple[Tensor, Tensor]:
        logits = _SHARPENING * calibration.get_buffer("logit_factor") * scores
        shares = labelled.sum(dim=0) / len(labelled)
        targets = balanced_pseudo_labels(logits, shares)
        # A skewed pool would teach its own shares, which costs more than its images bring.
        trust = 1 / max(1.0, skew(logits, shares)) ** 2
        return targets, trust * _PSEUDO_LABEL_WEIGHT * targets.amax(dim=1) ** 2

    def review_weights(self, images: ImageSet) -> Tensor:
        return _normalised(1 / _class_sizes(images), images)  # so that a label is not doubted for being rare

    def doubts(self, scores: Tensor, targets: Tensor) -> list[tuple[int, str]]:
        labels, likelier = targets.argmax(dim=1), scores.argmax(dim=1)
        chances = mislabel_probabilities(scores, labels)
        is_doubted = (chances > _LEAST_DOUBT) & (likelier != labels)
        # If half of a class is contradicted, the class is hard to learn, and its labels are not to blame.
        sizes, doubted = labels.bincount(), labels.bincount(is_doubted.float())
        is_doubted &= (2 * doubted < sizes)[labels]
        worst_first = chances.argsort(descending=True, stable=True)
        return [(row, self.classes[likelier[row]]) for row in worst_first[is_doubted[worst_first]].tolist()]

    def answers(self, row: Prediction) -> list[str]:
        return [] if row.label is None else [row.label]

    def row(self, file: str, outputs: dict[str, Any]) -> Prediction:
        best = int(self.answer_of(outputs))
        return Prediction(file, self.classes[best], float(outputs["probabilities"][best]), bool(outputs["unfamiliar"]))

    def metrics(self, labelled: ImageSet, outputs: ImageOutputs, groups: np.ndarray) -> Scores:
        unknown = tuple(sorted({str(name) for name in labelled.class_names()} - set(self.classes)))
        if unknown:
            warn(f"The model does not know the classes {some(unknown)}. Their images count as wrong.")
        names, probabilities = (*self.classes, *unknown), outputs["probabilities"]
        labels, answers = labelled.labels_among(names), self.answer_of(outputs)
        sizes, answered, right = (
            np.bincount(each, minlength=len(names)) for each in (labels, answers, labels[labels == answers])
        )
        known = np.flatnonzero(labels < len(self.classes))
        of_label = probabilities[known, labels[known]].clip(min=np.finfo(np.float32).tiny)

        accuracy, present = float(right.sum() / len(labels)), np.flatnonzero(sizes)
        balanced_accuracy = float((right[present] / sizes[present]).mean())
        # The mean of K accuracies varies as much as one that was measured on K² / Σ (1 / n_k) images.
        groups_by_class = np.split(groups[np.argsort(labels, kind="stable")], np.cumsum(sizes[present])[:-1])
        balanced_count = len(present) ** 2 / sum(1 / effective_count(own) for own in groups_by_class)
        return Scores(
            images=len(labels),
            accuracy=accuracy,
            interval=wilson_interval(accuracy, effective_count(groups)),
            balanced_accuracy=balanced_accuracy,
            balanced_interval=wilson_interval(balanced_accuracy, balanced_count),
            loss=float(-np.log(of_label.astype(float)).mean()),
            per_class={
                name: {
                    "images": int(sizes[label]),
                    "accuracy": float(right[label] / sizes[label]) if sizes[label] else None,
                    "precision": float(right[label] / answered[label]) if answered[label] else None,
                }
                for label, name in enumerate(names)
            },
            unknown_classes=unknown,
            skipped=tuple(skip._asdict() for skip in labelled.skipped),
        )


def _thresholded(classes: tuple[str, ...], alarm: Alarm) -> ImageTask:
    from regraft.tasks.whole_image.thresholded import ThresholdedClassification  # it builds on this module

    return ThresholdedClassification(classes, alarm)


def _class_sizes(images: ImageSet) -> np.ndarray:
    return np.bincount(images.labels, minlength=len(images.classes)).clip(min=1)


def _normalised(class_weights: np.ndarray, images: ImageSet) -> Tensor:
    """Return the weights, scaled so that they average 1 over the images."""
    return torch.from_numpy(class_weights / class_weights[images.labels].mean()).float()
