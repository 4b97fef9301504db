"""A branch is the one place where pixels become features, in fitting, predicting and an exported model alike."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.errors import look_up
from regraft.networks.augment.fixed import FIXED_VIEWS
from regraft.networks.encoders.encoder import Encoder, EncoderSpec
from regraft.networks.pooling import Pooling


class Branch(nn.Module):
    """An encoder at its own image size, the stages that are read from it, and the views that they are averaged over.

    `is_adapted` marks an encoder that was trained on the labels in hand, whose features cannot be used to check them.
    """

    def __init__(
        self,
        encoder: Encoder,
        stages: Sequence[str],
        pooling: Pooling = "mean",
        views: Sequence[str] = ("plain",),
        *,
        is_adapted: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.stages = tuple(stages)
        self.pooling = pooling
        self.views = tuple(views)
        self.is_adapted = is_adapted
        self.size = encoder.spec.size
        self.shapes = [encoder.feature_shape(stage, pooling) for stage in stages]
        self._transforms = [look_up("view", view, FIXED_VIEWS) for view in views]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each stage's features, for images of (batch, 3, height, width) with values from 0 to 1."""
        images = self.resized(images)
        by_view = [self.encoder.features(view(images), self.stages, self.pooling) for view in self._transforms]
        if len(by_view) == 1:
            return by_view[0]
        return [torch.stack(stage).mean(dim=0) for stage in zip(*by_view, strict=True)]

    def resized(self, images: Tensor) -> Tensor:
        size = (self.size, self.size)
        return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear", antialias=True)

    def changed(self, *, stages: Sequence[str] | None = None, views: Sequence[str] | None = None) -> "Branch":
        """Return a branch on the same encoder that reads other stages, or averages over other views."""
        return Branch(
            self.encoder, stages or self.stages, self.pooling, views or self.views, is_adapted=self.is_adapted
        )

    def to_json(self) -> dict[str, Any]:
        encoder = asdict(self.encoder.spec)
        return {"encoder": encoder, "stages": self.stages, "pooling": self.pooling, "views": self.views}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Branch":
        """Return the same branch with random weights."""
        if not (stored["stages"] and stored["views"]):
            raise ValueError("a branch has no stages or no views")
        encoder = Encoder(EncoderSpec.from_json(stored["encoder"]))
        return cls(encoder, stored["stages"], stored["pooling"], stored["views"])
