"""What the heads learn: where centres lie, a box at each, and how to correct, judge, name and outline a box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from regraft.networks.augment.views import as_images
from regraft.tasks.detection.light.boxes import (
    areas,
    around,
    centres,
    clipped,
    overlaps,
    picked,
    regridded,
    shared_areas,
    sides,
)
from regraft.tasks.detection.light.finding import proposals, tidy
from regraft.tasks.detection.light.head import GRID, Level, LightHead, Survey, Windows
from regraft.train.objective import Objective

BOX_UNITS_A_PIXEL = 256  # boxes are passed as integers, because mixed precision would round floats
CROWD, PADDING = -1, -2  # in place of a class
_LEAST_VISIBLE = 0.6  # of an object that a crop cuts. With less, it is neither an object nor background.
_SIZES = ((0, 8), (5, 1e9))  # in patches, of the objects that each level proposes
_LOOKS = 40  # for each head in a step
_PROPOSED_SHARE = 0.4  # of the looks. The others are at labelled boxes that were moved.


class _Objects(NamedTuple):
    """The objects of some crops. Each field starts with (crops, objects)."""

    boxes: Tensor  # the part within the crop
    whole_boxes: Tensor
    classes: Tensor
    masks: Tensor  # over the whole boxes
    is_target: Tensor
    is_ignored: Tensor


class LightLoss(Objective):
    """The mean of the heads' losses, each on crops of its own."""

    def __init__(self, heads: nn.ModuleList, mirrors: bool) -> None:
        super().__init__()
        self.heads, self.mirrors = heads, mirrors

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        heads: Any = self.heads
        fields = len(views) // len(heads)
        crops = ([each.flatten(0, 1) for each in views[n * fields : (n + 1) * fields]] for n in range(len(heads)))
        return torch.stack([self._loss(head, *own) for head, own in zip(heads, crops, strict=True)]).mean()

    def _loss(
        self, head: LightHead, patches: Tensor, pixels: Tensor, boxes: Tensor, classes: Tensor, masks: Tensor
    ) -> Tensor:
        frames = as_images(pixels)
        survey = head.survey(head.reduced(patches), frames)
        whole = boxes / BOX_UNITS_A_PIXEL
        visible = clipped(whole, pixels.shape[2], pixels.shape[1])
        # An object that is larger than the crop counts too, or none of that size would ever be learnt.
        possible = sides(whole).clamp(max=pixels.shape[1]).prod(dim=2)
        is_target = (classes >= 0) & (areas(visible) > _LEAST_VISIBLE * possible)
        objects = _Objects(visible, whole, classes, masks, is_target, (classes != PADDING) & ~is_target)
        levels = head.levels(survey.small, survey.large)
        looked_at = tidy(_boxes_to_look_at(levels, objects), frames)
        return _proposing_loss(levels, objects, head.stride) + self._looking_loss(
            head, survey, frames, looked_at, objects
        )

    def _looking_loss(
        self, head: LightHead, survey: Survey, frames: Tensor, boxes: Tensor, objects: _Objects
    ) -> Tensor:
        ious, nearest = (overlaps(boxes[:, :, None], objects.boxes[:, None]) * objects.is_target[:, None]).max(dim=2)
        ignored = shared_areas(boxes[:, :, None], objects.boxes[:, None]) * objects.is_ignored[:, None]
        is_judged = (ignored.amax(dim=2) < 0.5 * areas(boxes)) | (ious > 0.5)
        is_mirrored = (torch.rand_like(boxes[..., :2]) < 0.5 * self.mirrors).repeat(1, 1, 2)
        windows = Windows.on(frames, torch.where(is_mirrored, boxes.roll(2, dims=2), boxes), head.stride)
        look = head.look(survey, windows, transposed=self.mirrors and bool(torch.rand(()) < 0.5))
        corrected, truth = windows.corners(look.edges), picked(objects.boxes, nearest)
        corrected = torch.where(is_mirrored, corrected.roll(2, dims=2), corrected)

        quality = F.binary_cross_entropy_with_logits(look.quality, ((ious - 0.3) / 0.55).clamp(0, 1), reduction="none")
        edges = ((corrected - truth).abs() / sides(boxes).repeat(1, 1, 2)).clamp(max=0.5).sum(dim=2)
        classes = picked(objects.classes, nearest).clamp(min=0)
        of_objects = 3 * edges + F.cross_entropy(look.class_logits.mT, classes, reduction="none", label_smoothing=0.05)
        if objects.masks.shape[-1] > 1:
            whole = picked(objects.whole_boxes, nearest)
            masks = regridded(picked(objects.masks, nearest) / 255, whole, windows.boxes, 2 * GRID).float()
            errors = F.binary_cross_entropy_with_logits(look.masks, masks.clamp(0, 1), reduction="none")
            of_objects = of_objects + 2 * errors.mean(dim=(2, 3))
        weights = ((ious - 0.25) / 0.25).clamp(0, 1)
        return 2 * (quality * is_judged).mean() + (of_objects * weights).sum() / weights.sum().clamp(min=4)


@torch.no_grad()
def _boxes_to_look_at(levels: Sequence[Level], objects: _Objects) -> Tensor:
    """Return the head's own best proposals, mistakes included, and labelled boxes that were moved a little or a lot."""
    count = max(2, _LOOKS // len(objects.boxes))
    _, proposed = proposals(levels, count)
    own = max(1, round(_PROPOSED_SHARE * count))
    proposed = proposed[:, torch.randperm(proposed.shape[1])]
    alike = (objects.classes[:, :, None] == objects.classes[:, None]).sum(dim=2)
    chosen = torch.multinomial(objects.is_target / alike.sqrt() + 1e-9, count - own, replacement=True)
    boxes = picked(objects.boxes, chosen)
    spread = 0.03 + 0.17 * torch.rand_like(boxes[..., :1])
    moved = boxes + spread * torch.randn_like(boxes) * sides(boxes).repeat(1, 1, 2)
    others = proposed[:, -torch.arange(1, count - own + 1) % proposed.shape[1]]  # for a crop without objects
    moved = torch.where(picked(objects.is_target, chosen)[..., None], moved, others)
    return torch.cat([proposed[:, :own], moved], dim=1)


def _proposing_loss(levels: Sequence[Level], objects: _Objects, stride: int) -> Tensor:
    """Return the quality focal loss (Li et al., 2020) against a Gaussian at each centre, plus the boxes' GIoU loss."""
    heat_losses, box_losses, heats, counts = [], [], [], []
    sizes = areas(objects.boxes).sqrt() / stride
    for level, (least, most) in zip(levels, _SIZES, strict=True):
        is_own = objects.is_target & (sizes >= least) & (sizes <= most)
        spreads = (0.14 * sides(objects.boxes)).clamp(0.6 * level.cell, 2 * level.cell)
        distances = (level.places[:, None] - centres(objects.boxes)[:, None]) / spreads[:, None]
        bumps = (-0.5 * distances.square().sum(dim=3)).clamp(min=-30).exp() * is_own[:, None]  # (crops, cells, objects)
        truth, nearest = (bumps / bumps.amax(dim=1, keepdim=True).clamp(min=1e-3)).max(dim=2)
        cells = around(level.places, torch.ones_like(level.places))
        is_ignored = ((shared_areas(cells[:, None], objects.boxes[:, None]) > 0) & objects.is_ignored[:, None]).any(2)
        logits = level.heat.flatten(1)
        errors = F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * (logits.sigmoid() - truth).abs()
        heat_losses.append((errors * (~is_ignored | (truth > 0.1))).sum())
        heats.append(truth.sum())

        weights = truth * (truth > 0.2)
        totals = torch.zeros_like(sizes).scatter_add_(1, nearest, weights)  # so that each object counts alike
        weights, is_near = weights / totals.gather(1, nearest).clamp(min=1e-3), weights > 0
        errors = generalized_box_iou_loss(level.boxes[is_near], picked(objects.boxes, nearest)[is_near])
        box_losses.append((errors * weights[is_near]).sum())
        counts.append(weights.sum())
    heat_loss, box_loss, heat, count = (torch.stack(each).sum() for each in (heat_losses, box_losses, heats, counts))
    return 2 * heat_loss / heat.clamp(min=10) + 2 * box_loss / count.clamp(min=2)
