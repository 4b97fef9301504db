"""How a detector finds the objects in an image, and how it is stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, read_all
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation
from regraft.data.objects.sources import open_objects_with_ids
from regraft.data.sources import Data
from regraft.networks.augment.views import as_images
from regraft.networks.encoders.encoder import Encoder, EncoderSpec
from regraft.networks.runtime.inference import Inference
from regraft.tasks.detection.average_precision import DetectionScores
from regraft.tasks.detection.design import DetectorDesign
from regraft.tasks.detection.drawing import drawn
from regraft.tasks.detection.network import build_detector
from regraft.tasks.detection.task import DetectedObject, Detection
from regraft.tasks.drawing import Drawing
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.task import Outputs

_BACKBONE = "backbone."  # left off in the folder, so that the encoder's weights have the names of an encoder folder's


class Detector(FittedModel[DetectedObject, DetectionScores]):
    """A fitted model that finds objects. `regraft.fit` and `regraft.load` return one for COCO or YOLO data.

    It has the members of a `regraft.Model`. Its `predict` gives a dictionary in COCO's results format for each object.
    """

    task_definition: Detection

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
        super().__init__(task, network, head=design.head, cut=cut, scale=scale, inference=inference)
        self.design = design

    def rows(self, images: Data, draw: Path | None = None) -> Iterator[DetectedObject]:
        """One annotated split keeps its own ids, so that any scorer takes the results. Other images count from 1."""
        truth = open_objects_with_ids(images[0] if isinstance(images, list | tuple) and len(images) == 1 else images)
        if truth is None:
            return super().rows(images, draw)
        return (
            found
            for scene, (name, outputs) in zip(truth.scenes, self.each_image(truth.images, draw), strict=True)
            for found in self.task_definition.rows(name, outputs, scene.id, truth.category_ids)
        )

    def run(self, images: ImageSet, draw: bool = False) -> Iterator[Outputs | str]:
        def compute(image: Decoded | str) -> tuple[Decoded, list[Annotation]] | str:
            if isinstance(image, str):
                return image
            resized = Image.fromarray(image.pixels)
            resized.thumbnail((self.design.long_side(image.size),) * 2)
            batch = as_images(torch.from_numpy(np.array(resized)[None]).to(self.inference.device))
            (found,) = self.network(list(batch))
            return image, _in_original_pixels(found, resized.size, image.size, self.classes)

        decoded = read_all(images.items, self.design.size, self.scale, keep_aspect=True)
        for result in self.inference.run(self.network, compute, decoded):
            if isinstance(result, str):
                yield result
            else:
                yield {"objects": result[1]} | ({"drawing": Drawing(drawn(*result, self.classes))} if draw else {})

    def contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        config = {"design": asdict(self.design)}
        return config, {name.removeprefix(_BACKBONE): tensor for name, tensor in self.network.state_dict().items()}

    @classmethod
    def from_contents(
        cls,
        task: Detection,
        config: dict[str, Any],
        weights: Mapping[str, Tensor],
        scale: DepthScale,
        inference: Inference,
    ) -> Self:
        design = DetectorDesign(**config["design"])
        network = build_detector(Encoder(EncoderSpec.from_json(config["encoder"])), design, len(task.classes))
        network.load_state_dict({name: weights.get(name.removeprefix(_BACKBONE)) for name in network.state_dict()})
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
