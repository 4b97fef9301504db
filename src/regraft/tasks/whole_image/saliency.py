"""Saliency maps: how much each region of an image counted for a model's answer."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.features.extraction import images_on
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.heads import Head
from regraft.networks.pooling import pool
from regraft.networks.runtime.inference import Inference
from regraft.tasks.whole_image.network import Network

_SIDE = 32


def saliency_of_store(network: Network, store: PixelStore, inference: Inference) -> tuple[np.ndarray, np.ndarray]:
    """Return what `saliency_maps` gives for each image of a small store."""

    def compute(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            return saliency_maps(network.branches, network.head, images_on(inference.device, store, rows))

    answers, maps = zip(
        *inference.run(network, compute, inference.batches(np.arange(len(store)), store.side)), strict=True
    )
    return torch.cat(answers).numpy(), torch.cat(maps).numpy()


def saliency_maps(branches: Sequence[Branch], head: Head, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's highest-scoring output, and a map of (images, 32, 32) from 0 to 1 for it.

    A cell's value is its activation, less the map's mean, times the gradient of that score. The gradient stops at the
    stages that the head reads, so no encoder is run backwards.
    """
    features, tracked = [], []
    for branch in branches:
        encoder, stages = branch.encoder, list(branch.stages)
        # The pooled features have no positions, so the last map stands in for them, if it is as wide.
        last = list(encoder.taps)[-1:]
        stands_in = stages == [POOLED] and encoder.shapes[last[0]][0] == encoder.width
        with torch.no_grad():
            maps = encoder.maps(branch.resized(images), stages + last if stands_in else stages)
        maps = [each.float().clone().requires_grad_() for each in maps]
        tracked += maps
        features += [pool(each, branch.pooling, stage) for each, stage in zip(maps, stages, strict=False)]
        if stands_in:  # this adds nothing to the value, and lets the gradient reach the map
            features[-1] = features[-1] + pool(maps[-1] - maps[-1].detach(), "mean")
    with torch.autocast(images.device.type, enabled=False):
        scores, answers = head(features).max(dim=1)
        gradients = torch.autograd.grad(scores.sum(), tracked)
    heat = torch.zeros(len(images), 1, _SIDE, _SIDE)
    for activations, gradient in zip(tracked, gradients, strict=True):
        centred = activations.detach() - activations.detach().mean(dim=(2, 3), keepdim=True)
        contribution = (gradient * centred).sum(dim=1, keepdim=True).cpu()
        heat += F.interpolate(contribution, _SIDE, mode="bilinear", antialias=True)
    heat = F.avg_pool2d(heat, 3, 1, 1, count_include_pad=False)[:, 0].clamp(min=0)
    return answers.cpu(), heat / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)
