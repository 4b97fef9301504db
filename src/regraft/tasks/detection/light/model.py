"""How the light detector's outputs become objects, and how it is stored and exported."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from regraft.core.progress import warn
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation
from regraft.features.tiled import TiledBranch
from regraft.networks.runtime.inference import Inference
from regraft.report.measures import network_name
from regraft.tasks.detection.counting import LEAST_THRESHOLD, counted_among
from regraft.tasks.detection.light.boxes import corner_of
from regraft.tasks.detection.light.network import LightNetwork
from regraft.tasks.detection.model import Detector, detection
from regraft.tasks.detection.settings import LIGHT, MOST_OBJECTS
from regraft.tasks.detection.task import Detection
from regraft.tasks.task import Outputs

_MOST_HEADS = 100
_GUESSES = 3  # classes, that each box is a candidate for
_LEAST_SCORE = 0.005


class LightDetector(Detector):
    network: LightNetwork

    def __init__(self, task: Detection, network: LightNetwork, *, scale: DepthScale, inference: Inference) -> None:
        cut = network.branch.branch.stages[-1]
        super().__init__(task, network, head=LIGHT, cut=cut, scale=scale, inference=inference)
        self.set_thresholds(task.thresholds)

    def set_thresholds(self, thresholds: dict[str, float]) -> None:
        self.task_definition.thresholds = thresholds
        self.network.thresholds.copy_(torch.tensor([thresholds[name] for name in self.classes]))

    def candidates(self, images: ImageSet, only: int | None = None) -> Iterator[tuple[Decoded, Outputs] | str]:
        """Beside the candidates stands the `heat` map of small objects' centres. `only` picks one of the heads."""
        network, is_full = self.network, False
        work = partial(network.found, only=only)
        for result in network.branch.each_frame(images, self.scale, self.inference, network, work):
            if isinstance(result, str):
                yield result
                continue
            image, batch = result
            found = {name: values[0].cpu().numpy() for name, values in batch.items()}
            if not is_full and (is_full := bool(found["least_heat"] > 0.3)):
                warn(
                    f"An image seems to hold more than the {network.most_objects:,} objects that the model can give. "
                    "Fit it again with a higher most_objects."
                )
            candidates = self.candidates_in(found, image.pixels.shape[1::-1], image.size)
            yield image, {"candidates": candidates, "heat": found["heat"]}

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
        design = {"head": LIGHT, "heads": len(network.heads), "detections": network.most_objects}
        return network.branch.to_json() | {"design": design}, network.state_dict()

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
        return cls(task, network, scale=scale, inference=inference)
