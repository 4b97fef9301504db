"""From the heads' surveys of some frames to their objects. Every shape is fixed, so that it can be exported."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.tasks.detection.light.boxes import around, centres, clipped, corner_of, overlaps, picked, regridded, sides
from regraft.tasks.detection.light.head import Level, LightHead, Look, Survey, Windows

MASK_CELLS = 28
_LEAST_HEAT = 0.04
_LEAST_SIDE = 2.0  # pixels of the frame
_SAME_CLASS_IOU, _ANY_CLASS_IOU = 0.5, 0.8  # above which two boxes show one object
_VOTING_IOU = 0.6
_LOOKS_AT_ONCE = 500
_SUPPRESSION_ROUNDS = 5  # an odd number, after which no two that are kept are rivals


def proposals(levels: Sequence[Level], count: int) -> tuple[Tensor, Tensor]:
    """Return the heat and the boxes of the highest peaks, as (images, count) and (images, count, 4)."""
    peaks = []
    for level in levels:
        heat = level.heat[:, None].sigmoid()
        peaks.append((heat * (heat >= F.max_pool2d(heat, 3, 1, 1))).flatten(1))
    heat, places = F.pad(torch.cat(peaks, dim=1), (0, count), value=-1.0).topk(count)  # a small frame has fewer cells
    boxes = F.pad(torch.cat([level.boxes for level in levels], dim=1), (0, 0, 0, count))
    return heat.clamp(min=0), picked(boxes, places)


def tidy(boxes: Tensor, frames: Tensor) -> Tensor:
    """Return the boxes within the frames, and none of them empty."""
    boxes = clipped(boxes, frames.shape[3], frames.shape[2])
    return around(centres(boxes), sides(boxes).clamp(min=_LEAST_SIDE))


def found_by(heads: Sequence[LightHead], surveys: Sequence[Survey], frames: Tensor, most: int) -> dict[str, Tensor]:
    """Return `all_boxes`, each one's `class_scores`, and `masks` over the boxes. What is no object scores 0.

    The heads' answers are averaged at every step.
    """
    levels = heads[0].levels(_mean([each.small for each in surveys]), _mean([each.large for each in surveys]))
    heat, boxes = proposals(levels, most)
    least_heat = heat[:, -1]
    if not torch.compiler.is_exporting():  # the rest would score 0
        count = max(1, int((heat >= _LEAST_HEAT).sum(dim=1).max()))
        heat, boxes = heat[:, :count], boxes[:, :count]
    parts = [boxes] if torch.compiler.is_exporting() else boxes.split(_LOOKS_AT_ONCE, dim=1)
    looked = zip(*(_looked_at_twice(heads, surveys, frames, part) for part in parts), strict=True)
    boxes, seen, quality, class_logits, masks = (torch.cat(field, dim=1) for field in looked)
    with torch.autocast(frames.device.type, enabled=False):
        scores = ((heat * quality.sigmoid()).sqrt() * (heat >= _LEAST_HEAT))[..., None] * class_logits.softmax(dim=2)
        boxes, is_kept = merged(tidy(boxes, frames), *scores.max(dim=2))
        masks = regridded(masks.sigmoid(), seen, boxes, MASK_CELLS)
    return {
        "all_boxes": clipped(boxes, frames.shape[3], frames.shape[2]),
        "class_scores": scores * is_kept[..., None],
        "masks": masks,
        "heat": levels[0].heat.sigmoid(),
        "least_heat": least_heat,  # of the peaks that there was room for
        "frame": corner_of(boxes, frames.shape[3], frames.shape[2])[None],
    }


def _looked_at_twice(
    heads: Sequence[LightHead], surveys: Sequence[Survey], frames: Tensor, boxes: Tensor
) -> tuple[Tensor, ...]:
    """Return the corrected boxes, the last windows, and the logits of quality, classes and masks over those windows.

    The second look corrects a box again, and judges what the first has made of it.
    """
    looks = []
    for _ in range(2):
        windows = Windows.on(frames, tidy(boxes, frames), heads[0].stride)
        each_heads = [head.look(survey, windows) for head, survey in zip(heads, surveys, strict=True)]
        looks.append(Look(*map(_mean, zip(*each_heads, strict=True))))
        boxes = windows.corners(looks[-1].edges)
    return boxes, windows.boxes, looks[-1].quality, _mean([look.class_logits for look in looks]), looks[-1].masks


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors)).mean(dim=0)


def merged(boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each box as the weighted mean of those like it, and 1 for those that no better box suppresses.

    This is non-maximum suppression as a few products of matrices (Zheng et al., 2021, Cluster-NMS).
    """
    ious, is_alike = overlaps(boxes[:, :, None], boxes[:, None]), classes[:, :, None] == classes[:, None]
    order = torch.arange(boxes.shape[1], device=boxes.device)
    ahead = scores[:, None] - scores[:, :, None]  # by how much each column's box beats each row's
    is_better = (ahead > 0) | ((ahead == 0) & (order < order[:, None]))
    rivals = (is_better & ((ious > _ANY_CLASS_IOU) | (is_alike & (ious > _SAME_CLASS_IOU)))).float()
    is_kept = torch.ones_like(scores)[..., None]
    for _ in range(_SUPPRESSION_ROUNDS):
        is_kept = (rivals @ is_kept < 0.5).float()
    votes = (ious - _VOTING_IOU).clamp(min=0) * is_alike * (scores[:, None] ** 2 + 1e-9)
    return votes @ boxes / votes.sum(dim=2, keepdim=True), is_kept[..., 0]
