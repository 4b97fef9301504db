"""What the heads minimise."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from regraft.networks.augment.views import as_images
from regraft.tasks.segmentation.network import CELL
from regraft.train.objective import Objective

_CONTRAST, _BRIGHTNESS, _TINT = 0.2, 0.06, 0.015  # the spreads of each crop's changes
_SHRINKING = 0.7  # the weight of `_overreach`
_SHRINKING_FROM = 0.2  # the share of the run over which that weight sets in


class SegmentationLoss(Objective):
    """Cross-entropy plus the Dice loss, which counts small classes as much as large ones, over the labelled pixels."""

    progress: Tensor

    def __init__(self, heads: nn.ModuleList, are_strokes: bool) -> None:
        super().__init__()
        self.heads, self.are_strokes = heads, are_strokes
        self.register_buffer("progress", torch.tensor(0.0))

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        losses = []
        for head, patches, pixels, masks in zip(self.heads, *(each.unbind(1) for each in views), strict=True):
            logits = head(head.coarse(patches.permute(0, 3, 1, 2)), _relit(as_images(pixels)))  # type: ignore[operator]
            log_chances = logits.contiguous().log_softmax(dim=1)
            truth = _shares_of_cells(masks, log_chances)
            loss = _cross_entropy_and_dice(log_chances, truth)
            if self.are_strokes:
                loss = loss + _SHRINKING * (self.progress / _SHRINKING_FROM).clamp(max=1) * _overreach(
                    log_chances, truth
                )
            losses.append(loss)
        return torch.stack(losses).mean()

    def after_step(self, progress: float) -> None:
        self.progress.fill_(progress)


def _relit(crops: Tensor) -> Tensor:
    """Return crops in other light. Their patches stay as they were, so this costs the encoder nothing."""
    mean, noise = crops.mean(dim=(1, 2, 3), keepdim=True), torch.randn(len(crops), 5, 1, 1, device=crops.device)
    contrast, brightness, tint = noise.split([1, 1, 3], dim=1)
    return (crops - mean) * (_CONTRAST * contrast).exp() + (mean + _BRIGHTNESS * brightness + _TINT * tint)


def _shares_of_cells(masks: Tensor, logits: Tensor) -> Tensor:
    """Return each class's share of each cell, in the shape of the logits. Unlabelled pixels count for no class."""
    crops, classes, rows, columns = logits.shape
    in_cells = torch.pixel_unshuffle(masks[:, None].long().clamp(max=classes), CELL)
    shares = logits.new_zeros(crops, classes + 1, rows, columns)
    return shares.scatter_add_(1, in_cells, logits.new_full(in_cells.shape, 1 / CELL**2))[:, :classes]


def _cross_entropy_and_dice(log_chances: Tensor, truth: Tensor) -> Tensor:
    chances, sizes = log_chances.exp() * truth.sum(dim=1, keepdim=True), truth.sum(dim=(0, 2, 3))
    cross_entropy = -(log_chances * truth).sum() / sizes.sum().clamp(min=1)
    dice = (2 * (chances * truth).sum(dim=(0, 2, 3)) + 1) / (chances.sum(dim=(0, 2, 3)) + sizes + 1)
    return cross_entropy + ((1 - dice) * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)


def _overreach(log_chances: Tensor, truth: Tensor) -> Tensor:
    """Return a cost for the area that is given to classes which fill more of the strokes than of the crops.

    People paint a larger part of a small class than of a large one, and nothing near its edges. Without this cost, a
    head finds two to four times too much of it.
    """
    found, painted = log_chances.exp().mean(dim=(0, 2, 3)), truth.sum(dim=(0, 2, 3))
    return (found * ((painted / painted.sum().clamp(min=1) + 0.01) / (found.detach() + 0.01)).log()).sum()
