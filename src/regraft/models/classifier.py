"""A classifier as one module: a list of branches, and one head on all that they give."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.augment.fixed import FIXED_VIEWS
from regraft.base.errors import look_up
from regraft.models.out_of_distribution import OutOfDistributionDetector, joint_embedding
from regraft.networks.encoder import Encoder, EncoderSpec
from regraft.networks.head_table import HeadSpec, build_head
from regraft.networks.heads import Head
from regraft.networks.pooling import Pooling


class Branch(nn.Module):
    """An encoder at its own size, the stages that are read from it, and the views that they are averaged over."""

    def __init__(
        self, encoder: Encoder, stages: Sequence[str], pooling: Pooling = "mean", views: Sequence[str] = ("plain",)
    ) -> None:
        super().__init__()
        self.encoder, self.stages, self.pooling, self.views = encoder, tuple(stages), pooling, tuple(views)
        self.shapes = [encoder.feature_shape(stage, pooling) for stage in stages]
        self.changes = [look_up("view", view, FIXED_VIEWS) for view in views]

    def resized(self, images: Tensor) -> Tensor:
        size = (self.encoder.spec.size,) * 2
        return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear", antialias=True)

    def forward(self, images: Tensor) -> list[Tensor]:
        images = self.resized(images)
        by_view = [self.encoder.features(change(images), self.stages, self.pooling) for change in self.changes]
        return [torch.stack(stage).mean(0) for stage in zip(*by_view, strict=True)]

    def to_json(self) -> dict[str, Any]:
        return {
            "encoder": asdict(self.encoder.spec),
            "stages": self.stages,
            "pooling": self.pooling,
            "views": self.views,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Branch":
        if not (stored["stages"] and stored["views"]):
            raise ValueError("a branch has no stages or no views")
        return cls(
            Encoder(EncoderSpec.from_json(stored["encoder"])), stored["stages"], stored["pooling"], stored["views"]
        )


def head_on(branches: Sequence[Branch], name: str, classes: int) -> Head:
    shapes = [shape for branch in branches for shape in branch.shapes]
    return build_head(HeadSpec(name, shapes, classes, max(branch.encoder.spec.size for branch in branches)))


class Classifier(nn.Module):
    """Images between 0 and 1 in; calibrated logits, and whether each image is unfamiliar, out."""

    logit_factor: Tensor

    def __init__(
        self, branches: Sequence[Branch], head_name: str, head: Head, familiarity: OutOfDistributionDetector
    ) -> None:
        super().__init__()
        self.branches, self.head_name, self.head, self.familiarity = (
            nn.ModuleList(branches),
            head_name,
            head,
            familiarity,
        )
        self.size = max(branch.encoder.spec.size for branch in branches)
        self.register_buffer("logit_factor", torch.tensor(1.0))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, likeness = self.logits_and_likeness(images)
        with torch.autocast(images.device.type, enabled=False):
            return logits, self.familiarity(likeness)

    def logits_and_likeness(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = [each for branch in self.branches for each in branch(images)]
        with torch.autocast(images.device.type, enabled=False):
            embeddings, compared = self.head.embed(features), self.familiarity.compared
            likeness = embeddings if compared is None else joint_embedding([features[place] for place in compared])
            return self.head.classifier(embeddings) * self.logit_factor, likeness

    def to_json(self) -> dict[str, Any]:
        return {
            "branches": [branch.to_json() for branch in self.branches],  # type: ignore[operator]
            "head": {
                "name": self.head_name,
                "references": len(self.familiarity.references),
                "compared": self.familiarity.compared,
            },
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], classes: int) -> "Classifier":
        """The same classifier, with random weights."""
        branches, name = [Branch.from_json(branch) for branch in stored["branches"]], stored["head"]["name"]
        head = head_on(branches, name, classes)
        compared, shapes = stored["head"].get("compared"), [shape for branch in branches for shape in branch.shapes]
        width = head.width if compared is None else sum(shapes[place][0] for place in compared)
        return cls(
            branches, name, head, OutOfDistributionDetector(torch.zeros(stored["head"]["references"], width), compared)
        )
