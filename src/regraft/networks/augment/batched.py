"""Augmentation on a GPU: the CPU kernel's steps as tensor operations on a batch, with random parameters per image.

The draws stay on the host, so choosing the images that a step applies to never waits for the device.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.networks.augment.draws import CONTRAST, GREY_WEIGHTS, HUE, SATURATION, blur_radius


@torch.autocast("cuda", enabled=False)
def render(pixels: Tensor, draws: np.ndarray, size: int) -> Tensor:
    """Return (images, 3, size, size) float32 from 0 to 1, from (images, side, side, 3) uint8 on the same device."""
    images = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    all_images = np.ones(len(draws), bool)
    square = np.ones(len(draws), np.float32)  # the aspect ratio after cropping
    images = _apply(images, draws["turn_source"] != 0, _rotate, draws["turn_source"], draws["aspect"])
    images = _apply(images, draws["hole"][:, 2] > 0, _cut_out, draws["hole"])
    images = _apply(images, all_images, partial(_resized_crop, size=size), draws["box"], draws["flip"])
    images = _apply(images, draws["turn_crop"] != 0, _rotate, draws["turn_crop"], square)
    for steps in draws["order"].T:
        amounts = draws["amounts"][np.arange(len(draws)), steps]
        jittered = draws["jitter"] != 0
        grey_weights = (1 - amounts) * (steps == SATURATION)
        mean_weights = (1 - amounts) * (steps == CONTRAST)
        images = _apply(images, jittered & (steps != HUE), _blend, amounts, grey_weights, mean_weights)
        images = _apply(images, jittered & (steps == HUE) & (amounts != 0), _shift_hue, amounts)
    images = _apply(images, draws["grey"] != 0, lambda chosen: _grey(chosen).expand_as(chosen))
    images = _apply(images, draws["sigma"] > 0, _blur, draws["sigma"])
    images = _apply(images, draws["solarise"] != 0, lambda chosen: torch.minimum(chosen, 1 - chosen))
    images = _apply(images, draws["turn_view"] != 0, _rotate, draws["turn_view"], square)
    return images.contiguous(memory_format=torch.channels_last)


def _apply(images: Tensor, chosen: np.ndarray, step: Callable[..., Tensor], *values: np.ndarray) -> Tensor:
    """Return the batch with `step` applied to the chosen images, each with its own row of `values`."""

    def sent(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(images.device, non_blocking=images.is_cuda)

    if not chosen.any():
        return images
    arguments = [sent(value[chosen].astype(np.float32)) for value in values]
    if chosen.all():
        return step(images, *arguments).contiguous()
    rows = sent(np.flatnonzero(chosen))
    return images.index_copy_(0, rows, step(images[rows], *arguments))


def _per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _rotate(images: Tensor, angles: Tensor, aspects: Tensor) -> Tensor:
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    matrices = torch.stack([cos, -sin / aspects, zero, sin * aspects, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode="nearest", align_corners=False)


def _cut_out(images: Tensor, holes: Tensor) -> Tensor:
    offsets = torch.arange(images.shape[2], device=images.device) - holes[:, :2, None]
    inside = (offsets >= 0) & (offsets < holes[:, 2:, None])
    return images.masked_fill(inside[:, None, 0, :, None] & inside[:, None, 1, None, :], 0)


def _resized_crop(images: Tensor, boxes: Tensor, flips: Tensor, size: int) -> Tensor:
    rows = _resize_matrices(boxes[:, 0], boxes[:, 2], images.shape[2], size)
    columns = _resize_matrices(boxes[:, 1], boxes[:, 3], images.shape[2], size)
    columns = torch.where(flips.view(-1, 1, 1) > 0, columns.flip(1), columns)
    return rows[:, None] @ (images.flatten(1, 2) @ columns.mT).unflatten(1, (3, -1))


def _resize_matrices(starts: Tensor, lengths: Tensor, side: int, size: int) -> Tensor:
    """Return the (images, size, side) weights of an antialiased linear resize of each crop along one axis."""
    starts, lengths = starts.view(-1, 1, 1), lengths.view(-1, 1, 1)
    places = torch.arange(side, device=starts.device)
    centres = (torch.arange(size, device=starts.device)[:, None] + 0.5) * (lengths / size) - 0.5
    weights = (1 - (places - centres).abs() / (lengths / size).clamp(min=1)).clamp(min=0) * (places < lengths)
    weights = weights / weights.sum(dim=2, keepdim=True)
    in_box = (places - starts).long()  # so far the weights count pixels from the start of the crop
    return weights.gather(2, in_box.clamp(0, side - 1).expand_as(weights)) * ((in_box >= 0) & (in_box < side))


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * GREY_WEIGHTS[0]).add_(green, alpha=GREY_WEIGHTS[1]).add_(blue, alpha=GREY_WEIGHTS[2])


def _blend(images: Tensor, image_weight: Tensor, grey_weight: Tensor, mean_weight: Tensor) -> Tensor:
    """Return a weighted sum of the image, its greyscale and its mean: brightness, saturation or contrast."""
    grey = _grey(images)
    shared = torch.addcmul(_per_image(mean_weight) * grey.mean((2, 3), keepdim=True), _per_image(grey_weight), grey)
    return torch.addcmul(shared, _per_image(image_weight), images).clamp_(0, 1)


def _shift_hue(images: Tensor, shifts: Tensor) -> Tensor:
    """Return the images with their HSV hue shifted, by shares of the colour circle."""
    red, green, blue = images.split(1, dim=1)
    low, high = images.aminmax(dim=1, keepdim=True)
    chroma = high - low
    lead = torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sectors = torch.where(high == red, green - blue, lead) / (chroma + 1e-12) + 6 * _per_image(shifts)
    centres = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    return high - chroma * (((sectors - centres + 3) % 6 - 3).abs() - 1).clamp(0, 1)


def _blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Return the images under a separable Gaussian blur with mirrored edges, each with its own sigma."""
    radius = blur_radius(images.shape[2])
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    weights = (-0.5 * (offsets / sigmas[:, None]) ** 2).softmax(dim=1)[:, None].expand(-1, 3, -1).flatten(0, 1)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, weights[:, None, :, None], groups=len(weights))
    return F.conv2d(planes, weights[:, None, None, :], groups=len(weights)).reshape(images.shape)
