"""Detection: each image has any number of objects, each with a class, a box and perhaps a mask."""

import json
from collections.abc import Iterable
from typing import Any, NotRequired, Self, TextIO, TypedDict

import numpy as np

from regraft.core import cache
from regraft.core.csv_output import Cell
from regraft.core.keywords import ClassWeight
from regraft.data.objects.annotations import SceneSet
from regraft.tasks.detection.counting import LEAST_THRESHOLD, USUAL_THRESHOLD, counts_in, usual_counts
from regraft.tasks.detection.entry import DETECTION, classes_in
from regraft.tasks.detection.scores import DetectionScores, score
from regraft.tasks.detection.settings import LIGHT, DetectSettings
from regraft.tasks.task import Outputs, Task


class DetectedObject(TypedDict):
    """One row of a COCO results file, with the image's `file` and the class's name as `label`."""

    image_id: Any
    category_id: Any
    bbox: list[float]  # x, y, width and height, in the pixels of the original image
    score: float
    file: str
    label: str
    segmentation: NotRequired[dict[str, Any]]  # COCO's run-length encoding


class Detection(Task[SceneSet]):
    """Its outputs are the `candidates` that were found in each image, and the `objects` among them that count."""

    entry = DETECTION
    scores_type = DetectionScores
    output_names = ("candidates", "objects")

    def __init__(
        self, category_ids: dict[str, Any], usual: dict[str, float] | None, head: str, has_masks: bool
    ) -> None:
        self.category_ids = category_ids  # what the training file calls each class
        self.classes = tuple(category_ids)
        self.usual_counts = usual  # in the training images, if the model has kept them
        self.thresholds = dict.fromkeys(self.classes, USUAL_THRESHOLD)
        self.has_masks = has_masks
        self.rows_from = "objects" if head == LIGHT else "candidates"  # an R-CNN's results are for COCO's scorer

    @classmethod
    def of(cls, train: SceneSet, settings: DetectSettings, class_weight: ClassWeight | None = None) -> Self:
        classes, has_masks = classes_in(train), train.has_masks and settings.head != "faster-rcnn"
        ids = {name: train.category_ids[name] for name in classes}
        return cls(ids, usual_counts(train, classes), settings.head or "rcnn", has_masks)

    def strata(self, labelled: SceneSet) -> np.ndarray:
        return np.zeros(len(labelled), np.int64)

    def metrics(self, labelled: SceneSet, outputs: Outputs, groups: np.ndarray) -> DetectionScores:
        usual = self.usual_counts or usual_counts(labelled, self.classes)
        found, guesses = (outputs["candidates"], outputs["objects"]), np.array([usual[name] for name in self.classes])
        return score(labelled, *found, self.classes, guesses, groups, has_masks=self.has_masks)

    def record(self, file: str, outputs: Outputs | str) -> dict[str, Any]:
        """Return an image's count of each class. One that cannot be read has no counts, rather than zeros."""
        if isinstance(outputs, str):
            return {"file": file} | {f"count_{name}": None for name in self.classes} | {"error": outputs}
        return (
            {"file": file} | {f"count_{name}": count for name, count in self._counts(outputs).items()} | {"error": None}
        )

    def answer_text(self, outputs: Outputs) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in self._counts(outputs).items() if count) or "none"

    def _counts(self, outputs: Outputs) -> dict[str, int]:
        return dict(zip(self.classes, counts_in([outputs["objects"]], self.classes)[0].tolist(), strict=True))

    def cell(self, value: Any) -> Cell:
        return str(value) if isinstance(value, int) else value

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        """Return, for each image, whether two models count alike."""
        return (counts_in(first["objects"], self.classes) == counts_in(second["objects"], self.classes)).all(axis=1)

    def rows(
        self, file: str, outputs: Outputs | str, number: Any, category_ids: dict[str, Any] | None = None
    ) -> list[DetectedObject]:
        rows = []
        for each in [] if isinstance(outputs, str) else outputs[self.rows_from]:
            row = DetectedObject(
                image_id=number,
                category_id=(self.category_ids if category_ids is None else category_ids).get(each.label, -1),
                bbox=list(each.box),
                score=each.score,
                file=file,
                label=each.label,
            )
            if each.mask:
                row["segmentation"] = each.mask
            rows.append(row)
        return rows

    def write_rows(self, rows: Iterable[DetectedObject], out: TextIO, suffix: str) -> None:
        if suffix in self.entry.record_formats:
            super().write_rows(rows, out, suffix)
            return
        out.write("[")
        for number, row in enumerate(rows):
            out.write(f"{',' if number else ''}\n{json.dumps(row)}")
        out.write("\n]\n")

    def to_json(self) -> dict[str, Any]:
        ids, counting = (
            list(self.category_ids.values()),
            {"thresholds": self.thresholds, "usual_counts": self.usual_counts},
        )
        return {"classes": self.classes, "category_ids": ids, "has_masks": self.has_masks} | counting

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        head, ids = config["design"]["head"], dict(zip(config["classes"], config["category_ids"], strict=True))
        usual = config.get("usual_counts") and {name: float(config["usual_counts"][name]) for name in ids}
        task = cls(ids, usual, head, config.get("has_masks", head == "mask-rcnn"))
        stored = config.get("thresholds", task.thresholds)
        task.thresholds = {name: max(LEAST_THRESHOLD, float(stored[name])) for name in ids}
        return task


def fingerprint_of(scenes: SceneSet) -> str:
    return cache.fingerprint([[tuple(each) for each in scene.annotations] for scene in scenes.scenes])
