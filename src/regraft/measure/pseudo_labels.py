"""Soft labels for unlabelled images."""

import torch
from torch import Tensor

_FIRMEST, _LOOSEST = 0.95, 0.4
_FAR = 0.15  # a Kullback-Leibler divergence that mistakes alone seldom cause
_ITERATIONS = 30


def balanced_pseudo_labels(logits: Tensor, shares: Tensor) -> Tensor:
    """Probabilities whose class totals are drawn towards `shares`, by a damped Sinkhorn iteration.

    Totals near the shares differ by the head's bias, and are corrected firmly. Totals far from them show that these
    images really have other shares, and are mostly left alone.
    """
    totals = logits.softmax(dim=1).mean(dim=0)
    divergence = float(torch.xlogy(totals, totals / shares).sum())
    firmness = max(_LOOSEST, _FIRMEST - (_FIRMEST - _LOOSEST) * divergence / _FAR)
    offsets = torch.zeros_like(shares)
    for _ in range(_ITERATIONS):
        totals = (logits + offsets).softmax(dim=1).mean(dim=0).clamp(min=1e-8)
        offsets = firmness * (offsets - (totals / shares).log())
    return (logits + offsets).softmax(dim=1)
