"""Anomaly detection: an image is normal, or has a defect of any kind, seen before or not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from regraft.core.keywords import ClassWeight
from regraft.core.settings import FitSettings
from regraft.core.text import counted, percent
from regraft.data.image_set import ImageSet
from regraft.tasks.alarm import Alarm, OperatingPoint, normal_class
from regraft.tasks.anomaly.entry import ANOMALY, is_defect
from regraft.tasks.anomaly.labels import DEFECT
from regraft.tasks.anomaly.localisation import localisation
from regraft.tasks.statistics.intervals import effective_count, wilson_interval
from regraft.tasks.statistics.ranking import auroc, auroc_interval
from regraft.tasks.task import Figure, Outputs, Task, TaskScores, images_needed, with_interval

_USUAL_FALSE_ALARMS = 0.05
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

    @property
    def parts(self) -> dict[str, int]:
        return {"defect": self.defects, "normal image": self.images - self.defects}

    def all_figures(self) -> list[Figure]:
        defects, normal = ({part: size} for part, size in self.parts.items())
        shares = [
            ("AUROC", self.auroc, self.auroc_interval, counted(self.images, "image"), self.parts),
            ("recall", self.recall, self.recall_interval, counted(self.defects, "defect"), defects),
            (
                "false alarms",
                self.false_alarms,
                self.false_alarms_interval,
                counted(self.images - self.defects, "normal image"),
                normal,
            ),
        ]
        figures = [
            Figure(name, with_interval(percent, share or 0, span, count), parts)
            for name, share, span, count, parts in shares
            if span
        ]
        if self.masks:
            text = f"{self.peak_on_mask:.1%} of {self.masks:,}"
            figures.append(Figure("heat maps that peak on the mask", text, {"mask": self.masks}))
        return figures

    def all_caveats(self) -> list[str]:
        if not self.defects:
            return ["These images hold no defect, so nothing shows that the model finds any. Test it on a few."]
        if self.auroc is None or self.auroc >= _POOR_AUROC or self.lacking(self.parts):
            return []
        verdict = "cannot tell" if self.auroc < _USELESS_AUROC else "cannot reliably tell"
        return [
            f"This model {verdict} defects from normal images: its AUROC is {self.auroc:.0%}, and guessing gives 50%. "
            "Add examples of the defects, photograph the parts more alike, or give a longer --time."
        ]

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        return ("class", "images", "flagged", "share"), [
            (
                name,
                own["images"],
                own["flagged"],
                self.cells(name, own | {"share": own["flagged"] / own["images"]}, "share")[1],
            )
            for name, own in self.per_class.items()
        ]


class Anomaly(Task[ImageSet]):
    """Its outputs are each image's `score`, the `map` of its patches' scores, and whether it is a `defect`."""

    entry = ANOMALY
    row_type = AnomalyPrediction
    scores_type = AnomalyScores
    output_names = ("score", "map", "defect")
    alarm: Alarm

    def __init__(self, alarm: Alarm) -> None:
        self.alarm = alarm
        self.classes = (alarm.normal, DEFECT)

    @classmethod
    def of(cls, train: ImageSet, settings: FitSettings, class_weight: ClassWeight | None = None) -> Self:
        normal = normal_class(train.classes, settings.normal)
        return cls(Alarm.asked(train.classes, settings) or Alarm(normal=normal, false_alarms=_USUAL_FALSE_ALARMS))

    def is_defect(self, images: ImageSet) -> np.ndarray:
        return is_defect(images, self.alarm.normal)

    def strata(self, labelled: ImageSet) -> np.ndarray:
        return self.is_defect(labelled).astype(np.int64)

    def metrics(self, labelled: ImageSet, outputs: Outputs, groups: np.ndarray) -> AnomalyScores:
        is_defect, is_flagged = self.is_defect(labelled), outputs["defect"]
        area = auroc(outputs["score"], is_defect)
        recall, recall_interval = _share(is_flagged, is_defect, groups)
        false_alarms, false_alarms_interval = _share(is_flagged, ~is_defect, groups)
        defects = np.flatnonzero(is_defect)
        maps = [outputs["map"][row] for row in defects] if "map" in outputs else []  # a run keeps none
        by_label = {name: is_flagged[labelled.labels == label] for label, name in enumerate(labelled.classes)}
        return AnomalyScores(
            images=len(labelled),
            images_needed=images_needed(groups, [("defect", is_defect), ("normal image", ~is_defect)]),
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
            **(localisation(labelled.subset(defects), maps)._asdict() if maps else {}),
        )

    def held_out_metrics(
        self, labelled: ImageSet, outputs: Outputs, groups: np.ndarray, point: OperatingPoint
    ) -> AnomalyScores:
        """Return the metrics of the images that set the threshold. Counting would flatter it, so they are estimates."""
        return replace(
            self.metrics(labelled, outputs, groups),
            recall=point.recall,
            false_alarms=point.false_alarms,
            recall_interval=None,  # the operating point has their bounds
            false_alarms_interval=None,
        )

    def row(self, file: str, outputs: Outputs) -> AnomalyPrediction:
        return AnomalyPrediction(file, self.classes[int(outputs["defect"])], float(outputs["score"]))

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        return first["defect"] == second["defect"]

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
