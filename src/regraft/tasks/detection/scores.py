"""The metrics of a detector: average precision and the error of its counts, with intervals over the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from regraft.core.errors import some
from regraft.core.progress import say, warn
from regraft.core.text import counted, percent
from regraft.data.objects.annotations import SceneSet
from regraft.tasks.detection.average_precision import Detections, matches, precisions
from regraft.tasks.detection.counting import counts_in, excess
from regraft.tasks.detection.entry import USUAL_DETECTIONS, classes_in
from regraft.tasks.statistics.intervals import (
    jackknife_interval,
    mean_interval,
    raised_for_all_heads,
    widened_for_cross_validation,
)
from regraft.tasks.task import Figure, TaskScores, images_needed, images_of, parts_of_mean, with_interval

Interval = tuple[float, float]
_OVERLAPS = {"ap": slice(None), "ap50": slice(0, 1), "ap75": slice(5, 6)}  # among the IoUs 0.5, 0.55, …, 0.95
FIGURES = [f"{kind}_{name}" for kind in ("box", "mask") for name in _OVERLAPS]
_MOST_BLOCKS = 60  # of images, that the jackknife leaves out in turn


@dataclass(frozen=True)
class DetectionScores(TaskScores):
    """A detector's average precisions, from 0 to 1, and how far its counts are off.

    Those of masks are None unless both the model and the annotations have masks. Intervals are 95%.
    """

    box_ap: float
    box_ap50: float
    box_ap75: float
    mask_ap: float | None
    mask_ap50: float | None
    mask_ap75: float | None
    per_class: dict[str, dict[str, Any]]  # the number of objects, the same six figures, and the two errors
    unknown_classes: tuple[str, ...] = ()  # their objects count as missed
    skipped: tuple[dict[str, str], ...] = ()  # the file and the reason of each
    count_error: float | None = None  # in objects an image: each class's mean absolute error, summed
    constant_count_error: float | None = None  # that of always guessing each class's usual count
    box_ap_interval: Interval | None = None
    box_ap50_interval: Interval | None = None
    count_error_interval: Interval | None = None
    unscored_classes: tuple[str, ...] = ()  # that the model knows, and these images hold no object of

    def __str__(self) -> str:
        return "; ".join(f"{name} {text}" for name, text in self.figures())

    def all_figures(self) -> list[Figure]:
        images, parts = counted(self.images, "image"), parts_of_mean(self.per_class, "objects")
        figures = [
            Figure("box AP", with_interval(percent, self.box_ap, self.box_ap_interval, images), parts),
            Figure("box AP50", with_interval(percent, self.box_ap50, self.box_ap50_interval, images), parts),
        ]
        if self.mask_ap is not None:
            figures.append(Figure("mask AP", f"{percent(self.mask_ap)} (AP50 {percent(self.mask_ap50)})", parts))
        if self.count_error is not None:
            guess = f"always guessing the usual count gives {self.constant_count_error:.2f}"
            text = with_interval("{:.2f}".format, self.count_error, self.count_error_interval, f"{images}; {guess}")
            figures.append(Figure("counting error", text.replace(" (", " objects an image (", 1)))
        return figures

    def all_caveats(self) -> list[str]:
        caveats = []
        if self.unscored_classes:
            caveats.append(f"AP leaves out {some(self.unscored_classes, 20)}, of which these images hold no object.")
        if self.count_error is not None and self.count_error > (self.constant_count_error or 0):
            caveats.append("The counts are further off than always guessing the usual count. Label more images.")
        return caveats

    def loss_against(self, reference: "DetectionScores") -> float:
        return reference.box_ap - self.box_ap

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        errors = ["count_error", "constant_count_error"] if self.count_error is not None else []
        figures = [*(name for name in FIGURES if getattr(self, name) is not None), *errors]
        overall = vars(self) | {"objects": sum(own["objects"] for own in self.per_class.values())}
        return ("class", "objects", *figures), [
            (name, *self.cells(name, own | {key: f"{own[key]:.2f}" for key in errors}, *figures, size="objects"))
            for name, own in [("all classes", overall), *self.per_class.items()]
        ]


def score(
    truth: SceneSet,
    candidates: Detections,
    objects: Detections,
    known: Sequence[str],
    guesses: np.ndarray,
    groups: np.ndarray,
    *,
    has_masks: bool,
    cross_validated: bool = False,
) -> DetectionScores:
    """Score a model's `candidates` by AP, and the `objects` that it counts by their numbers.

    `guesses` are the usual counts of the `known` classes, for all images or for each.
    """
    classes, everything = classes_in(truth), np.ones(len(truth), bool)
    if truth.most_objects > USUAL_DETECTIONS:
        say(f"An image holds {truth.most_objects} objects, so that many detections are scored, not {USUAL_DETECTIONS}.")
    if unknown := tuple(name for name in classes if name not in known):
        warn(f"The model does not know the classes {some(unknown)}. Their objects count as missed.")
    interval = partial(_bounded, cross_validated=cross_validated)
    blocks = np.unique(groups, return_inverse=True)[1] % _MOST_BLOCKS
    overall: dict[str, Any] = dict.fromkeys(FIGURES)
    by_class = {"box": matches(truth, candidates, "box")}
    if has_masks and truth.has_masks:
        by_class["mask"] = matches(truth, candidates, "mask")
    sizes = dict(zip(classes, (each.objects for each in by_class["box"]), strict=True))
    per_class = {name: {"objects": int(sizes[name].sum())} | dict.fromkeys(FIGURES) for name in classes}
    for kind, own in by_class.items():
        table = precisions(own, everything)
        for figure, overlaps in _OVERLAPS.items():
            overall[f"{kind}_{figure}"] = float(table[overlaps].mean())
            for name, value in zip(classes, table[overlaps].mean(axis=(0, 1)).tolist(), strict=True):
                per_class[name][f"{kind}_{figure}"] = value

    others = (precisions(by_class["box"], blocks != block).mean(axis=1) for block in np.unique(blocks))
    without_each = np.array([np.nanmean(each, axis=1) for each in others if not np.isnan(each).all()]).reshape(-1, 10)
    for figure in ("ap", "ap50"):
        value, rest = overall[f"box_{figure}"], without_each[:, _OVERLAPS[figure]].mean(axis=1)
        ends = interval(value, jackknife_interval(value, rest), most=1.0)
        overall[f"box_{figure}_interval"] = raised_for_all_heads(value, ends) if ends and cross_validated else ends

    counted_classes = [*known, *unknown]
    guesses = np.pad(np.broadcast_to(guesses, (len(truth), len(known))), [(0, 0), (0, len(unknown))])
    for figure, counts in (("constant_count_error", guesses), ("count_error", counts_in(objects, counted_classes))):
        errors = np.abs(excess(counts, truth, counted_classes))
        overall[figure] = float(errors.sum(axis=1).mean())
        for name in classes:
            per_class[name][figure] = float(errors[:, counted_classes.index(name)].mean())
    spread = mean_interval(errors.sum(axis=1), groups) if blocks.any() else None
    return DetectionScores(
        len(truth),
        **overall,
        count_error_interval=interval(overall["count_error"], spread, most=np.inf),
        per_class=per_class,
        unknown_classes=unknown,
        unscored_classes=tuple(name for name in known if name not in classes),
        skipped=tuple(skip._asdict() for skip in truth.images.skipped),
        images_needed=images_needed(groups, ((images_of(name), sizes[name] > 0) for name in classes)),
    )


def _bounded(value: float, interval: Interval | None, most: float, cross_validated: bool) -> Interval | None:
    if interval and cross_validated:
        return widened_for_cross_validation(value, interval, most)
    return interval and (max(0.0, interval[0]), min(most, interval[1]))
