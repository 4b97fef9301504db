"""How good a set of predictions is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

_Z_95 = 1.959964


@dataclass(frozen=True)
class Scores:
    """Accuracies run from 0 to 1. `loss` is the cross-entropy over the images whose class the model knows."""

    images: int
    accuracy: float
    interval: tuple[float, float]  # 95%, for `accuracy`
    balanced_accuracy: float
    loss: float
    per_class: dict[str, dict[str, Any]]  # images, accuracy and precision; None where there is nothing to count
    unknown_classes: tuple[str, ...] = ()  # their images count as wrong
    skipped: tuple[dict[str, str], ...] = ()  # file and reason

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Scores":
        tuples: dict[str, Any] = {name: tuple(stored[name]) for name in ("interval", "unknown_classes", "skipped")}
        return cls(**stored | tuples)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.accuracy:.1%} (95% interval {low:.1%} to {high:.1%}, {self.images:,} images)"


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    centre = (right + _Z_95**2 / 2) / (total + _Z_95**2)
    half = _Z_95 * (right * (total - right) / total + _Z_95**2 / 4) ** 0.5 / (total + _Z_95**2)
    return (centre - half if right else 0.0), (centre + half if right < total else 1.0)


def score(truth: Sequence[str], guesses: np.ndarray, losses: np.ndarray, classes: Sequence[str]) -> Scores:
    """`guesses` index `classes`, and `truth` may name others. `losses` is NaN for those."""
    unknown = tuple(dict.fromkeys(sorted(set(truth) - set(classes))))
    index = {name: i for i, name in enumerate((*classes, *unknown))}
    labels = np.array([index[name] for name in truth])
    images, guessed, right = (
        np.bincount(x, minlength=len(index)) for x in (labels, guesses, labels[labels == guesses])
    )
    per_class = {
        name: {
            "images": int(images[i]),
            "accuracy": float(right[i] / images[i]) if images[i] else None,
            "precision": float(right[i] / guessed[i]) if guessed[i] else None,
        }
        for name, i in index.items()
    }
    return Scores(
        images=len(labels),
        accuracy=float(right.sum() / len(labels)),
        interval=wilson_interval(int(right.sum()), len(labels)),
        balanced_accuracy=float((right[images > 0] / images[images > 0]).mean()),
        loss=float(np.nanmean(losses)),
        per_class=per_class,
        unknown_classes=unknown,
    )


def calibrating_factor(logits: Tensor, labels: Tensor) -> float:
    """The multiple of held-out logits that makes their softmax as sure as it is right.

    The targets are softened as in Platt's method, so that a few images, all right, do not yield certainty.
    """
    logits, labels = logits[:: len(logits) // 5000 + 1].double(), labels[:: len(labels) // 5000 + 1]
    spread = float(logits.std(dim=1).mean()) or 1.0

    def loss(log_factor: float) -> float:
        return float(
            F.cross_entropy(logits * np.exp(log_factor) / spread, labels, label_smoothing=1 / (len(labels) + 2))
        )

    with torch.no_grad():
        return float(np.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x) / spread)
