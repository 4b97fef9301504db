"""Where in an image a classifier finds the evidence for its answer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.networks.encoder import POOLED, Encoder
from regraft.networks.heads import Head
from regraft.networks.pooling import Pooling, pool

_SIDE = 32


def evidence(
    readings: Sequence[tuple[Encoder, Sequence[str], Pooling]], head: Head, images: Tensor
) -> tuple[Tensor, Tensor]:
    """Each image's answer, and a map between 0 and 1: the answer's gradient times each cell's own share of a stage.

    No gradient goes through an encoder. The last map of one that is read only at `pooled` stands in for that.
    """
    features, tracked = [], []
    for encoder, stages, pooling in readings:
        size, last = (encoder.spec.size,) * 2, list(encoder.taps)[-1:]
        stands_in = tuple(stages) == (POOLED,) and encoder.shapes[last[0]][0] == encoder.width
        with torch.no_grad():
            resized = F.interpolate(images, size, mode="bilinear", antialias=True)
            maps = encoder.maps(resized, [*stages, *(last if stands_in else ())])
        tracked += [each.float().clone().requires_grad_() for each in maps]
        own = tracked[-len(maps) :]
        features += [pool(each, pooling, stage) for each, stage in zip(own, stages, strict=False)]
        if stands_in:
            features[-1] = features[-1] + pool(own[-1] - own[-1].detach(), "mean")
    with torch.autocast(images.device.type, enabled=False):
        scores, answers = head(features).max(dim=1)
        gradients = torch.autograd.grad(scores.sum(), tracked)
    heat = torch.zeros(len(images), 1, _SIDE, _SIDE, device=images.device)
    for maps_of_stage, gradient in zip(tracked, gradients, strict=True):
        centred = maps_of_stage.detach() - maps_of_stage.detach().mean(dim=(2, 3), keepdim=True)
        heat += F.interpolate((gradient * centred).sum(dim=1, keepdim=True), _SIDE, mode="bilinear", antialias=True)
    heat = F.avg_pool2d(heat, 3, 1, 1, count_include_pad=False)[:, 0].clamp(min=0)
    return answers.cpu(), (heat / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)).cpu()
