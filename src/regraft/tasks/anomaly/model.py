"""How an anomaly model scores an image, and how it is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.progress import progress
from regraft.data.folds import groups_of
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded
from regraft.data.sources import Data, open_images
from regraft.data.store import PixelStore, build_store
from regraft.features.tiled import TiledBranch
from regraft.networks.patches import AnomalyHead
from regraft.networks.runtime.inference import Inference
from regraft.tasks.anomaly.task import Anomaly, AnomalyOutputs, AnomalyPrediction, AnomalyScores
from regraft.tasks.fitted_model import FittedModel, report_unreadable, unreadable_error
from regraft.tasks.heat_maps import anomaly_heat, save_heat_map
from regraft.tasks.task import Evaluation

THUMBNAIL_SIDE = 128  # at which copies are told apart
_MOST_MEMORY_PATCHES = 100_000


class AnomalyNetwork(nn.Module):
    """From frames with values between 0 and 1 to each one's score, its map of patch scores, and the decision."""

    threshold: Tensor

    def __init__(self, branch: TiledBranch, head: AnomalyHead) -> None:
        super().__init__()
        self.branch = branch
        self.head = head
        self.register_buffer("threshold", torch.tensor(0.0))

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        patches = self.branch(frames)
        with torch.autocast(frames.device.type, enabled=False):  # only the encoder gains from half precision
            scores, patch_scores = self.head(patches.float())
        maps = patch_scores.unflatten(1, (frames.shape[2] // self.branch.tiling.stride, -1))
        return {"score": scores, "map": maps, "defect": scores > self.threshold}


class _Scored(NamedTuple):
    image: Decoded
    score: float
    map: np.ndarray


class AnomalyModel(FittedModel[AnomalyPrediction, AnomalyScores]):
    """A fitted model that finds defects. `regraft.fit` and `regraft.load` return one for the task "anomaly".

    It has the members of a `regraft.Model`, but gives scores in place of probabilities. Its `classes` are the normal
    one and "defect", and `operating_point` holds the threshold between them.
    """

    _task: Anomaly

    def __init__(
        self, task: Anomaly, network: AnomalyNetwork, *, head: str, scale: DepthScale, inference: Inference
    ) -> None:
        super().__init__(task, head, network.branch.branch.stages[-1], scale, inference)
        self._network = network.eval().requires_grad_(False)
        self.out_of_fold: list[dict[str, Any]] = []  # as `Model.out_of_fold`, with each image's `score`

    def __repr__(self) -> str:
        return f"<regraft anomaly model: cut at {self.cut}, head {self.head}>"

    def _rows(self, images: Data, draw: Path | None = None) -> Iterator[AnomalyPrediction]:
        return self._rows_of(open_images(images), draw)

    def _rows_of(self, images: ImageSet, draw: Path | None) -> Iterator[AnomalyPrediction]:
        images.warn_of_skipped()
        failures, threshold = [], float(self._network.threshold)
        for item, result in zip(images.items, self._scored(images), strict=True):
            if isinstance(result, str):
                failures.append(f"{item.name} ({result})")
                yield AnomalyPrediction(item.name, error=result)
                continue
            row = AnomalyPrediction(item.name, self.classes[result.score > threshold], result.score)
            if draw:
                heat, caption = anomaly_heat(result.map, threshold), f"{row.label} {result.score:.1f}"
                save_heat_map(result.image, heat, caption, draw, item.name, scores=result.map)
            yield row
        report_unreadable(failures, len(images))

    def _scored(self, images: ImageSet) -> Iterator[_Scored | str]:
        """Yield each image's score and map, or the reason why it cannot be read."""
        network = self._network
        with progress("Predicting", len(images)) as advance:
            for result in network.branch.each_frame(images, self._scale, self._inference, network, network):
                advance(1)
                if isinstance(result, str):
                    yield result
                    continue
                image, outputs = result
                if not outputs["map"].isfinite().all():
                    raise self._damaged()
                yield _Scored(image, float(outputs["score"][0]), outputs["map"][0].cpu().numpy())

    def _outputs(self, images: ImageSet) -> AnomalyOutputs:
        """Return the outputs for images that are known to be readable."""
        scores, maps = [], []
        for item, result in zip(images.items, self._scored(images), strict=True):
            if isinstance(result, str):
                raise unreadable_error(item.name, result)
            scores.append(result.score)
            maps.append(result.map)
        return AnomalyOutputs(np.array(scores), maps, float(self._network.threshold))

    def _evaluate(self, labelled: ImageSet | PixelStore) -> Evaluation[ImageSet, AnomalyOutputs]:
        store = labelled if isinstance(labelled, PixelStore) else build_store(labelled, THUMBNAIL_SIDE, self._scale)
        outputs = self._outputs(replace(store.images, skipped=()))
        return Evaluation(store.images, outputs, self._task.metrics(store.images, outputs, groups_of(store)))

    def _contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        network = self._network
        config = network.branch.to_json() | {
            "head": {"name": self.head, "memory": len(network.head.memory), "pools_all": network.head.pools_all},
            "preprocessing": {"frame": "whole", "depth": asdict(self._scale)},
        }
        return config, network.state_dict()

    @classmethod
    def _from_contents(
        cls, task: Anomaly, config: dict[str, Any], weights: Mapping[str, Tensor], inference: Inference
    ) -> Self:
        branch, head = TiledBranch.from_json(config), config["head"]
        if not 0 <= head["memory"] <= _MOST_MEMORY_PATCHES:
            raise ValueError(f"a memory cannot have {head['memory']} patches")
        network = AnomalyNetwork(branch, AnomalyHead(sum(branch.widths), head["memory"], bool(head["pools_all"])))
        network.load_state_dict(weights)
        scale = DepthScale.from_json(config["preprocessing"]["depth"])
        return cls(task, network, head=str(head["name"]), scale=scale, inference=inference)
