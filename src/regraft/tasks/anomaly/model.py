"""How an anomaly model scores an image, and how it is stored."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Tensor

from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.features.tiled import TiledBranch
from regraft.networks.runtime.inference import Inference
from regraft.tasks.anomaly.network import AnomalyHead, AnomalyNetwork
from regraft.tasks.anomaly.task import Anomaly, AnomalyPrediction, AnomalyScores
from regraft.tasks.drawing import Drawing
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.heat_maps import anomaly_heat, heat_map
from regraft.tasks.task import Outputs

_MOST_MEMORY_PATCHES = 100_000


class AnomalyModel(FittedModel[AnomalyPrediction, AnomalyScores]):
    """A fitted model that finds defects. `regraft.fit` and `regraft.load` return one for the task "anomaly".

    It has the members of a `regraft.Model`, but gives scores in place of probabilities. Its `classes` are the normal
    one and "defect", and `operating_point` holds the threshold between them.
    """

    task_definition: Anomaly
    network: AnomalyNetwork
    export_tolerance = 5e-3  # a score is a small difference of large distances

    def __init__(
        self, task: Anomaly, network: AnomalyNetwork, *, head: str, scale: DepthScale, inference: Inference
    ) -> None:
        super().__init__(
            task, network, head=head, cut=network.branch.branch.stages[-1], scale=scale, inference=inference
        )
        self.out_of_fold: list[dict[str, Any]] = []  # as `Model.out_of_fold`, with each image's `score`

    def run(self, images: ImageSet, draw: bool = False) -> Iterator[Outputs | str]:
        network = self.network
        for result in network.branch.each_frame(images, self.scale, self.inference, network, network):
            if isinstance(result, str):
                yield result
                continue
            image, batch = result
            if not batch["map"].isfinite().all():
                raise self.damaged()
            score, scores, is_defect = float(batch["score"][0]), batch["map"][0].cpu().numpy(), bool(batch["defect"][0])
            outputs: Outputs = {"score": score, "map": scores, "defect": is_defect}
            if draw:
                heat, caption = anomaly_heat(scores, float(network.threshold)), f"{self.classes[is_defect]} {score:.1f}"
                outputs["drawing"] = Drawing(heat_map(image, heat, caption), scores, image.size)
            yield outputs

    @property
    def frame(self) -> tuple[int, int]:
        return self.network.branch.tiling.usual_frame

    def export_facts(self) -> dict[str, Any]:
        return {"width": self.frame[0], "height": self.frame[1], "threshold": float(self.network.threshold)}

    def contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        network = self.network
        head = {"name": self.head, "memory": len(network.head.memory), "pools_all": network.head.pools_all}
        return network.branch.to_json() | {"head": head}, network.state_dict()

    @classmethod
    def from_contents(
        cls,
        task: Anomaly,
        config: dict[str, Any],
        weights: Mapping[str, Tensor],
        scale: DepthScale,
        inference: Inference,
    ) -> Self:
        branch, head = TiledBranch.from_json(config), config["head"]
        if not 0 <= head["memory"] <= _MOST_MEMORY_PATCHES:
            raise ValueError(f"a memory cannot have {head['memory']} patches")
        network = AnomalyNetwork(branch, AnomalyHead(sum(branch.widths), head["memory"], bool(head["pools_all"])))
        network.load_state_dict(weights)
        return cls(task, network, head=str(head["name"]), scale=scale, inference=inference)
