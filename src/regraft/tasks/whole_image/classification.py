"""Classification: each image has exactly one of the classes."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.errors import RegraftError, look_up, some
from regraft.core.progress import warn
from regraft.core.settings import FitSettings
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.tables.label_cells import cell_text, label_text
from regraft.tasks.alarm import Alarm
from regraft.tasks.statistics.intervals import effective_count, wilson_interval
from regraft.tasks.task import Outputs, images_needed, images_of
from regraft.tasks.whole_image.class_calibration import TemperatureScaling, ThresholdedSoftmax
from regraft.tasks.whole_image.class_scores import Scores, ThresholdedScores
from regraft.tasks.whole_image.entry import CLASSIFICATION
from regraft.tasks.whole_image.label_noise import mislabel_probabilities
from regraft.tasks.whole_image.pseudo_labels import balanced_pseudo_labels, skew
from regraft.tasks.whole_image.task import Calibration, ClassWeight, ImageTask

_SHARPENING = 2.0  # of the logits that become pseudo-labels
_PSEUDO_LABEL_WEIGHT = 0.5  # of a certain one; a true label has weight 1
_LEAST_DOUBT = 0.25  # the probability of being wrong from which a label is worth a look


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


class Classification(ImageTask):
    entry = CLASSIFICATION
    row_type = Prediction
    is_single_label = True
    metric_name = "accuracy"
    metric_of_interval: ClassVar = {"interval": "accuracy", "balanced_interval": "balanced_accuracy"}
    label_from: str

    def __init__(
        self, classes: tuple[str, ...], alarm: Alarm | None = None, class_weight: ClassWeight | None = None
    ) -> None:
        """With an `alarm`, a threshold stands between the normal class and all others."""
        super().__init__(classes)
        self.alarm, self.class_weight = alarm, class_weight
        self.scores_type = ThresholdedScores if alarm else Scores
        self.output_names = ("probabilities", "allowed", "log_odds") if alarm else ("probabilities",)
        self.label_from = "allowed" if alarm else "probabilities"
        self._power, self._chosen_weights = _weighting(class_weight, classes)

    @classmethod
    def of(cls, train: ImageSet, settings: FitSettings, class_weight: ClassWeight | None = None) -> Self:
        classes = cls.entry.classes(train, settings)
        return cls(classes, Alarm.asked(classes, settings), class_weight)

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        return cls(tuple(map(str, config["classes"])), Alarm(**config["alarm"]) if "alarm" in config else None)

    def as_classes(self, images: ImageSet) -> ImageSet:
        return images

    def targets(self, images: ImageSet) -> Tensor:
        """Return one-hot rows, in bytes because there may be thousands of classes."""
        labels = images.labels_among(self.classes)
        known = np.flatnonzero(labels != UNLABELLED)
        targets = torch.zeros(len(images), len(self.classes), dtype=torch.uint8)
        targets[known, labels[known]] = 1
        return targets

    def is_defect(self, images: ImageSet) -> np.ndarray:
        assert self.alarm is not None
        return images.labels_among(self.classes) != self.classes.index(self.alarm.normal)

    def answer_of(self, outputs: Outputs) -> np.ndarray:
        """Return the place of each image's answer among the classes."""
        return outputs[self.label_from].argmax(axis=-1)

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        return self.answer_of(first) == self.answer_of(second)

    def label_weights(self, images: ImageSet) -> Tensor:
        chosen = np.array([self._chosen_weights.get(name, 1.0) for name in images.classes], float)
        return _normalised(chosen * _class_sizes(images) ** self._power, images)

    def loss(self, images: ImageSet) -> nn.Module:
        return nn.CrossEntropyLoss(reduction="none")

    def metric(self, scores: Tensor, targets: Tensor, groups: np.ndarray) -> tuple[float, tuple[float, float]]:
        accuracy = int(targets.gather(1, scores.argmax(dim=1, keepdim=True)).sum()) / len(scores)
        return accuracy, wilson_interval(accuracy, effective_count(groups))

    def new_calibration(self) -> Calibration:
        return ThresholdedSoftmax(self.alarm, self.classes) if self.alarm else TemperatureScaling()

    def pseudo_labels(self, scores: Tensor, calibration: Calibration, labelled: Tensor) -> tuple[Tensor, Tensor]:
        """Return targets and sample weights for unlabelled images, given their scores and the labels' targets."""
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

    def row(self, file: str, outputs: dict[str, Any]) -> Prediction:
        best = int(self.answer_of(outputs))
        return Prediction(file, self.classes[best], float(outputs["probabilities"][best]), bool(outputs["unfamiliar"]))

    def metrics(self, labelled: ImageSet, outputs: Outputs, groups: np.ndarray) -> Scores:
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
        scores = Scores(
            images=len(labels),
            images_needed=images_needed(groups, ((images_of(names[label]), labels == label) for label in present)),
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
        if not self.alarm:
            return scores
        is_defect, is_flagged = self.is_defect(labelled), answers != self.classes.index(self.alarm.normal)
        recall, false_alarms = (float(is_flagged[own].mean()) if own.any() else None for own in (is_defect, ~is_defect))
        needed = scores.images_needed | images_needed(groups, [("defect", is_defect), ("normal image", ~is_defect)])
        scores = replace(scores, images_needed=needed)
        return ThresholdedScores(**vars(scores), recall=recall, false_alarms=false_alarms)


def _weighting(class_weight: ClassWeight | None, classes: Sequence[str]) -> tuple[float, dict[str, float]]:
    """Return the power of its class's size that an image is weighed by, and any weights that the user has chosen."""
    if class_weight is None:
        return -0.5, {}  # half way to equal classes: a rare one is found more often, at little cost to plain accuracy
    if isinstance(class_weight, str):
        return look_up("class_weight", class_weight, {"balanced": -1.0}), {}
    weights = {label_text(cell_text(name)): weight for name, weight in class_weight.items()}
    for name, weight in weights.items():
        look_up("class in class_weight called", name, dict.fromkeys(classes))
        if not (isinstance(weight, numbers.Real) and 0 < weight < math.inf):
            raise RegraftError(f"class_weight gives '{name}' the weight {weight!r}. Make it a number above 0.")
    return 0.0, weights


def _class_sizes(images: ImageSet) -> np.ndarray:
    return np.bincount(images.labels, minlength=len(images.classes)).clip(min=1)


def _normalised(class_weights: np.ndarray, images: ImageSet) -> Tensor:
    """Return the weights, scaled so that they average 1 over the images."""
    return torch.from_numpy(class_weights / class_weights[images.labels].mean()).float()
