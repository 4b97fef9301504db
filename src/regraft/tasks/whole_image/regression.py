"""Regression: each image has a number, such as a count or a severity, which is predicted with a 90% interval."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.csv_output import Cell
from regraft.core.keywords import ClassWeight
from regraft.core.settings import FitSettings
from regraft.core.text import counted, percent, significant
from regraft.data.image_set import ImageSet
from regraft.tasks.statistics.intervals import mean_interval
from regraft.tasks.task import Figure, Outputs, TaskScores, images_needed, images_of, with_interval
from regraft.tasks.whole_image.entry import REGRESSION
from regraft.tasks.whole_image.task import Calibration, ImageTask, TargetLoss

Transform = Literal["none", "sqrt", "log"]
COVERAGE = 0.9
_BANDS = 5  # of values, as strata
_LEAST_A_BAND = 4
_NARROWEST = 0.3  # of the mean error: no interval is built on less, however the errors fall with the value
_KNOTS = (0.1, 0.5, 0.9)  # quantiles of the scores
_PRIOR_SIZES = (0.85, 1.0, 1.15)  # of the errors at the knots, over their mean: they mostly grow with the value
_PRIOR_IMAGES = 8  # that this prior is worth at each knot
_CHANCE_R2_TIMES_IMAGES = 4  # unrelated values correlate by less than 2 / √n, 19 times in 20
_LEAST_DOUBT = 2.5  # half-widths of the interval, from which a label is worth a look


@dataclass(frozen=True, slots=True)
class NumberPrediction:
    """A model's estimate for one image. The true value lies from `low` to `high` nine times in ten.

    An image that cannot be read has only an `error`.
    """

    file: str
    value: float | None = None
    low: float | None = None
    high: float | None = None
    unfamiliar: bool | None = None
    error: str | None = None


@dataclass(frozen=True)
class NumberScores(TaskScores):
    """A regressor's metrics. Errors are in the units of the labels, and the 95% `interval` is for the mean error.

    `r2` is the share of the values' variance that the model explains, and `coverage` the share of them that lie inside
    their predicted interval. `baseline_error` is that of always answering with the mean of the training labels.
    """

    mean_absolute_error: float
    r2: float
    coverage: float
    interval: tuple[float, float]
    baseline_error: float
    by_value: dict[str, dict[str, Any]]  # for each band of true values: images, mean_absolute_error and coverage
    skipped: tuple[dict[str, str], ...] = ()  # the file and the reason of each

    def __str__(self) -> str:
        return f"mean absolute error {self.figures()[0][1]}"

    def all_figures(self) -> list[Figure]:
        error = with_interval(significant, self.mean_absolute_error, self.interval, counted(self.images, "image"))
        return [
            Figure("mean absolute error", error),
            Figure("share of the variation explained (R²)", percent(self.r2)),
            Figure(f"true values inside the {COVERAGE:.0%} interval", percent(self.coverage)),
        ]

    def loss_against(self, reference: Self) -> float:
        return (self.mean_absolute_error - reference.mean_absolute_error) / max(reference.mean_absolute_error, 1e-12)

    def all_caveats(self) -> list[str]:
        # On skewed values the median beats the mean by absolute error, so R² must be beyond chance too.
        if self.interval[1] < self.baseline_error and self.r2 > _CHANCE_R2_TIMES_IMAGES / self.images:
            return []
        return [
            "The model is no better than the mean, as far as these images can tell: always giving the labels' mean "
            f"would be off by {significant(self.baseline_error)}. Label more images, or check that they show the value."
        ]

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        bands = {band: own | {"error": significant(own["mean_absolute_error"])} for band, own in self.by_value.items()}
        return ("true value", "images", "mean absolute error", "inside the interval"), [
            (band, *self.cells(band, own, "error", "coverage")) for band, own in bands.items()
        ]


@dataclass(frozen=True)
class Encoding:
    """How a value becomes the head's target: by a transform that evens out skewed values, and then standardised."""

    transform: Transform
    shift: float  # that is added before the logarithm, so that 0 has one
    mean: float
    spread: float
    is_non_negative: bool  # if no label is negative, no prediction is

    @classmethod
    def of(cls, values: Tensor, transform: Transform) -> Self:
        shift = float(values[values > 0].median()) / 4 if transform == "log" else 0.0
        unscaled = cls(transform, shift, 0.0, 1.0, bool(values.min() >= 0))
        spread, mean = torch.std_mean(unscaled.encode(values), correction=0)
        return replace(unscaled, mean=float(mean), spread=float(spread))

    def encode(self, values: Tensor) -> Tensor:
        if self.transform != "none":
            values = (
                values.clamp(min=0).sqrt() if self.transform == "sqrt" else (values.clamp(min=0) + self.shift).log()
            )
        return (values - self.mean) / self.spread

    def decode(self, targets: Tensor) -> Tensor:
        values = targets * self.spread + self.mean
        if self.transform != "none":
            values = values.clamp(min=0).square() if self.transform == "sqrt" else values.exp() - self.shift
        return values.clamp(min=0) if self.is_non_negative else values


class ConformalInterval(Calibration):
    """The value in the labels' units, and an interval whose width follows the out-of-fold errors.

    The errors' size is a line through three knots, for low, middle and high scores. The half-width is that size, times
    the factor under which nine in ten errors lie (conformal prediction with normalised residuals).
    """

    knots: Tensor
    half_widths: Tensor  # at the knots
    line: Tensor  # an intercept, a slope and a least value: all that models of formats 1 to 3 have

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        self.encoding = encoding
        self.register_buffer("knots", torch.zeros(3))
        self.register_buffer("half_widths", torch.zeros(3))
        # Without held-out images, the interval is as wide as that of the labels themselves.
        self.register_buffer("line", torch.tensor([1.645, 0.0, 0.0]))
        self.register_load_state_dict_pre_hook(_add_missing_knots)

    def fit(self, scores: Tensor, targets: Tensor) -> None:
        scores, count = scores.detach()[:, 0].float(), len(scores)
        errors, self.knots = (scores - targets[:, 0]).abs() + 1e-6, scores.quantile(torch.tensor(_KNOTS))
        basis, prior = self._basis(scores), errors.mean() * torch.tensor(_PRIOR_SIZES)
        least = _NARROWEST * errors.mean()
        solver = torch.linalg.solve(basis.T @ basis + _PRIOR_IMAGES * torch.eye(3), basis.T)
        sizes = prior + solver @ (errors - basis @ prior)
        # Each error is measured against the size that the other images give, as a new image's would be.
        left_out = errors - (errors - basis @ sizes) / (1 - (basis * solver.T).sum(dim=1))
        factor = (errors / left_out.maximum(least)).kthvalue(min(count, math.ceil((count + 1) * COVERAGE))).values
        # These images have also chosen the encoding, the stages' weights and the penalty, so new ones err by more.
        factor *= 1.03 + 0.2 / math.sqrt(count)
        self.half_widths, self.line = factor * sizes.maximum(least), torch.zeros(3)

    def _basis(self, scores: Tensor) -> Tensor:
        """Return the share of each knot in the half-width at each score, as (images, 3)."""
        low, middle, high = self.knots.unbind()
        below = ((middle - scores) / (middle - low + 1e-6)).clamp(0, 1)
        above = ((scores - middle) / (high - middle + 1e-6)).clamp(0, 1)
        return torch.stack([below, 1 - below - above, above], dim=1)

    def half_width(self, scores: Tensor) -> Tensor:
        line = torch.maximum(self.line[0] + self.line[1] * scores, self.line[2])
        return line + (self._basis(scores) * self.half_widths).sum(dim=1)

    def forward(self, scores: Tensor) -> dict[str, Tensor]:
        centre, decode = scores[:, 0], self.encoding.decode
        half = self.half_width(centre)
        return {"value": decode(centre), "low": decode(centre - half), "high": decode(centre + half)}


def _add_missing_knots(module: nn.Module, weights: dict[str, Tensor], prefix: str, *others: object) -> None:
    for name in ("knots", "half_widths"):
        weights.setdefault(prefix + name, torch.zeros(3))


class Regression(ImageTask):
    entry = REGRESSION
    scores_type = NumberScores
    row_type = NumberPrediction
    output_names = ("value", "low", "high")
    metric_name = "mean absolute error"
    metric_of_interval: ClassVar = {"interval": "mean_absolute_error"}
    metric_is_share = False

    def __init__(self, encoding: Encoding, label_mean: float) -> None:
        super().__init__(())
        self.encoding = encoding
        self.label_mean = label_mean

    @classmethod
    def of(cls, train: ImageSet, settings: FitSettings, class_weight: ClassWeight | None = None) -> Self:
        values = _values(train)
        return cls(Encoding.of(values, "none"), float(values.mean()))

    def as_classes(self, images: ImageSet) -> ImageSet:
        """Return each image under the band of values that it lies in. The bands hold about as many images each."""
        values = _values(images).numpy()
        count = int(np.clip(len(values) // _LEAST_A_BAND, 1, _BANDS))
        bands = np.searchsorted(np.quantile(values, np.arange(1, count) / count, method="lower"), values)
        if (bands == bands.max()).sum() == 1 and bands.any():  # one image alone could not be validated
            bands[bands.argmax()] = np.sort(bands)[-2]
        present, labels = np.unique(bands, return_inverse=True)
        spans = (
            (significant(values[bands == band].min()), significant(values[bands == band].max())) for band in present
        )
        return replace(
            images, labels=labels, classes=tuple(low if low == high else f"{low} to {high}" for low, high in spans)
        )

    def label_value(self, cell: str) -> float:
        return float(cell)

    @property
    def subject(self) -> str:
        return "one number"

    @property
    def output_labels(self) -> tuple[str, ...]:
        return ("a higher value",)

    def encodings(self, images: ImageSet) -> list[ImageTask]:
        values = _values(images)  # without the rows whose images could not be read, such as a spreadsheet's total
        transforms: Sequence[Transform] = ("none", "sqrt", "log") if values.min() >= 0 else ("none",)
        if values.min() == values.max():
            return [self]
        return [Regression(Encoding.of(values, transform), float(values.mean())) for transform in transforms]

    def targets(self, images: ImageSet) -> Tensor:
        return self.encoding.encode(_values(images)).float()[:, None]

    def loss(self, images: ImageSet) -> nn.Module:
        values = torch.tensor(list(map(float, images.classes)), dtype=torch.float64)
        return TargetLoss(self.encoding.encode(values)[:, None], F.huber_loss)

    def metric(self, scores: Tensor, targets: Tensor, groups: np.ndarray) -> tuple[float, tuple[float, float]]:
        errors = (self.encoding.decode(scores.double()) - self.encoding.decode(targets.double())).abs()[:, 0].numpy()
        return float(errors.mean()), _error_interval(errors, groups)

    def new_calibration(self) -> ConformalInterval:
        return ConformalInterval(self.encoding)

    def soft_targets(self, outputs: Outputs) -> Tensor:
        return self.encoding.encode(torch.from_numpy(outputs["value"]))[:, None]

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        """Two values count as one answer if they differ by at most a quarter of the width of the first's interval."""
        return abs(first["value"] - second["value"]) <= (first["high"] - first["low"]) / 4

    def doubts(self, scores: Tensor, targets: Tensor) -> list[tuple[int, str]]:
        calibration = self.new_calibration()
        calibration.fit(scores, targets)
        distances, values = (
            (scores - targets)[:, 0].abs() / calibration.half_width(scores[:, 0]),
            calibration(scores)["value"],
        )
        rows = distances.argsort(descending=True)[: int((distances > _LEAST_DOUBT).sum())].tolist()
        return [(row, significant(float(values[row]))) for row in rows]

    def row(self, file: str, outputs: dict[str, Any]) -> NumberPrediction:
        value, low, high = (float(outputs[name]) for name in self.output_names)
        return NumberPrediction(file, value, low, high, bool(outputs["unfamiliar"]))

    def cell(self, value: Any) -> Cell:
        return significant(value, 7) if isinstance(value, float) else value

    def metrics(self, labelled: ImageSet, outputs: Outputs, groups: np.ndarray) -> NumberScores:
        from sklearn.metrics import r2_score  # slow to import, and predicting does without

        truth, bands = _values(labelled).numpy(), self.as_classes(labelled)
        errors, is_inside = abs(outputs["value"] - truth), (outputs["low"] <= truth) & (truth <= outputs["high"])
        is_in = {name: bands.labels == band for band, name in enumerate(bands.classes)}
        return NumberScores(
            images=len(truth),
            images_needed=images_needed(groups, ((images_of(name), own) for name, own in is_in.items())),
            mean_absolute_error=float(errors.mean()),
            r2=float(r2_score(truth, outputs["value"])) if len(truth) > 1 else 0.0,
            coverage=float(is_inside.mean()),
            interval=_error_interval(errors, groups),
            baseline_error=float(abs(truth - self.label_mean).mean()),
            by_value={
                name: {
                    "images": int(own.sum()),
                    "mean_absolute_error": float(errors[own].mean()),
                    "coverage": float(is_inside[own].mean()),
                }
                for name, own in is_in.items()
            },
            skipped=tuple(skip._asdict() for skip in labelled.skipped),
        )

    def to_json(self) -> dict[str, Any]:
        return {"classes": self.classes, "encoding": asdict(self.encoding), "label_mean": self.label_mean}

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        stored = config["encoding"]
        if stored["transform"] not in ("none", "sqrt", "log"):
            raise ValueError(f"there is no transform {stored['transform']!r}")
        numbers = {name: float(stored[name]) for name in ("shift", "mean", "spread")}
        return cls(Encoding(**stored | numbers), float(config["label_mean"]))


def _values(images: ImageSet) -> Tensor:
    return torch.tensor(list(map(float, images.classes)), dtype=torch.float64)[images.labels]


def _error_interval(errors: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    low, high = mean_interval(errors, groups)
    return max(0.0, low), high
