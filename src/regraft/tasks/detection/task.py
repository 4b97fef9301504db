"""Detection: each image has any number of objects, each with a class, a box and perhaps a mask."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, Self, TextIO, TypedDict

import numpy as np

from regraft.core.errors import RegraftError, some
from regraft.core.settings import DetectSettings
from regraft.data.image_set import ImageSet
from regraft.data.objects.annotations import Annotation, SceneSet, describe_scenes
from regraft.data.objects.sources import holds_objects, open_objects, open_objects_for_scoring, open_objects_with_ids
from regraft.data.sources import Data, open_images
from regraft.tasks.detection.average_precision import Detections, DetectionScores, classes_in, score
from regraft.tasks.task import LabelledData, Task


class DetectedObject(TypedDict):
    """One row of a COCO results file, with the image's `file` and the class's name as `label`."""

    image_id: Any
    category_id: Any
    bbox: list[float]  # x, y, width and height, in the pixels of the original image
    score: float
    file: str
    label: str
    segmentation: NotRequired[dict[str, Any]]  # COCO's run-length encoding


@dataclass(frozen=True, eq=False)
class ImagesToSearch:
    """Images to detect objects in, with the ids that a results file must give to them and to the classes."""

    images: ImageSet
    image_ids: Sequence[Any]
    category_ids: dict[str, Any]

    def rows(self, row: int, objects: Iterable[Annotation]) -> Iterator[DetectedObject]:
        for each in objects:
            result = DetectedObject(
                image_id=self.image_ids[row],
                category_id=self.category_ids.get(each.label, -1),
                bbox=list(each.box),
                score=each.score,
                file=self.images.items[row].name,
                label=each.label,
            )
            if each.mask:
                result["segmentation"] = each.mask
            yield result


class Detection(Task[SceneSet, Detections]):
    name = "detection"
    model_kind = "detector"
    labels_needed = "COCO annotations or YOLO's label files"
    settings_type = DetectSettings
    scores_type = DetectionScores
    row_formats = (".json",)

    def __init__(self, category_ids: dict[str, Any], has_masks: bool) -> None:
        self.category_ids = category_ids  # what the training file calls each class
        self.classes = tuple(category_ids)
        self.has_masks = has_masks

    @classmethod
    def can_read(cls, source: LabelledData) -> bool:
        return holds_objects(source.data, source.labels)

    @classmethod
    def read(cls, source: LabelledData) -> dict[str, SceneSet]:
        splits = open_objects(source.data, source.labels)
        if "train" not in splits:
            beside = next(iter(splits.values())).images.origin
            raise RegraftError(f"There are no training annotations beside {beside}. Name a file.")
        return splits

    @classmethod
    def read_for_scoring(cls, source: LabelledData) -> SceneSet:
        return open_objects_for_scoring(source.data, source.labels)

    @classmethod
    def describe(cls, splits: dict[str, SceneSet]) -> str:
        return describe_scenes(splits)

    @classmethod
    def for_training(cls, train: SceneSet) -> tuple[Self, SceneSet]:
        if not (classes := classes_in(train)):
            raise RegraftError(f"{train.images.origin} holds no usable object. Annotate some.")
        return cls({name: train.category_ids[name] for name in classes}, train.has_masks), train

    def scorable(self, labelled: SceneSet) -> SceneSet:
        present = classes_in(labelled)
        if not set(present) & set(self.classes):
            found = f"the classes {some(present)}, and shares none with the training images ({some(self.classes)})"
            raise RegraftError(
                f"{labelled.images.origin} has {found if present else 'no objects'}. Check its annotations."
            )
        return labelled

    def strata(self, labelled: SceneSet) -> np.ndarray:
        return np.zeros(len(labelled), np.int64)

    def metrics(self, labelled: SceneSet, outputs: Detections, groups: np.ndarray) -> DetectionScores:
        return score(labelled, outputs, self.classes, self.has_masks)

    def open_images(self, data: Data) -> ImagesToSearch:
        """One annotated split keeps its own ids, so that any scorer takes the results. Other images count from 1."""
        truth = open_objects_with_ids(data[0] if isinstance(data, list | tuple) and len(data) == 1 else data)
        if truth is not None:
            return ImagesToSearch(truth.images, [scene.id for scene in truth.scenes], truth.category_ids)
        images = open_images(data)
        return ImagesToSearch(images, range(1, len(images) + 1), self.category_ids)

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
