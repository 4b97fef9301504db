"""The network of an anomaly model: patches in, a score for each and for the image out."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.features.tiled import TiledBranch
from regraft.networks.patches import squared_distances, top_mean

_MEMORY_AT_ONCE = 1024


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
            nearest = (squared_distances(patches, part).amin(dim=2) for part in self.memory.split(_MEMORY_AT_ONCE))
            scores = scores + self.memory_weight * reduce(torch.minimum, nearest)
        return self.pooled(scores), scores

    def pooled(self, patch_scores: Tensor) -> Tensor:
        return patch_scores.mean(dim=-1) if self.pools_all else top_mean(patch_scores)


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
