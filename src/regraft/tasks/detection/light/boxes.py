"""Arithmetic on boxes that are held as left, top, right and bottom, in operations that any runtime has."""

import torch
import torch.nn.functional as F
from torch import Tensor


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sides(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def areas(boxes: Tensor) -> Tensor:
    return sides(boxes)[..., 0] * sides(boxes)[..., 1]


def around(middles: Tensor, lengths: Tensor) -> Tensor:
    """Return the boxes with these centres and sides."""
    return torch.cat([middles - lengths / 2, middles + lengths / 2], dim=-1)


def corner_of(like: Tensor, width: int, height: int) -> Tensor:
    """Return the width and the height twice, in a way that leaves both free in an export."""
    return torch.stack([torch.scalar_tensor(side, device=like.device) for side in (width, height, width, height)])


def clipped(boxes: Tensor, width: int, height: int) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), corner_of(boxes, width, height))


def shared_areas(first: Tensor, second: Tensor) -> Tensor:
    lengths = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    return lengths[..., 0].clamp(min=0) * lengths[..., 1].clamp(min=0)


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection over union (IoU) of boxes whose shapes broadcast."""
    shared = shared_areas(first, second)
    return shared / (areas(first) + areas(second) - shared + 1e-6)


def picked(values: Tensor, places: Tensor) -> Tensor:
    """Return (images, picks, ...) of the (images, boxes, ...) values, at the (images, picks) places."""
    tail = values.shape[2:]
    return values.gather(1, places.reshape(*places.shape, *[1] * len(tail)).expand(-1, -1, *tail))


def grid_places(boxes: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """Return the x and the y of the middles of a grid's columns and rows in each box, each as (..., cells)."""
    shares = (torch.arange(cells, device=boxes.device) + 0.5) / cells
    places = boxes[..., :2, None] + sides(boxes)[..., None] * shares
    return places[..., 0, :], places[..., 1, :]


def sampling_weights(boxes: Tensor, cells: int, columns: int, rows: int) -> tuple[Tensor, Tensor]:
    """Return the (..., cells, columns) and (..., cells, rows) weights that resize a map's boxes to a grid.

    The boxes are in the map's cells. The filter is linear, and widens where it shrinks, so that nothing is skipped.
    """
    reaches, weights = (sides(boxes).abs() / cells).clamp(min=1)[..., None, None], []
    for axis, (places, length) in enumerate(zip(grid_places(boxes, cells), (columns, rows), strict=True)):
        reach, middles = reaches[..., axis, :, :], torch.arange(length, device=boxes.device) + 0.5
        weights.append((1 - (places[..., None] - middles).abs() / reach).clamp(min=0) / reach)
    return weights[0], weights[1]


def pooled(maps: Tensor, across: Tensor, down: Tensor) -> Tensor:
    """Return (images, boxes, cells, cells, channels) of maps, given their boxes' `sampling_weights`, as RoIAlign."""
    _, channels, _, columns = maps.shape
    strips = down.flatten(1, 2) @ maps.permute(0, 2, 3, 1).flatten(2)
    strips = strips.reshape(*down.shape[:3], columns, channels).transpose(2, 3).flatten(3)
    return (across @ strips).unflatten(3, (-1, channels)).transpose(2, 3)


def cut_out(pixels: Tensor, boxes: Tensor, cells: int) -> Tensor:
    """Return what `pooled` does, by sampling: its cost does not grow with the image."""
    height, width = pixels.shape[2:]
    xs, ys = grid_places(2 * boxes / corner_of(boxes, width, height) - 1, cells)
    grid = torch.stack(torch.broadcast_tensors(xs[..., None, :], ys[..., None]), dim=-1)
    samples = F.grid_sample(pixels.float(), grid.flatten(1, 2), align_corners=False)
    return samples.unflatten(2, (-1, cells)).permute(0, 2, 3, 4, 1)


def regridded(grids: Tensor, old: Tensor, new: Tensor, cells: int) -> Tensor:
    """Return square grids that cover the `old` boxes as grids that cover the `new` ones. Beyond the old lies 0."""
    side, start, length = grids.shape[-1], old[..., :2], sides(old).clamp(min=0.01)  # padding has no size
    within = (new - torch.cat([start, start], dim=-1)) / torch.cat([length, length], dim=-1) * side
    across, down = sampling_weights(within, cells, side, side)
    return down @ grids @ across.mT
