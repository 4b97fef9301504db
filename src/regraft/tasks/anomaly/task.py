"""Anomaly detection: an image is normal, or has a defect of any kind, seen before or not."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self, TextIO

import numpy as np

from regraft.core.errors import RegraftError, some
from regraft.core.progress import warn
from regraft.core.settings import FitSettings
from regraft.core.text import counted, percent
from regraft.data.image_set import ImageSet
from regraft.data.objects.sources import holds_objects
from regraft.data.sources import describe, open_for_scoring, open_splits
from regraft.tasks.alarm import Alarm, OperatingPoint, normal_class
from regraft.tasks.anomaly.labels import DEFECT, AnomalyLabels
from regraft.tasks.anomaly.localisation import localisation
from regraft.tasks.statistics.intervals import effective_count, wilson_interval
from regraft.tasks.statistics.ranking import auroc, auroc_interval
from regraft.tasks.task import LabelledData, Task, TaskScores, write_records

USUAL_FALSE_ALARMS = 0.05
_POOR_AUROC = 0.85
_USELESS_AUROC = 0.7


@dataclass(frozen=True, slots=True)
class AnomalyPrediction:
    """An anomaly model's answer for one image. An image that cannot be read has an `error`, and nothing else.

    `label` is the normal class or "defect". A typical normal image has a `score` of 0, and a higher one is worse.
    """

    file: str
    label: str | None = None
    score: float | None = None
    error: str | None = None


class AnomalyOutputs(NamedTuple):
    scores: np.ndarray
    maps: list[np.ndarray]  # the scores of each image's patches, as (rows, columns)
    threshold: float


@dataclass(frozen=True)
class AnomalyScores(TaskScores):
    """An anomaly model's metrics. Shares run from 0 to 1, intervals are at 95%, and None lacks the images to count.

    `auroc` is the chance that a defect scores higher than a normal image. `recall` is the share of the defects that are
    caught, and `false_alarms` that of the normal images that are flagged. Of the defects that have `masks`,
    `peak_on_mask` have their highest score on or near the mask, and `pixel_auroc` ranks their pixels.
    """

    auroc: float | None
    recall: float | None
    false_alarms: float | None
    auroc_interval: tuple[float, float] | None
    recall_interval: tuple[float, float] | None
    false_alarms_interval: tuple[float, float] | None
    defects: int
    per_class: dict[str, dict[str, Any]]  # the images of each label, and how many of them are flagged
    masks: int = 0
    peak_on_mask: float | None = None
    pixel_auroc: float | None = None
    skipped: tuple[dict[str, str], ...] = ()

    def __str__(self) -> str:
        return ", ".join(f"{name} {text}" for name, text in self.figures()[:3])

    def figures(self) -> list[tuple[str, str]]:
        shares = [
            ("AUROC", self.auroc, self.auroc_interval, counted(self.images, "image")),
            ("recall", self.recall, self.recall_interval, counted(self.defects, "defect")),
            (
                "false alarms",
                self.false_alarms,
                self.false_alarms_interval,
                counted(self.images - self.defects, "normal image"),
            ),
        ]
        figures = [
            (name, f"{share:.1%} (95% interval {span[0]:.1%} to {span[1]:.1%}, {count})")
            for name, share, span, count in shares
            if span
        ]
        if self.masks:
            figures.append(("heat maps that peak on the mask", f"{self.peak_on_mask:.1%} of {self.masks:,}"))
        return figures

    def caveats(self) -> list[str]:
        if not self.defects:
            return ["These images hold no defect, so nothing shows that the model finds any. Test it on a few."]
        if self.auroc is None or self.auroc >= _POOR_AUROC:
            return []
        verdict = "cannot tell" if self.auroc < _USELESS_AUROC else "cannot reliably tell"
        return [
            f"This model {verdict} defects from normal images: its AUROC is {self.auroc:.0%}, and guessing gives 50%. "
            "Add examples of the defects, photograph the parts more alike, or give a longer --time."
        ]

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        return ("class", "images", "flagged", "share"), [
            (name, own["images"], own["flagged"], percent(own["flagged"] / own["images"]))
            for name, own in self.per_class.items()
        ]


class Anomaly(Task[ImageSet, AnomalyOutputs]):
    name = "anomaly"
    model_kind = "defect finder"
    labels_needed = "normal images, and any defects, as class folders or a label table"
    settings_type = FitSettings
    scores_type = AnomalyScores
    exports_to_onnx = True
    row_formats = (".csv", ".jsonl")
    labels = AnomalyLabels()

    def __init__(self, alarm: Alarm) -> None:
        self.alarm = alarm
        self.classes = (alarm.normal, DEFECT)

    @classmethod
    def can_read(cls, source: LabelledData) -> bool:
        return not holds_objects(source.data, source.labels)

    @classmethod
    def read(cls, source: LabelledData) -> dict[str, ImageSet]:
        return open_splits(source.data, source.labels, source.columns)

    @classmethod
    def read_for_scoring(cls, source: LabelledData) -> ImageSet:
        return open_for_scoring(source.data, source.labels, source.columns)

    @classmethod
    def describe(cls, splits: dict[str, ImageSet]) -> str:
        return describe(splits)

    @classmethod
    def for_training(cls, train: ImageSet, settings: FitSettings | None = None) -> tuple[Self, ImageSet]:
        settings, images = settings or FitSettings(), cls.labels.for_training(train)
        if settings.normal and not train.classes:
            images = images.relabelled([settings.normal])
        normal = normal_class(images.classes, settings.normal)
        if normal.casefold() == DEFECT:
            raise RegraftError(f"The normal class is called '{normal}', as the others are. Add a class of good images.")
        if settings.recall and len(images.classes) < 2:
            raise RegraftError(
                f"--recall needs examples of defects, and {train.origin} has none. Add some, or give --false-alarms."
            )
        false_alarms = None if settings.recall else settings.false_alarms or USUAL_FALSE_ALARMS
        return cls(Alarm(normal=normal, recall=settings.recall, false_alarms=false_alarms)), images

    def scorable(self, labelled: ImageSet) -> ImageSet:
        images = self.labels.for_scoring(labelled, self.classes)
        if len(images.classes) > 1 and self.is_defect(images).all():
            warn(f"{images.origin} has no class '{self.alarm.normal}', so {some(images.classes)} all count as defects.")
        return images

    def is_defect(self, images: ImageSet) -> np.ndarray:
        return np.array([name.casefold() != self.alarm.normal.casefold() for name in images.classes])[images.labels]

    def strata(self, labelled: ImageSet) -> np.ndarray:
        return self.is_defect(labelled).astype(np.int64)

    def metrics(self, labelled: ImageSet, outputs: AnomalyOutputs, groups: np.ndarray) -> AnomalyScores:
        is_defect, is_flagged = self.is_defect(labelled), outputs.scores > outputs.threshold
        area = auroc(outputs.scores, is_defect)
        recall, recall_interval = _share(is_flagged, is_defect, groups)
        false_alarms, false_alarms_interval = _share(is_flagged, ~is_defect, groups)
        defects = np.flatnonzero(is_defect)
        by_label = {name: is_flagged[labelled.labels == label] for label, name in enumerate(labelled.classes)}
        return AnomalyScores(
            images=len(labelled),
            auroc=area,
            recall=recall,
            false_alarms=false_alarms,
            auroc_interval=None if area is None else auroc_interval(area, is_defect, groups),
            recall_interval=recall_interval,
            false_alarms_interval=false_alarms_interval,
            defects=len(defects),
            per_class={
                name: {"images": len(own), "flagged": int(own.sum())} for name, own in by_label.items() if len(own)
            },
            skipped=tuple(skip._asdict() for skip in labelled.skipped),
            **localisation(labelled.subset(defects), [outputs.maps[row] for row in defects])._asdict(),
        )

    def held_out_metrics(
        self, labelled: ImageSet, outputs: AnomalyOutputs, groups: np.ndarray, point: OperatingPoint
    ) -> AnomalyScores:
        """Return the metrics of the images that set the threshold. Counting would flatter it, so they are estimates."""
        return replace(
            self.metrics(labelled, outputs, groups),
            recall=point.recall,
            false_alarms=point.false_alarms,
            recall_interval=None,  # the operating point has their bounds
            false_alarms_interval=None,
        )

    def agreement(self, first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> np.ndarray:
        """Return, for each image, whether two models decide alike."""
        return first["defect"] == second["defect"]

    def label_text(self, cell: str) -> str:
        return cell

    def answer_text(self, outputs: dict[str, Any]) -> str:
        return self.classes[int(outputs["defect"])]

    def answers(self, row: AnomalyPrediction) -> list[str]:
        return [] if row.label is None else [row.label]

    def write_rows(self, rows: Iterable[Any], out: TextIO, suffix: str) -> None:
        write_records(map(asdict, rows), out, suffix)

    def to_json(self) -> dict[str, Any]:
        return {"classes": self.classes, "alarm": asdict(self.alarm)}

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        return cls(Alarm(**config["alarm"]))


def _share(
    is_flagged: np.ndarray, among: np.ndarray, groups: np.ndarray
) -> tuple[float, tuple[float, float]] | tuple[None, None]:
    if not among.any():
        return None, None
    share = float(is_flagged[among].mean())
    return share, wilson_interval(share, effective_count(groups[among]))
