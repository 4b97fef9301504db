"""Heads that judge an image by its most telling patches, where a mean over the frame would drown a small detail."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.networks.encoders.encoder import PIXELS, POOLED, Encoder
from regraft.networks.heads import Head

# How much of the image's mean patch is taken from each patch. Without most of it, lighting and the kind of surface no
# longer hide a local fault. The rest still shows a change of the whole frame.
_CENTRING = 0.75
_TOP_SHARE = 0.01
_MOST_TOP_PATCHES = 10  # a defect does not grow with the frame
_PATCH_SIDES = (8, 16)  # pixels. Finer maps say little, and coarser ones lose small details.
_STAGES = 3
_PATCHES_AT_ONCE = 2048


def patch_stages(encoder: Encoder, cut: str | None) -> list[str]:
    """Return the stages whose patches are read: the deepest three, up to the cut, that are fine enough."""
    maps = [stage for stage in encoder.stages_through(cut or POOLED) if stage not in (PIXELS, POOLED)]
    if not maps:
        raise RegraftError(f"Patches are read from a network's stages, and --cut {cut} leaves none. Leave it out.")
    suited = [
        stage for stage in maps if _PATCH_SIDES[0] <= patch_side(encoder, stage) <= _PATCH_SIDES[1] or stage == cut
    ]
    return suited[-_STAGES:] or maps[-1:]


def patch_side(encoder: Encoder, stage: str) -> int:
    """Return how many pixels lie between two patches of a stage."""
    return round(encoder.spec.size / encoder.shapes[stage][1])


def joined_maps(maps: Sequence[Tensor], side: int) -> Tensor:
    """Return the stages on one grid, as (images, channels, side, side). Each stage's part of a patch has length 1."""
    alike = [each if each.shape[2] == side else F.interpolate(each, (side, side), mode="bilinear") for each in maps]
    return torch.cat([F.normalize(each, dim=1) for each in alike], dim=1)


def centred_patches(maps: Tensor) -> Tensor:
    """Return joined maps as (images, patches, channels), each patch relative to its own image."""
    patches = maps.flatten(2).transpose(1, 2)
    return patches - _CENTRING * patches.mean(dim=1, keepdim=True)


def top_count(patches: int) -> int:
    """Return how many of an image's highest patches make its score."""
    return max(1, min(_MOST_TOP_PATCHES, round(_TOP_SHARE * patches)))


def top_mean(scores: Tensor, dim: int = -1) -> Tensor:
    return scores.topk(top_count(int(scores.shape[dim])), dim=dim).values.mean(dim=dim)


def squared_distances(patches: Tensor, memory: Tensor) -> Tensor:
    """Return (..., patches, memory) for vectors in the last dimension."""
    return F.linear(patches, -2 * memory, memory.square().sum(dim=1)) + patches.square().sum(dim=-1, keepdim=True)


class AnomalyHead(nn.Module):
    """A score for each patch: a linear function of it, plus its squared distance from the nearest one in a memory.

    The image's score is the mean of its highest patches, or with `pools_all` of all. An empty memory adds nothing.
    """

    scales: Tensor  # of each channel, which give the stages an equal say
    weight: Tensor
    bias: Tensor
    memory: Tensor
    memory_weight: Tensor

    def __init__(self, channels: int, memory_size: int, pools_all: bool) -> None:
        super().__init__()
        self.pools_all = pools_all
        self.register_buffer("scales", torch.ones(channels))
        self.register_buffer("weight", torch.zeros(channels))
        self.register_buffer("bias", torch.tensor(0.0))
        self.register_buffer("memory", torch.zeros(memory_size, channels))
        self.register_buffer("memory_weight", torch.tensor(1.0))

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores of the images and of their patches, given what `centred_patches` gives."""
        patches = patches * self.scales
        scores = F.linear(patches, self.weight[None])[..., 0] + self.bias
        if len(self.memory):
            nearest = [squared_distances(part, self.memory).amin(dim=2) for part in patches.split(_PATCHES_AT_ONCE, 1)]
            scores = scores + self.memory_weight * torch.cat(nearest, dim=1)
        return scores.mean(dim=1) if self.pools_all else top_mean(scores), scores


class PatchHead(Head):
    """A linear filter for each class, whose highest responses over the patches a linear layer then weighs."""

    classifier: nn.Linear

    def __init__(self, shapes: Sequence[tuple[int, ...]], classes: int) -> None:
        super().__init__()
        self.side = max(shape[1] for shape in shapes)
        self.filters = nn.Linear(sum(shape[0] for shape in shapes), classes)
        self.width, self.classifier = classes, nn.Linear(classes, classes)

    def embed(self, features: Sequence[Tensor]) -> Tensor:
        return top_mean(self.filters(centred_patches(joined_maps(features, self.side))), dim=1)
