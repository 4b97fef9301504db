"""Detection: each image has any number of objects, each with a class, a box and perhaps a mask."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NotRequired, Self, TextIO, TypedDict

import numpy as np

from regraft.core.keywords import ClassWeight
from regraft.data.objects.annotations import SceneSet
from regraft.tasks.detection.average_precision import DetectionScores, score
from regraft.tasks.detection.drawing import LEAST_SCORE
from regraft.tasks.detection.entry import DETECTION, classes_in
from regraft.tasks.detection.settings import DetectSettings
from regraft.tasks.task import Outputs, Task, images_needed, images_of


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
    """Its one output is the list of the `objects` that were found in each image."""

    entry = DETECTION
    scores_type = DetectionScores
    output_names = ("objects",)

    def __init__(self, category_ids: dict[str, Any], has_masks: bool) -> None:
        self.category_ids = category_ids  # what the training file calls each class
        self.classes = tuple(category_ids)
        self.has_masks = has_masks

    @classmethod
    def of(cls, train: SceneSet, settings: DetectSettings, class_weight: ClassWeight | None = None) -> Self:
        return cls({name: train.category_ids[name] for name in classes_in(train)}, train.has_masks)

    def strata(self, labelled: SceneSet) -> np.ndarray:
        return np.zeros(len(labelled), np.int64)

    def metrics(self, labelled: SceneSet, outputs: Outputs, groups: np.ndarray) -> DetectionScores:
        scores = score(labelled, outputs["objects"], self.classes, self.has_masks)
        shown = [{each.label for each in scene.targets} for scene in labelled.scenes]
        parts = ((images_of(name), np.array([name in own for own in shown])) for name in scores.per_class)
        return replace(scores, images_needed=images_needed(groups, parts))

    def rows(
        self, file: str, outputs: Outputs | str, number: Any, category_ids: dict[str, Any] | None = None
    ) -> list[DetectedObject]:
        rows = []
        for each in [] if isinstance(outputs, str) else outputs["objects"]:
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

    def answer_text(self, outputs: Outputs) -> str:
        """Return how many objects of each class are drawn."""
        counts = Counter(each.label for each in outputs["objects"] if each.score >= LEAST_SCORE)
        return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"

    def write_rows(self, rows: Iterable[DetectedObject], out: TextIO, suffix: str) -> None:
        out.write("[")
        for number, row in enumerate(rows):
            out.write(f"{',' if number else ''}\n{json.dumps(row)}")
        out.write("\n]\n")

    def to_json(self) -> dict[str, Any]:
        return {"classes": self.classes, "category_ids": list(self.category_ids.values())}

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        category_ids = dict(zip(config["classes"], config["category_ids"], strict=True))
        return cls(category_ids, has_masks=config["design"]["head"] == "mask-rcnn")
