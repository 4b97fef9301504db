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


def patch_stages(encoder: Encoder, cut: str | None, count: int = _STAGES, coarsest: int = _PATCH_SIDES[1]) -> list[str]:
    """Return the stages whose patches are read: the deepest `count`, up to the cut, that are fine enough."""
    maps = [stage for stage in encoder.stages_through(cut or POOLED) if stage not in (PIXELS, POOLED)]
    if not maps:
        raise RegraftError(f"Patches are read from a network's stages, and --cut {cut} leaves none. Leave it out.")
    suited = [stage for stage in maps if _PATCH_SIDES[0] <= patch_side(encoder, stage) <= coarsest or stage == cut]
    return suited[-count:] or maps[-1:]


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
    if not isinstance(patches := scores.shape[dim], torch.SymInt):
        return scores.topk(top_count(int(patches)), dim=dim).values.mean(dim=dim)
    # In a graph for frames of any shape, their number of patches is known only when it runs.
    count = (_TOP_SHARE * torch.scalar_tensor(patches, dtype=torch.float64)).round().clamp(1, _MOST_TOP_PATCHES).float()
    highest = F.pad(scores.movedim(dim, -1), (0, _MOST_TOP_PATCHES), value=-1e30).topk(_MOST_TOP_PATCHES).values
    return (highest * (torch.arange(_MOST_TOP_PATCHES) < count)).sum(dim=-1) / count


def squared_distances(patches: Tensor, memory: Tensor) -> Tensor:
    """Return (..., patches, memory) for vectors in the last dimension."""
    return F.linear(patches, -2 * memory, memory.square().sum(dim=1)) + patches.square().sum(dim=-1, keepdim=True)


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
