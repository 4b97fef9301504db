"""What the light detector and the R-CNNs share: from an image's candidates to rows, counts and drawings."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.data.image_set import ImageSet
from regraft.data.images.reader import Decoded
from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.data.objects.sources import open_objects_with_ids
from regraft.data.sources import Data
from regraft.tasks.detection.counting import counted_among
from regraft.tasks.detection.drawing import drawn
from regraft.tasks.detection.scores import DetectionScores
from regraft.tasks.detection.task import DetectedObject, Detection
from regraft.tasks.drawing import Drawing
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.task import Outputs


class Detector(FittedModel[DetectedObject, DetectionScores]):
    """A fitted model that finds and counts objects. `regraft.fit` and `regraft.load` return one for boxes or outlines.

    It has the members of a `regraft.Model`. Its `predict` gives a dictionary in COCO's results format for each object.
    """

    task_definition: Detection

    @property
    def thresholds(self) -> dict[str, float]:
        """The score from which a detection of each class is counted."""
        return self.task_definition.thresholds

    @abstractmethod
    def candidates(self, images: ImageSet) -> Iterator[tuple[Decoded, Outputs] | str]:
        """Yield each image with outputs that hold its `candidates`, or the reason why it cannot be read."""

    @abstractmethod
    def description(self) -> list[tuple[str, str]]:
        """Return the terms that the report describes the network by."""

    def run(self, images: ImageSet, draw: bool = False) -> Iterator[Outputs | str]:
        for result in self.candidates(images):
            if isinstance(result, str):
                yield result
                continue
            image, outputs = result
            objects = counted_among(outputs["candidates"], self.thresholds)
            drawing = {"drawing": Drawing(drawn(image, objects, self.classes))} if draw else {}
            yield outputs | {"objects": objects} | drawing

    def rows(self, images: Data, draw: Path | None = None) -> Iterator[DetectedObject]:
        """One annotated split keeps its own ids, so that any scorer takes the results. Other images count from 1."""
        if (truth := _annotated(images)) is None:
            return super().rows(images, draw)
        return (
            found
            for scene, (name, outputs) in zip(truth.scenes, self.each_image(truth.images, draw), strict=True)
            for found in self.task_definition.rows(name, outputs, scene.id, truth.category_ids)
        )

    def records(self, images: Data, draw: Path | None = None) -> Iterator[dict[str, Any]]:
        truth = _annotated(images)
        return super().records(images if truth is None else truth.images, draw)


def _annotated(images: Data) -> SceneSet | None:
    return open_objects_with_ids(images[0] if isinstance(images, list | tuple) and len(images) == 1 else images)


def detection(label: str, corners: list[float], mask: Any, score: float) -> Annotation:
    """Return what was found between the left, top, right and bottom of `corners`, rounded for a results file."""
    left, top, right, bottom = corners
    box = round(left, 2), round(top, 2), round(right - left, 2), round(bottom - top, 2)
    return Annotation(label, box, mask, round(score, 6))
