"""A frozen encoder and the light heads, from frames to the objects that are counted."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regraft.features.tiled import TiledBranch
from regraft.tasks.detection.light.boxes import picked
from regraft.tasks.detection.light.finding import found_by
from regraft.tasks.detection.light.head import LightHead


class LightNetwork(nn.Module):
    """Tiles are joined before any object is looked for, so a seam can neither lose one nor count it twice."""

    thresholds: Tensor  # a copy of the task's, for an export

    def __init__(self, branch: TiledBranch, classes: int, heads: int, most_objects: int) -> None:
        super().__init__()
        self.branch, self.most_objects = branch, most_objects
        self.heads: Any = nn.ModuleList(
            LightHead(sum(branch.widths), classes, branch.tiling.stride) for _ in range(heads)
        )
        self.register_buffer("thresholds", torch.zeros(classes), persistent=False)

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """Return `found`, and the counted objects' `boxes`, `scores`, `labels` and `counts`. Spare rows score 0."""
        found = self.found(frames)
        scores, labels = found["class_scores"].max(dim=2)
        is_counted = scores >= self.thresholds[labels]
        order = (scores + is_counted).topk(scores.shape[1]).indices
        scores, labels, is_counted = (picked(each, order) for each in (scores, labels, is_counted))
        found |= {name: picked(found[name], order) for name in ("all_boxes", "class_scores", "masks")}
        labels = torch.where(is_counted, labels, -1)
        return found | {
            "boxes": found["all_boxes"] * is_counted[..., None],
            "scores": scores * is_counted,
            "labels": labels,
            "counts": (labels[..., None] == torch.arange(len(self.thresholds), device=labels.device)).sum(dim=1),
        }

    def found(
        self, frames: Tensor, only: int | None = None, patches: Tensor | None = None, most: int = 0
    ) -> dict[str, Tensor]:
        """Return what all heads find, or `only` one. Cached (images, rows, columns, channels) `patches` save time."""
        heads: Sequence[LightHead] = list(self.heads) if only is None else [self.heads[only]]

        def reduced(patches: Tensor) -> Tensor:
            return torch.cat([head.reduced(patches) for head in heads], dim=1)

        def encode(tiles: Tensor) -> Tensor:
            return reduced(self.branch.of_tiles(tiles).permute(0, 2, 3, 1))

        joined = self.branch.tiling.mapped(encode, frames) if patches is None else reduced(patches)
        parts = joined.chunk(len(heads), dim=1)
        surveys = [head.survey(part, frames) for head, part in zip(heads, parts, strict=True)]
        return found_by(heads, surveys, frames, most or self.most_objects)
