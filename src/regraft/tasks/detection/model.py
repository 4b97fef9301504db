"""How a detector finds the objects in an image, and how it is stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from regraft.core.processes import gather_objects, process_count, rank
from regraft.core.progress import progress
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, read_all
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.data.sources import Data
from regraft.networks.augment.views import as_images
from regraft.networks.encoders.encoder import Encoder, EncoderSpec
from regraft.networks.runtime.inference import Inference
from regraft.tasks.detection.average_precision import Detections, DetectionScores
from regraft.tasks.detection.design import DetectorDesign
from regraft.tasks.detection.network import build_detector
from regraft.tasks.detection.task import DetectedObject, Detection, ImagesToSearch
from regraft.tasks.drawing import drawn, save_drawing
from regraft.tasks.fitted_model import FittedModel, report_unreadable
from regraft.tasks.task import Evaluation

_BACKBONE = "backbone."  # left off in the folder, so that the encoder's weights have the names of an encoder folder's


class _Result(NamedTuple):
    image: Decoded
    objects: list[Annotation]


class Detector(FittedModel[DetectedObject, DetectionScores]):
    """A fitted model that finds objects. `regraft.fit` and `regraft.load` return one for COCO or YOLO data.

    It has the members of a `regraft.Model`. Its `predict` gives a dictionary in COCO's results format for each object.
    """

    _task: Detection

    def __init__(
        self,
        task: Detection,
        network: nn.Module,
        *,
        design: DetectorDesign,
        cut: str,
        scale: DepthScale,
        inference: Inference,
    ) -> None:
        super().__init__(task, design.head, cut, scale, inference)
        self._network: Any = network
        self._design = design

    def __repr__(self) -> str:
        return f"<regraft detector: {len(self.classes)} classes, head {self.head}>"

    def _rows(self, images: Data, draw: Path | None = None) -> Iterator[DetectedObject]:
        return self._rows_of(self._task.open_images(images), draw)

    def _rows_of(self, listed: ImagesToSearch, draw: Path | None) -> Iterator[DetectedObject]:
        failures = []
        for row, (item, result) in enumerate(zip(listed.images.items, self._detect(listed.images), strict=True)):
            if isinstance(result, str):
                failures.append(f"{item.name} ({result})")
                continue
            if draw:
                save_drawing(drawn(result.image, result.objects, self.classes), draw, item.name)
            yield from listed.rows(row, result.objects)
        report_unreadable(failures, len(listed.images))

    def _detect(self, images: ImageSet) -> Iterator[_Result | str]:
        """Yield what is found in each image, or the reason why it cannot be read."""

        def compute(image: Decoded | str) -> _Result | str:
            if isinstance(image, str):
                return image
            resized = Image.fromarray(image.pixels)
            resized.thumbnail((self._design.long_side(image.size),) * 2)
            batch = as_images(torch.from_numpy(np.array(resized)[None]).to(self._inference.device))
            (found,) = self._network(list(batch))
            return _Result(image, _in_original_pixels(found, resized.size, image.size, self.classes))

        decoded = read_all(images.items, self._design.size, self._scale, keep_aspect=True)
        with progress("Detecting", len(images)) as advance:
            for result in self._inference.run(self._network, compute, decoded):
                yield result
                advance(1)

    def _evaluate(self, labelled: SceneSet) -> Evaluation[SceneSet, Detections]:
        own_images = labelled.images.subset(np.arange(rank(), len(labelled), process_count()))
        parts = gather_objects([[] if isinstance(each, str) else each.objects for each in self._detect(own_images)])
        found = [parts[row % len(parts)][row // len(parts)] for row in range(len(labelled))]
        return Evaluation(labelled, found, self._task.metrics(labelled, found, np.arange(len(labelled))))

    def _contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        config = {
            "encoder": asdict(self._network.backbone.encoder.spec),
            "design": asdict(self._design),
            "preprocessing": {"frame": "whole", "depth": asdict(self._scale)},
        }
        return config, {name.removeprefix(_BACKBONE): tensor for name, tensor in self._network.state_dict().items()}

    @classmethod
    def _from_contents(
        cls, task: Detection, config: dict[str, Any], weights: Mapping[str, Tensor], inference: Inference
    ) -> Self:
        design = DetectorDesign.from_json(config["design"])
        network = build_detector(Encoder(EncoderSpec.from_json(config["encoder"])), design, len(task.classes))
        network.load_state_dict({name: weights.get(name.removeprefix(_BACKBONE)) for name in network.state_dict()})
        scale = DepthScale.from_json(config["preprocessing"]["depth"])
        return cls(task, network, design=design, cut=config["cut"], scale=scale, inference=inference)


def _in_original_pixels(
    found: dict[str, Tensor], resized: tuple[int, int], original: tuple[int, int], classes: Sequence[str]
) -> list[Annotation]:
    found = {name: values.cpu() for name, values in found.items()}
    zoom, objects = np.divide(original, resized), []
    for row, corners in enumerate(found["boxes"].numpy().reshape(-1, 2, 2)):
        mask = masks.pasted(found["masks"][row, 0].numpy(), corners, zoom, original) if "masks" in found else None
        (left, top), (right, bottom) = (corners * zoom).tolist()
        box = round(left, 2), round(top, 2), round(right - left, 2), round(bottom - top, 2)
        objects.append(
            Annotation(classes[int(found["labels"][row]) - 1], box, mask, round(float(found["scores"][row]), 6))
        )
    return objects
