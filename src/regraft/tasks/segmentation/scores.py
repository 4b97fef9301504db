"""The metrics of a segmenter. Pixels are counted for each image, so that every interval is over images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from regraft.core.text import counted, percent
from regraft.data.masks.mask_set import MOSTLY_LABELLED, NO_LABEL, MaskSet
from regraft.tasks.statistics.intervals import (
    jackknife_interval,
    mean_interval,
    raised_for_all_heads,
    widened_for_cross_validation,
)
from regraft.tasks.task import Figure, TaskScores, images_needed, images_of, parts_of_mean, with_interval


@dataclass(frozen=True)
class SegmentationScores(TaskScores):
    """A segmenter's metrics on the labelled pixels, from 0 to 1.

    A class's IoU is the pixels that the masks and the model both give it, over those that either does, in all images
    together. Its `share_error` is how far its share of an image is off, on average. The means are over the classes
    that the masks hold. Strokes show no shares, so their errors are None.
    """

    mean_iou: float
    interval: tuple[float, float] | None
    share_error: float | None
    share_error_interval: tuple[float, float] | None
    per_class: dict[str, dict[str, Any]]  # images, iou, interval, share, share_error, share_error_interval
    labelled_share: float  # of the pixels
    unknown_classes: tuple[str, ...] = ()  # their pixels count as missed
    skipped: tuple[dict[str, str], ...] = ()  # the file and the reason of each

    def __str__(self) -> str:
        return self.figures()[0][1]

    @property
    def are_of_strokes(self) -> bool:
        return self.labelled_share < MOSTLY_LABELLED

    def all_figures(self) -> list[Figure]:
        images, parts = counted(self.images, "image"), parts_of_mean(self.per_class)
        name = "mean IoU on the strokes alone" if self.are_of_strokes else "mean IoU"
        figures = [Figure(name, with_interval(percent, self.mean_iou, self.interval, images), parts)]
        if self.share_error is not None:
            text = with_interval(points, self.share_error, self.share_error_interval, "mean over the classes")
            figures.append(Figure("error of a class's share of an image", text))
        return figures

    def all_caveats(self) -> list[str]:
        if not self.are_of_strokes:
            return []
        return [
            f"Only the {self.labelled_share:.1%} of the pixels that are labelled were scored. Strokes avoid the edges, "
            "where most mistakes are, so the IoU on whole images is lower. To measure it, evaluate on full masks."
        ]

    def loss_against(self, reference: Self) -> float:
        return reference.mean_iou - self.mean_iou

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        rows: list[Sequence[object]] = []
        for name, own in self.per_class.items():
            texts = {"interval": " to ".join(map(percent, own["interval"] or ())) or "–"}
            texts["error"] = "–" if own["share_error"] is None else points(own["share_error"])
            rows.append((name, *self.cells(name, own | texts, "iou", "interval", "share", "error")))
        return ("class", "images", "IoU", "95% interval", "true share", "error of share"), rows


def points(share: float) -> str:
    return f"{100 * share:.2f} points"


def pixels_of_classes(mask: np.ndarray, classes: int) -> np.ndarray:
    """Return how many pixels each class has. NumPy would first copy a large mask into 64-bit numbers."""
    return np.array(Image.fromarray(mask).histogram()[:classes])


def counts_of(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Return an image's labelled pixels of each class as (3, classes): in both masks, in the truth, as predicted."""
    none = np.uint8(NO_LABEL)
    masks = np.where(truth == predicted, truth, none), truth, np.where(truth == none, none, predicted)
    return np.stack([pixels_of_classes(mask, classes) for mask in masks])


def iou(counts: np.ndarray) -> np.ndarray:
    """Return each class's IoU from counts of (..., 3, classes)."""
    both, true, predicted = np.moveaxis(counts, -2, 0)
    return both / np.maximum(1, true + predicted - both)


def score(
    labelled: MaskSet, counts: np.ndarray, groups: np.ndarray, known: int, cross_validated: bool = False
) -> SegmentationScores:
    """Return the scores from each image's counts, for a model that has the first `known` classes."""

    def widened(value: float, interval: tuple[float, float] | None) -> Any:
        if interval and cross_validated:
            interval = widened_for_cross_validation(value, interval, most=1.0)
        return interval and (max(0.0, interval[0]), min(1.0, interval[1]))

    def of_iou(value: float, without_each: np.ndarray) -> Any:
        interval = widened(value, jackknife_interval(value, without_each))
        return raised_for_all_heads(value, interval) if interval and cross_validated else interval

    def error(errors: np.ndarray) -> dict[str, Any]:
        mean = float(errors.mean()) if len(errors) else None
        has_spread = mean is not None and len(np.unique(groups[is_whole])) > 1
        interval = widened(mean or 0, mean_interval(errors, groups[is_whole])) if has_spread else None
        return {"share_error": mean, "share_error_interval": interval}

    present, total = np.flatnonzero(counts[:, 1].any(axis=0)), counts.sum(axis=0)
    by_group = np.stack([counts[groups == group].sum(axis=0) for group in np.unique(groups)])
    ious, without_each = iou(total), iou(total - by_group)  # a class that one group holds alone falls to 0 without it
    is_whole = labelled.shares.sum(axis=1) >= MOSTLY_LABELLED
    _, true, predicted = np.moveaxis(counts[is_whole] / counts[is_whole, 1:2].sum(axis=2, keepdims=True), 1, 0)
    errors, mean_iou, per_class = np.abs(predicted - true), float(ious[present].mean()), {}
    for place in present:
        interval = of_iou(float(ious[place]), without_each[:, place])
        per_class[labelled.classes[place]] = {
            "images": int(np.count_nonzero(counts[:, 1, place])),
            "iou": float(ious[place]),
            "interval": interval and list(interval),
            "share": float(true[:, place].mean()) if is_whole.any() else None,
        } | {name: list(own) if isinstance(own, tuple) else own for name, own in error(errors[:, place]).items()}
    return SegmentationScores(
        images=len(counts),
        mean_iou=mean_iou,
        interval=of_iou(mean_iou, without_each[:, present].mean(axis=1)),
        **error(errors[:, present].mean(axis=1)),
        per_class=per_class,
        labelled_share=float(labelled.shares.sum(axis=1).mean()),
        unknown_classes=labelled.classes[known:],
        skipped=tuple(skip._asdict() for skip in labelled.images.skipped),
        images_needed=images_needed(groups, ((images_of(labelled.classes[n]), counts[:, 1, n] > 0) for n in present)),
    )
