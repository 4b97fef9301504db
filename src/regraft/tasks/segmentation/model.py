"""How a segmenter gives each pixel a class, and how it is stored."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.core.processes import gather_objects, process_count, rank
from regraft.core.progress import progress, say_once
from regraft.data.folds import groups_of
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import Item
from regraft.data.images.reader import Decoded, UnreadableError
from regraft.data.masks.mask_set import MaskSet
from regraft.features.tiled import TiledBranch
from regraft.networks.encoders.model_files import with_float16_matrices
from regraft.networks.runtime.inference import Inference
from regraft.tasks.drawing import Drawing
from regraft.tasks.entry import Split
from regraft.tasks.fitted_model import FittedModel, readable_outputs
from regraft.tasks.segmentation.drawing import drawn
from regraft.tasks.segmentation.large_images import mask_of_wider_scene
from regraft.tasks.segmentation.network import SegmentationNetwork
from regraft.tasks.segmentation.scores import SegmentationScores, counts_of, score
from regraft.tasks.segmentation.task import MaskPrediction, Segmentation, mask_from
from regraft.tasks.task import Evaluation, Outputs
from regraft.tasks.training_sides import TrainingSides

_MOST_HEADS = 100


class Segmenter(FittedModel[MaskPrediction, SegmentationScores]):
    """A fitted model that gives each pixel a class. `regraft.fit` and `regraft.load` return one for masks.

    It has the members of a `regraft.Model`. Each row of its `predict` has the classes' `areas`, and the `mask`.
    """

    task_definition: Segmentation
    network: SegmentationNetwork
    extra_outputs = ("mask", "areas")
    export_tolerance = 5e-3  # of the worst among all cells

    def __init__(
        self,
        task: Segmentation,
        network: SegmentationNetwork,
        sides: TrainingSides,
        *,
        scale: DepthScale,
        inference: Inference,
    ) -> None:
        self.training_sides = sides
        cut = network.branch.branch.stages[-1]
        super().__init__(task, network, head="pixels", cut=cut, scale=scale, inference=inference)

    def run(self, images: ImageSet, draw: bool = False, heads: Sequence[int] | None = None) -> Iterator[Outputs | str]:
        network = self.network
        work = partial(network.in_strips, heads=heads or range(len(network.heads)))
        results = network.branch.each_frame(images, self.scale, self.inference, network, work)
        for item, result in zip(images.items, results, strict=True):
            if isinstance(result, str):
                yield result
                continue
            image, (batch, doubts) = result
            if not batch.isfinite().all():
                raise self.damaged()
            probabilities = batch[0].cpu().numpy()
            try:
                mask = self._mask(item, image, probabilities)
            except UnreadableError as error:
                yield str(error)
                continue
            outputs: Outputs = {"probabilities": probabilities, "mask": mask, "doubt": float(doubts[0])}
            yield outputs | ({"drawing": Drawing(drawn(image, mask, self.classes))} if draw else {})

    def _mask(self, item: Item, image: Decoded, probabilities: np.ndarray) -> np.ndarray:
        if (sides := self.training_sides).is_far_larger(image.size):
            mask = mask_of_wider_scene(item.content(), image, self.network, sides, self.scale, self.inference)
            if mask is not None:
                say_once("Images that show a wider scene than the training images are read in tiles, at their scale.")
                return mask
        return mask_from(probabilities, image.size)

    def evaluation(self, split: Split[MaskSet]) -> Evaluation[MaskSet]:
        """No mask is kept, only its counts. The processes of a run share the work."""
        labelled, own = split.labelled, []
        rows = np.arange(rank(), len(labelled), process_count())
        with progress("Predicting", len(rows)) as advance:
            for row, mask in zip(rows, self.masks(labelled.images.subset(rows)), strict=True):
                own.append(counts_of(labelled.labels(int(row)), mask, len(labelled.classes)))
                advance(1)
        parts = gather_objects(own)
        counts = np.stack([parts[row % len(parts)][row // len(parts)] for row in range(len(labelled))])
        scores = score(labelled, counts, groups_of(split.store), len(self.classes))
        return Evaluation(labelled, {"counts": counts}, scores)

    def masks(self, images: ImageSet, heads: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        for item, result in zip(images.items, self.run(images, heads=heads), strict=True):
            yield readable_outputs(item.name, result)["mask"]

    @property
    def frame(self) -> tuple[int, int]:
        return self.network.branch.tiling.usual_frame

    @staticmethod
    def at_image_size(outputs: dict[str, Tensor], height: int, width: int) -> dict[str, Tensor]:
        enlarged = F.interpolate(outputs["probabilities"], (height, width), mode="bilinear")
        mask = enlarged.argmax(dim=1)
        areas = [(mask == place).float().mean(dim=(1, 2)) for place in range(enlarged.shape[1])]
        return outputs | {"mask": mask.byte(), "areas": torch.stack(areas, dim=1)}

    def export_facts(self) -> dict[str, Any]:
        return {"width": self.frame[0], "height": self.frame[1]}

    def contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        head = {"name": self.head, "count": len(self.network.heads)}
        config = self.network.branch.to_json() | {"head": head, "training_sides": self.training_sides._asdict()}
        return config, with_float16_matrices(self.network.state_dict(), "branch.")

    @classmethod
    def from_contents(
        cls,
        task: Segmentation,
        config: dict[str, Any],
        weights: Mapping[str, Tensor],
        scale: DepthScale,
        inference: Inference,
    ) -> Self:
        if not 0 < (heads := config["head"]["count"]) <= _MOST_HEADS:
            raise ValueError(f"there cannot be {heads} heads")
        network = SegmentationNetwork(TiledBranch.from_json(config), len(task.classes), heads)
        network.load_state_dict(weights)
        sides = TrainingSides(**config["training_sides"])
        if not 1 <= sides.median <= sides.largest:
            raise ValueError(f"there can be no {sides}")
        return cls(task, network, sides, scale=scale, inference=inference)
