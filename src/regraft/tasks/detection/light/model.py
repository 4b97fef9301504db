"""How the light detector's outputs become objects, and how it is stored and exported."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from regraft.core.progress import say_once, warn
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import Item
from regraft.data.images.reader import Decoded, UnreadableError, read_image
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation
from regraft.features.tiled import TiledBranch
from regraft.networks.augment.views import as_images
from regraft.networks.encoders.model_files import with_float16_matrices
from regraft.networks.runtime.inference import Inference
from regraft.report.measures import network_name
from regraft.tasks.detection.counting import LEAST_THRESHOLD, counted_among
from regraft.tasks.detection.light.boxes import corner_of
from regraft.tasks.detection.light.large_images import TrainingScale
from regraft.tasks.detection.light.network import LightNetwork
from regraft.tasks.detection.model import Detector, detection
from regraft.tasks.detection.settings import LIGHT, MOST_OBJECTS
from regraft.tasks.detection.task import Detection
from regraft.tasks.task import Outputs

_MOST_HEADS = 100
_GUESSES = 3  # classes, that each box is a candidate for
_LEAST_SCORE = 0.005
_HEAT_OF_AN_OBJECT = 0.3
_MOST_PIXELS = 4096**2  # of a frame


class LightDetector(Detector):
    network: LightNetwork

    def __init__(
        self,
        task: Detection,
        network: LightNetwork,
        training_scale: TrainingScale,
        *,
        scale: DepthScale,
        inference: Inference,
    ) -> None:
        cut = network.branch.branch.stages[-1]
        super().__init__(task, network, head=LIGHT, cut=cut, scale=scale, inference=inference)
        self.training_scale = training_scale
        self.set_thresholds(task.thresholds)

    def set_thresholds(self, thresholds: dict[str, float]) -> None:
        self.task_definition.thresholds = thresholds
        self.network.thresholds.copy_(torch.tensor([thresholds[name] for name in self.classes]))

    def candidates(self, images: ImageSet, only: int | None = None) -> Iterator[tuple[Decoded, Outputs] | str]:
        """Beside the candidates stands the `heat` map of small objects' centres. `only` picks one of the heads."""
        network, training = self.network, self.training_scale
        work = partial(network.found, only=only)
        results = network.branch.each_frame(images, self.scale, self.inference, network, work)
        for item, result in zip(images.items, results, strict=True):
            if isinstance(result, str):
                yield result
                continue
            image, found = result[0], of_first_frame(result[1])
            candidates = self.candidates_in(found, image.pixels.shape[1::-1], image.size)
            side = math.sqrt(math.prod(image.size) * math.prod(self.frame) / math.prod(image.pixels.shape[:2]))
            growth = training.growth(counted_among(candidates, self.thresholds), side)
            if training.may_be_wider(image.size, growth):
                try:
                    wider, frame = self._at_training_scale(item, image.size, only)
                except UnreadableError as error:
                    yield str(error)
                    continue
                others = self.candidates_in(wider, frame, image.size)
                if abs(training.growth(counted_among(others, self.thresholds), training.images.median)) < abs(growth):
                    say_once("Images that show a wider scene than the training images are read at the scale of those.")
                    found, candidates = wider, others
            if found["least_heat"] > _HEAT_OF_AN_OBJECT:
                warn(
                    f"{item.name} seems to hold more than the {len(found['all_boxes']):,} objects that the model can "
                    "give. Cut it into pieces, or fit again with a higher most_objects."
                )
            yield image, {"candidates": candidates, "heat": found["heat"]}

    def _at_training_scale(self, item: Item, size: tuple[int, int], only: int | None) -> tuple[Outputs, list[int]]:
        """Return what is found in an image whose pixels stand for as much as those of training did, and its frame."""
        network, tiling, zoom = self.network, self.network.branch.tiling, self.training_scale.zoom(size)
        aspect = size[0] / size[1] / self.training_scale.aspect  # it is stretched as the training images were
        patches = zoom * np.array([tiling.columns * aspect**0.5, tiling.rows / aspect**0.5])
        width, height = frame = (patches.round().clip(tiling.tile).astype(int) * tiling.stride).tolist()
        if (excess := width * height / _MOST_PIXELS) > 1:
            warn(f"{item.name} is too large to be read at the scale of training. If objects are missed, cut it up.")
            width, height = frame = [max(tiling.tile, int(n / excess**0.5)) * tiling.stride for n in patches]
        pixels = read_image(item.content(), max(frame), self.scale, lambda _: (width, height)).pixels
        frames = as_images(torch.from_numpy(np.array(pixels)[None]).to(self.inference.device))
        most = min(MOST_OBJECTS, round(zoom**2 * network.most_objects))
        (found,) = self.inference.run(network, partial(network.found, only=only, most=most), [frames])
        return of_first_frame(found), frame

    def candidates_in(self, found: Outputs, frame: Any, size: tuple[int, int]) -> list[Annotation]:
        """Return what the network has found in one frame, the surest first, in the pixels of an image of that size.

        A box is a candidate for several classes. All but the likeliest score too little to be counted.
        """
        if not np.isfinite(found["class_scores"]).all():
            raise self.damaged()
        zoom, candidates = np.divide(size, frame), []
        for row in np.flatnonzero(found["class_scores"].max(axis=1) >= _LEAST_SCORE):
            scores, corners = found["class_scores"][row], found["all_boxes"][row].reshape(2, 2)
            mask = masks.pasted(found["masks"][row], corners, zoom, size) if self.task_definition.has_masks else None
            for rank, place in enumerate(np.argsort(-scores)[:_GUESSES]):
                score = 0.99 * LEAST_THRESHOLD * math.tanh(scores[place] / LEAST_THRESHOLD) if rank else scores[place]
                if score >= _LEAST_SCORE:
                    candidates.append(
                        detection(self.classes[place], (corners * zoom).ravel().tolist(), mask, float(score))
                    )
        return sorted(candidates, key=lambda each: -each.score)

    def description(self) -> list[tuple[str, str]]:
        branch, heads = self.network.branch.branch, counted(len(self.network.heads), "small head")
        depths = f"{counted(len(branch.stages), 'depth')} of {network_name(branch.encoder.spec.origin)}"
        return [
            ("What it is", f"The mean of {heads}, which read the pixels and features from {depths}"),
            ("Images", "Read at {}×{} px, unless their shape is very different".format(*self.frame)),
        ]

    @property
    def frame(self) -> tuple[int, int]:
        return self.network.branch.tiling.usual_frame

    @property
    def export_names(self) -> list[str]:
        """The first is compared with `predict`. Among boxes, a tie could fall either way."""
        final = ["boxes", "scores", "labels", "counts", *["masks"] * self.task_definition.has_masks]
        return ["heat", *final, "all_boxes", "class_scores"]

    @staticmethod
    def at_image_size(outputs: dict[str, Tensor], height: int, width: int) -> dict[str, Tensor]:
        zoom = corner_of(outputs["frame"], width, height) / outputs["frame"]
        return outputs | {name: outputs[name] * zoom for name in ("boxes", "all_boxes")}

    def from_export(self, outputs: Outputs, frame: Decoded) -> Outputs:
        candidates = self.candidates_in(outputs, frame.pixels.shape[1::-1], frame.size)
        return {"candidates": candidates, "objects": counted_among(candidates, self.thresholds)}

    def export_facts(self) -> dict[str, Any]:
        return {"width": self.frame[0], "height": self.frame[1], "thresholds": self.thresholds}

    def contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        network = self.network
        design: dict[str, Any] = {"head": LIGHT, "heads": len(network.heads), "detections": network.most_objects}
        design["training_scale"] = self.training_scale
        return network.branch.to_json() | {"design": design}, with_float16_matrices(network.state_dict(), "branch.")

    @classmethod
    def from_contents(
        cls,
        task: Detection,
        config: dict[str, Any],
        weights: Mapping[str, Tensor],
        scale: DepthScale,
        inference: Inference,
    ) -> Self:
        heads, most_objects = config["design"]["heads"], config["design"]["detections"]
        if not (0 < heads <= _MOST_HEADS and 0 < most_objects <= MOST_OBJECTS):
            raise ValueError(f"there cannot be {heads} heads for {most_objects} objects")
        network = LightNetwork(TiledBranch.from_json(config), len(task.classes), heads, most_objects)
        network.load_state_dict(weights)
        training_scale = TrainingScale.from_json(config["design"]["training_scale"], task.classes)
        return cls(task, network, training_scale, scale=scale, inference=inference)


def of_first_frame(batch: dict[str, Tensor]) -> Outputs:
    return {name: values[0].cpu().numpy() for name, values in batch.items()}
