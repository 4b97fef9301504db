"""One head of the light detector. It proposes boxes at the peaks of a heat map, and then takes a close look at each.

The close look resizes a box and its surroundings to a fixed grid. So what it learns of edges holds for objects of any
size, and a few objects, each shifted, stretched and turned in many ways, are enough to learn it from.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.tasks.detection.light.boxes import around, centres, cut_out, pooled, sampling_weights, sides

CONTEXT = 1.6  # the side of a close look, in sides of its box
GRID = 16  # cells along that side. Pixels and masks have twice as many.
_WIDE, _NARROW = 64, 32  # channels
_DROPOUT = 0.15
_LINEAR_GAIN = 0.2  # the linear scores sum many features, so the same learning rate would move them too fast
_USUAL_SIDE = 5.0  # cells of a heat map, for the box that an untrained head proposes


def _block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, *_activation(outputs))


def _activation(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


class Level(NamedTuple):
    """A heat map of centres, with a box for each cell."""

    heat: Tensor  # logits, (images, rows, columns)
    boxes: Tensor  # (images, rows * columns, 4), in pixels
    places: Tensor  # the cells' middles, (rows * columns, 2)
    cell: int  # pixels


class Survey(NamedTuple):
    """What a head makes of whole frames."""

    small: Tensor  # a heat and four numbers of a box for each cell, for small objects
    large: Tensor
    features: Tensor  # of each patch, for the close looks
    class_logits: Tensor  # of each patch


class Windows(NamedTuple):
    """What any head needs for a close look at some boxes."""

    boxes: Tensor  # (images, boxes, 4), with their context
    pixels: Tensor
    grid: tuple[Tensor, Tensor]  # the weights that take the patches to the grid
    middle: tuple[Tensor, Tensor]  # those that average them over the box

    @classmethod
    def on(cls, frames: Tensor, boxes: Tensor, stride: int) -> "Windows":
        """A box whose corners are swapped is seen mirrored."""
        seen, patches = (
            around(centres(boxes), CONTEXT * sides(boxes)),
            (frames.shape[3] // stride, frames.shape[2] // stride),
        )
        middle = around(centres(boxes), 0.5 * sides(boxes))  # the filter reaches half as far again on each side
        weights = sampling_weights(seen / stride, GRID, *patches), sampling_weights(middle / stride, 1, *patches)
        return cls(seen, cut_out(_centred(frames), seen, 2 * GRID), *weights)

    def corners(self, edges: Tensor) -> Tensor:
        """Return the boxes in the frames' pixels that have these shares of the windows for edges."""
        return self.boxes[..., :2].repeat(1, 1, 2) + edges * sides(self.boxes).repeat(1, 1, 2)


class Look(NamedTuple):
    """What a head makes of some windows. Each field starts with (images, boxes)."""

    edges: Tensor  # of the corrected box, as shares of the window
    quality: Tensor  # the logit of how well the box that was given fits an object
    class_logits: Tensor
    masks: Tensor  # logits, on a grid over the window


class LightHead(nn.Module):
    mean: Tensor  # of each channel of the patches
    scale: Tensor

    def __init__(self, channels: int, classes: int, stride: int) -> None:
        super().__init__()
        self.stride, self.cell = stride, stride if stride % 2 else stride // 2
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("scale", torch.ones(channels))
        self.projection = nn.Parameter(torch.randn(_WIDE, channels) / channels**0.5)
        self.linear = nn.Parameter(torch.zeros(classes, channels))
        self.of_patches = _activation(_WIDE)
        self.surroundings = nn.ModuleList(_block(_WIDE, _WIDE, dilation=dilation) for dilation in (1, 2, 3))
        self.merged = _block(_WIDE, _WIDE)
        self.narrowed = nn.Conv2d(_WIDE, 2 * _NARROW, 1)
        self.of_pixels = nn.Conv2d(3, _NARROW, self.cell, self.cell)
        self.small = nn.Sequential(_activation(_NARROW), _block(_NARROW, _NARROW), nn.Conv2d(_NARROW, 5, 1))
        self.large = nn.Conv2d(_WIDE, 5, 1)
        for last in (self.small[-1], self.large):
            last.get_parameter("weight").data *= 0.1
            last.get_parameter("bias").data = torch.tensor([-3.0, 0, 0, 0, 0])
        self.close_look = CloseLook(classes)

    def reduced(self, patches: Tensor) -> Tensor:
        """Return a few channels and the class logits for each of the (images, rows, columns, channels) patches.

        Standardising and dropout are folded into the weights, which are far fewer than the patches' values.
        """
        weights = torch.cat([self.projection, _LINEAR_GAIN * self.linear])
        weights = weights * F.dropout(self.scale, _DROPOUT, self.training)
        patches = patches if torch.is_autocast_enabled(patches.device.type) else patches.float()
        return F.linear(patches, weights, -(weights * self.mean).sum(dim=1)).permute(0, 3, 1, 2)

    def survey(self, reduced: Tensor, frames: Tensor) -> Survey:
        near = self.of_patches(reduced[:, :_WIDE])
        rows, columns = near.shape[2:]
        far = F.avg_pool2d(F.pad(near, (0, 1, 0, 1)), 2)
        for block in self.surroundings:
            far = far + block(far)
        near = near + self.merged(near + F.interpolate(far, (rows, columns), mode="bilinear"))
        for_heat, for_looks = self.narrowed(near).chunk(2, dim=1)
        fine = self.of_pixels(_centred(frames))
        fine = fine + F.interpolate(for_heat, fine.shape[2:], mode="bilinear")
        return Survey(self.small(fine).float(), self.large(far).float(), for_looks, reduced[:, _WIDE:])

    def levels(self, small: Tensor, large: Tensor) -> list[Level]:
        return [_level(small, self.cell), _level(large, 2 * self.stride)]

    def look(self, survey: Survey, windows: Windows, transposed: bool = False) -> Look:
        inputs = [each.flatten(0, 1) for each in (pooled(survey.features, *windows.grid), windows.pixels)]
        inputs = [each.transpose(1, 2) if transposed else each for each in inputs]
        outputs = self.close_look(*(each.contiguous().permute(0, 3, 1, 2) for each in inputs))
        edges, scores, masks = (each.unflatten(0, (-1, windows.boxes.shape[1])) for each in outputs)
        if transposed:
            edges, masks = edges[..., [1, 0, 3, 2]], masks.mT
        linear = pooled(survey.class_logits, *windows.middle).flatten(2)
        return Look(edges, scores[..., 0], scores[..., 1:] + linear.float(), masks)


def _centred(frames: Tensor) -> Tensor:
    return 4 * (frames - 0.45)


def _level(outputs: Tensor, cell: int) -> Level:
    ys, xs = torch.meshgrid(*(torch.arange(n, device=outputs.device) for n in outputs.shape[2:]), indexing="ij")
    places = (torch.stack([xs, ys], dim=-1).flatten(0, 1) + 0.5) * cell
    shifts, growths = outputs[:, 1:].flatten(2).mT.chunk(2, dim=-1)
    lengths = _USUAL_SIDE * cell * growths.clamp(-3, 3).exp()
    return Level(outputs[:, 0], around(places + 0.25 * shifts * lengths, lengths), places, cell)


class CloseLook(nn.Module):
    """A small U-Net over a box's features and pixels.

    Each edge is the mean of a distribution over the grid's columns or rows (Sun et al., 2018, integral regression).
    """

    shares: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.of_pixels = nn.Conv2d(3, _NARROW, 4, 2, 1)
        self.position = nn.Parameter(0.1 * torch.randn(1, _NARROW, GRID, GRID))
        self.fine = nn.Sequential(_activation(_NARROW), _block(_NARROW, _NARROW))
        self.coarse = nn.Sequential(_block(_NARROW, 48, stride=2), _block(48, 48, dilation=2))
        self.back = nn.Conv2d(48, _NARROW, 1)
        self.maps = nn.Sequential(_block(_NARROW, _NARROW), nn.Conv2d(_NARROW, 8, 1))
        self.summary = _block(48, _WIDE, stride=2)
        self.scores = nn.Linear(2 * _WIDE, 1 + classes)
        self.register_buffer("shares", (torch.arange(GRID) + 0.5) / GRID, persistent=False)
        margin = (1 - 1 / CONTEXT) / 2
        unchanged = torch.tensor([margin, margin, 1 - margin, 1 - margin])
        self.prior = nn.Parameter(-0.5 * ((self.shares - unchanged[:, None]) / 0.12) ** 2)

    def forward(self, features: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the four edges as shares of the grid, the logits of quality and classes, and those of the mask."""
        fine = self.fine(self.of_pixels(pixels) + features + self.position.to(features.dtype))
        coarse = self.coarse(fine)
        maps = self.maps(fine + F.interpolate(self.back(coarse), scale_factor=2.0)).float()
        across, down = maps[:, 0:4:2, 3:-3].mean(dim=2), maps[:, 1:4:2, :, 3:-3].mean(dim=3)
        logits = 3 * torch.stack([across, down], dim=2).flatten(1, 2) + self.prior
        summary = self.summary(coarse)
        scores = self.scores(torch.cat([summary.mean(dim=(2, 3)), summary[:, :, 1:3, 1:3].mean(dim=(2, 3))], dim=1))
        edges = (logits.softmax(dim=2) * self.shares).sum(dim=2)
        return edges, scores.float(), F.pixel_shuffle(maps[:, 4:], 2)[:, 0]
