"""A classifier as one module: a list of branches, and one head on all that they give."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.base.errors import look_up
from regraft.fitted.familiarity import Familiarity
from regraft.models.encoder import Encoder, EncoderSpec
from regraft.models.head_table import HeadSpec, build_head
from regraft.models.heads import Head
from regraft.models.pooling import Pooling, pool, pooled_shape

_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda images: images,
    "mirrored": lambda images: images.flip(3),
}


class Branch(nn.Module):
    """An encoder at its own size, the stages that are read from it, and the views that they are averaged over."""

    def __init__(
        self, encoder: Encoder, stages: Sequence[str], pooling: Pooling = "mean", views: Sequence[str] = ("plain",)
    ) -> None:
        super().__init__()
        self.encoder, self.stages, self.pooling, self.views = encoder, tuple(stages), pooling, tuple(views)
        self.shapes = [pooled_shape(encoder.shapes[stage], pooling) for stage in stages]
        self.changes = [look_up("view", view, _VIEWS) for view in views]

    def forward(self, images: Tensor) -> list[Tensor]:
        size = self.encoder.spec.size
        if images.shape[2:] != (size, size):
            images = F.interpolate(images, (size, size), mode="bilinear", antialias=True)
        by_view = [self.encoder.maps(change(images), self.stages) for change in self.changes]
        return [
            torch.stack([pool(maps, self.pooling) for maps in stage]).mean(0) for stage in zip(*by_view, strict=True)
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "encoder": asdict(self.encoder.spec),
            "stages": self.stages,
            "pooling": self.pooling,
            "views": self.views,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Branch":
        return cls(
            Encoder(EncoderSpec.from_json(stored["encoder"])), stored["stages"], stored["pooling"], stored["views"]
        )


def head_on(branches: Sequence[Branch], name: str, classes: int) -> Head:
    shapes = [shape for branch in branches for shape in branch.shapes]
    return build_head(HeadSpec(name, shapes, classes, max(branch.encoder.spec.size for branch in branches)))


class Classifier(nn.Module):
    """Images between 0 and 1 in; calibrated logits, and whether each image is unfamiliar, out."""

    logit_factor: Tensor

    def __init__(self, branches: Sequence[Branch], head_name: str, head: Head, familiarity: Familiarity) -> None:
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
        features = [each for branch in self.branches for each in branch(images)]
        with torch.autocast(images.device.type, enabled=False):
            embeddings = self.head.embed(features)
            return self.head.classifier(embeddings) * self.logit_factor, self.familiarity(embeddings)

    def to_json(self) -> dict[str, Any]:
        return {
            "branches": [branch.to_json() for branch in self.branches],  # type: ignore[operator]
            "head": {"name": self.head_name, "references": len(self.familiarity.references)},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], classes: int) -> "Classifier":
        """The same classifier, with random weights."""
        branches, name = [Branch.from_json(branch) for branch in stored["branches"]], stored["head"]["name"]
        head = head_on(branches, name, classes)
        return cls(branches, name, head, Familiarity(torch.zeros(stored["head"]["references"], head.width)))
