"""Multi-label classification: each image has any number of the tags, also none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.csv_output import Cell
from regraft.core.errors import some
from regraft.core.progress import warn
from regraft.core.text import counted, percent
from regraft.data.image_set import ImageSet
from regraft.data.tables.label_cells import listed_tags, written_tags
from regraft.tasks.statistics.intervals import effective_count, wilson_interval
from regraft.tasks.task import Figure, Outputs, TaskScores, images_needed, images_of, parts_of_mean, with_interval
from regraft.tasks.whole_image.entry import MULTILABEL
from regraft.tasks.whole_image.tag_labels import tag_counts
from regraft.tasks.whole_image.task import Calibration, ImageTask, TargetLoss, mostly_missed
from regraft.tasks.whole_image.thresholds import best_f1, shared_logistic_fit

_IMAGES_FOR_OWN_THRESHOLD = 30  # a tag with this many gets a threshold half way from the common one to its own
_LEAST_A_STRATUM = 4
_LEAST_DOUBT = 0.97  # the probability against a tag from which its label is worth a look


@dataclass(frozen=True, slots=True)
class TagPrediction:
    """The tags that a model gives one image, which may be none. An image that cannot be read has only an `error`."""

    file: str
    labels: list[str] | None = None
    unfamiliar: bool | None = None
    error: str | None = None


@dataclass(frozen=True)
class TagScores(TaskScores):
    """A tagger's metrics, from 0 to 1.

    `mean_average_precision` says how well each tag's images are ranked above the others, whatever the threshold; the
    95% `interval` is for it. `micro_f1` scores the tags that are given over all images, and `macro_f1` is the mean of
    each tag's own F1. The means leave out tags that no image has.
    """

    mean_average_precision: float
    micro_f1: float
    macro_f1: float
    interval: tuple[float, float]
    per_class: dict[str, dict[str, Any]]  # images, precision, recall, f1 and average_precision; None if undefined
    unknown_classes: tuple[str, ...] = ()  # they count as never found
    skipped: tuple[dict[str, str], ...] = ()  # the file and the reason of each

    def __str__(self) -> str:
        return f"mean average precision {self.figures()[0][1]}, micro-F1 {self.figures()[1][1]}"

    def all_figures(self) -> list[Figure]:
        ranking = with_interval(percent, self.mean_average_precision, self.interval, counted(self.images, "image"))
        return [
            Figure("mean average precision", ranking, parts_of_mean(self.per_class)),
            Figure("F1 over all tags (micro-F1)", percent(self.micro_f1)),
            Figure("F1 of the average tag (macro-F1)", percent(self.macro_f1), parts_of_mean(self.per_class)),
        ]

    def all_caveats(self) -> list[str]:
        return mostly_missed(self.per_class, "recall")

    def loss_against(self, reference: Self) -> float:
        return reference.mean_average_precision - self.mean_average_precision

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        figures = ("precision", "recall", "f1", "average_precision")
        return ("tag", "images", *figures), [
            (name, *self.cells(name, own, *figures)) for name, own in self.per_class.items()
        ]


class TagCalibration(Calibration):
    """Platt scaling and a threshold for each tag. Both are drawn towards common values, the more so for a rare tag."""

    slopes: Tensor
    intercepts: Tensor
    thresholds: Tensor

    def __init__(self, tags: int) -> None:
        super().__init__()
        self.register_buffer("slopes", torch.ones(tags))
        self.register_buffer("intercepts", torch.zeros(tags))
        self.register_buffer("thresholds", torch.full((tags,), 0.5))

    def fit(self, scores: Tensor, targets: Tensor) -> None:
        self.slopes, self.intercepts = shared_logistic_fit(scores.detach(), targets)
        probabilities = self(scores.detach())["probabilities"]
        # For calibrated probabilities, the threshold with the highest F1 is half of that F1 (Lipton et al., 2014).
        # That varies far less from one sample to the next than the best threshold on the sample does.
        common = best_f1(probabilities.reshape(-1, 1), targets.reshape(-1, 1)) / 2
        counts = targets.sum(dim=0)
        own_share = counts / (counts + _IMAGES_FOR_OWN_THRESHOLD)
        self.thresholds = torch.lerp(common, best_f1(probabilities, targets) / 2, own_share).clamp(min=0.1)

    def forward(self, scores: Tensor) -> dict[str, Tensor]:
        probabilities = (scores * self.slopes + self.intercepts).sigmoid()
        return {"probabilities": probabilities, "present": probabilities > self.thresholds}


class Multilabel(ImageTask):
    entry = MULTILABEL
    scores_type = TagScores
    row_type = TagPrediction
    output_names = ("probabilities", "present")
    metric_name = "mean average precision"
    metric_of_interval: ClassVar = {"interval": "mean_average_precision"}
    reads_spreads = True

    def as_classes(self, images: ImageSet) -> ImageSet:
        """Return each image under its rarest tag. Tags that would then have very few images are lumped together."""
        targets = self.targets(images).numpy()
        rarest = np.where(targets, targets.sum(axis=0, dtype=np.int32), np.iinfo(np.int32).max).argmin(axis=1)
        rarest[~targets.any(axis=1)] = len(self.classes)
        sizes = np.bincount(rarest)
        if sizes[sizes < _LEAST_A_STRATUM].sum() > 1:
            rarest[sizes[rarest] < _LEAST_A_STRATUM] = len(self.classes) + 1
        else:  # one image alone could not be validated
            rarest[sizes[rarest] < _LEAST_A_STRATUM] = sizes.argmax()
        names = (*self.classes, "(no tag)", "(rare tags)")
        present, labels = np.unique(rarest, return_inverse=True)
        return replace(images, labels=labels, classes=tuple(names[place] for place in present))

    def label_value(self, cell: str) -> list[str]:
        return listed_tags(cell) or []

    @property
    def subject(self) -> str:
        return counted(len(self.classes), "tag")

    def targets(self, images: ImageSet) -> Tensor:
        return _indicators(images, self.classes)[images.labels]

    def loss(self, images: ImageSet) -> nn.Module:
        return TargetLoss(_indicators(images, self.classes), F.binary_cross_entropy_with_logits)

    def metric(self, scores: Tensor, targets: Tensor, groups: np.ndarray) -> tuple[float, tuple[float, float]]:
        return _mean_with_interval(_average_precisions(scores.numpy(), targets.numpy()), targets.numpy(), groups)

    def new_calibration(self) -> Calibration:
        return TagCalibration(len(self.classes))

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        return (first["present"] == second["present"]).all(axis=1)

    def doubts(self, scores: Tensor, targets: Tensor) -> list[tuple[int, str]]:
        calibration = self.new_calibration()
        calibration.fit(scores, targets)
        against = (calibration(scores)["probabilities"] - targets).abs()
        corrected, worst = (targets > 0) != (against > _LEAST_DOUBT), against.amax(dim=1)
        rows = worst.argsort(descending=True)[: int((worst > _LEAST_DOUBT).sum())].tolist()
        return [(row, ";".join(self._names(corrected[row].numpy()))) for row in rows]

    def row(self, file: str, outputs: dict[str, Any]) -> TagPrediction:
        return TagPrediction(file, self._names(outputs["present"]), bool(outputs["unfamiliar"]))

    def cell(self, value: Any) -> Cell:
        return written_tags(value, self.classes) if isinstance(value, list) else value

    def answers(self, row: TagPrediction) -> list[str]:
        return row.labels or []

    def metrics(self, labelled: ImageSet, outputs: Outputs, groups: np.ndarray) -> TagScores:
        unknown = tuple(tag for tag in tag_counts(labelled) if tag not in self.classes)
        if unknown:
            warn(f"The model does not know the tags {some(unknown)}. They count as never found.")
        names, padding = (*self.classes, *unknown), ((0, 0), (0, len(unknown)))
        truth = _indicators(labelled, names)[labelled.labels].numpy() > 0
        given = np.pad(outputs["present"], padding)
        average_precisions = _average_precisions(np.pad(outputs["probabilities"], padding), truth)
        mean, interval = _mean_with_interval(average_precisions, truth, groups)
        sizes, answered, right = truth.sum(axis=0), given.sum(axis=0), (truth & given).sum(axis=0)
        f1 = 2 * right / (sizes + answered).clip(min=1)
        return TagScores(
            images=len(truth),
            images_needed=images_needed(groups, zip(map(images_of, names), truth.T, strict=True)),
            mean_average_precision=mean,
            micro_f1=float(2 * right.sum() / max(1, sizes.sum() + answered.sum())),
            macro_f1=float(f1[sizes > 0].mean()) if sizes.any() else 0.0,
            interval=interval,
            per_class={
                name: {
                    "images": int(sizes[tag]),
                    "precision": float(right[tag] / answered[tag]) if answered[tag] else None,
                    "recall": float(right[tag] / sizes[tag]) if sizes[tag] else None,
                    "f1": float(f1[tag]) if sizes[tag] else None,
                    "average_precision": float(average_precisions[tag]) if sizes[tag] else None,
                }
                for tag, name in enumerate(names)
            },
            unknown_classes=unknown,
            skipped=tuple(skip._asdict() for skip in labelled.skipped),
        )

    def _names(self, present: np.ndarray) -> list[str]:
        return [self.classes[tag] for tag in np.flatnonzero(present)]


def _indicators(images: ImageSet, tags: Sequence[str]) -> Tensor:
    """Return which of the tags each distinct label holds, as (labels, tags) of 0 and 1."""
    places = {tag: place for place, tag in enumerate(tags)}
    indicators = torch.zeros(len(images.classes), len(tags), dtype=torch.uint8)
    for label, cell in enumerate(images.classes):
        indicators[label, [places[tag] for tag in listed_tags(cell) or () if tag in places]] = 1
    return indicators


def _average_precisions(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return each tag's average precision, or NaN for a tag that no image has."""
    from sklearn.metrics import average_precision_score  # slow to import, and predicting does without

    columns = zip(truth.T, scores.T, strict=True)
    return np.array([average_precision_score(own, ranked) if own.any() else np.nan for own, ranked in columns])


def _mean_with_interval(
    average_precisions: np.ndarray, truth: np.ndarray, groups: np.ndarray
) -> tuple[float, tuple[float, float]]:
    """An average precision varies about as a share of the tag's images does (Boyd et al., 2013)."""
    present = np.flatnonzero(truth.any(axis=0))
    if not len(present):
        return 0.0, (0.0, 1.0)
    count = len(present) ** 2 / sum(1 / effective_count(groups[truth[:, tag] > 0]) for tag in present)
    mean = float(average_precisions[present].mean())
    return mean, wilson_interval(mean, min(count, effective_count(groups)))
