"""A frozen encoder, and small heads that read both its patches and the pixels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.features.tiled import TiledBranch

CELL = 2  # the side in pixels of the cells that a head gives scores to
_HIDDEN, _WIDTH = 64, 16  # channels, for each patch and for each cell
_DROPOUT = 0.2
_LINEAR_GAIN = 0.1  # the linear scores sum many features, so the same learning rate would move them too fast
_REACH = 32  # pixels: further than a head's convolutions look
_PIXELS_A_STRIP = 2**20


def _block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel - 1) // 2, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class PixelHead(nn.Module):
    """Linear scores from the patches say what lies where. Convolutions that also see the pixels place the edges."""

    mean: Tensor  # of each channel of the patches
    scale: Tensor
    offsets: Tensor  # of each class's logit, which are set after training

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        self.register_buffer("offsets", torch.zeros(classes, 1, 1))
        self.dropout = nn.Dropout2d(_DROPOUT)
        self.linear = nn.Conv2d(channels, classes, 1)
        nn.init.zeros_(self.linear.weight)
        self.of_patches = nn.Sequential(_block(channels, _HIDDEN, 1), nn.Conv2d(_HIDDEN, _WIDTH, 1))
        self.of_pixels = nn.Sequential(_block(3, _WIDTH, 2 * CELL, CELL), nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1))
        self.of_both = nn.Sequential(
            nn.BatchNorm2d(_WIDTH),
            nn.ReLU(inplace=True),
            _block(_WIDTH, _WIDTH),
            _block(_WIDTH, _WIDTH, dilation=2),
            nn.Conv2d(_WIDTH, classes, 1),
        )

    def coarse(self, patches: Tensor) -> Tensor:
        """Return a few channels for each patch, and then its linear scores. Each patch is read by itself."""
        patches = self.dropout((patches - self.mean) * self.scale)
        return torch.cat([self.of_patches(patches), _LINEAR_GAIN * self.linear(patches)], dim=1)

    def forward(self, coarse: Tensor, pixels: Tensor) -> Tensor:
        """Return the logits, as (images, classes, rows, columns) of cells."""
        fine = self.of_pixels(4 * (pixels - 0.45))
        enlarged = F.interpolate(coarse, fine.shape[2:], mode="bilinear")
        return (self.of_both(fine + enlarged[:, :_WIDTH]) + enlarged[:, _WIDTH:]).float() + self.offsets


class SegmentationNetwork(nn.Module):
    """From frames with values between 0 and 1 to each class's probabilities, as the mean over the heads."""

    def __init__(self, branch: TiledBranch, classes: int, heads: int) -> None:
        super().__init__()
        self.branch = branch
        self.heads: Any = nn.ModuleList(PixelHead(sum(branch.widths), classes) for _ in range(heads))

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        probabilities = self._each(self._coarse(frames), frames, range(len(self.heads))).mean(dim=0)
        return {"probabilities": probabilities}

    def in_strips(self, frames: Tensor, heads: Sequence[int], pixels: int = _PIXELS_A_STRIP) -> tuple[Tensor, Tensor]:
        """Return the probabilities by some of the heads, and the share of each frame on which those disagree.

        The strips overlap by more than the heads see, so the result is that of `forward`, in bounded memory.
        """
        coarse, stride = self._coarse(frames), self.branch.tiling.stride
        margin, step = math.ceil(_REACH / stride) + 1, max(1, pixels // frames.shape[3] // stride)
        strips, disputed = [], []
        for start in range(0, coarse.shape[2], step):
            low, high = max(0, start - margin), start + step + margin
            each = self._each(coarse[:, :, low:high], frames[:, :, low * stride : high * stride], heads)
            each = each[..., (start - low) * stride // CELL :, :][..., : step * stride // CELL, :]
            strips.append(each.mean(dim=0))
            disputed.append((each - strips[-1]).abs().sum(dim=2).mean(dim=0) / 2)
        return torch.cat(strips, dim=2), torch.cat(disputed, dim=1).mean(dim=(1, 2))

    def strangeness(self, tile: Tensor) -> Tensor:
        """Return how far a tile's patches are from those of training: the Fréchet distance, channel by channel."""
        mean, scale = (self.heads[0].get_buffer(name) for name in ("mean", "scale"))
        spreads, means = torch.std_mean((self.branch.of_tiles(tile) - mean) * scale, dim=(2, 3), correction=0)
        return (means.square() + (spreads - 1).square()).mean()

    def _coarse(self, frames: Tensor) -> Tensor:
        def encode(tiles: Tensor) -> Tensor:
            patches = self.branch.of_tiles(tiles)
            return torch.cat([head.coarse(patches) for head in self.heads], dim=1)

        return self.branch.tiling.mapped(encode, frames)

    def _each(self, coarse: Tensor, frames: Tensor, heads: Sequence[int]) -> Tensor:
        parts = coarse.chunk(len(self.heads), dim=1)
        return torch.stack([self.heads[n](parts[n], frames) for n in heads]).softmax(dim=2)
