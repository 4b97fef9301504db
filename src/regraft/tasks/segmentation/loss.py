"""What the heads minimise."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from regraft.networks.augment.views import as_images
from regraft.tasks.segmentation.network import CELL
from regraft.train.objective import Objective


class SegmentationLoss(Objective):
    """Cross-entropy plus the Dice loss, which counts small classes as much as large ones, over the labelled pixels."""

    def __init__(self, heads: nn.ModuleList) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        losses = []
        for head, patches, pixels, masks in zip(self.heads, *(each.unbind(1) for each in views), strict=True):
            logits = head(head.coarse(patches.permute(0, 3, 1, 2)), as_images(pixels))  # type: ignore[operator]
            losses.append(_loss(logits.float().contiguous(), masks))
        return torch.stack(losses).mean()


def _loss(logits: Tensor, masks: Tensor) -> Tensor:
    crops, classes, rows, columns = logits.shape
    in_cells = torch.pixel_unshuffle(masks[:, None].long().clamp(max=classes), CELL)
    truth = logits.new_zeros(crops, classes + 1, rows, columns)  # each class's share of each cell
    truth = truth.scatter_add_(1, in_cells, logits.new_full(in_cells.shape, 1 / CELL**2))[:, :classes]
    log_chances, sizes = logits.log_softmax(dim=1), truth.sum(dim=(0, 2, 3))
    chances = log_chances.exp() * truth.sum(dim=1, keepdim=True)
    cross_entropy = -(log_chances * truth).sum() / sizes.sum().clamp(min=1)
    dice = (2 * (chances * truth).sum(dim=(0, 2, 3)) + 1) / (chances.sum(dim=(0, 2, 3)) + sizes + 1)
    return cross_entropy + ((1 - dice) * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)
