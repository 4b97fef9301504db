"""Soft labels for unlabelled images, corrected for the bias of the head that gave them."""

import torch
from torch import Tensor

_FIRMEST = 0.95
_LOOSEST = 0.4
_SKEWED = 0.15  # a Kullback-Leibler divergence from the labels' shares that mistakes alone seldom cause
_ITERATIONS = 30


def skew(logits: Tensor, shares: Tensor) -> float:
    """Return how far the images' class shares lie from `shares`. Above 1, they really have other shares."""
    totals = logits.softmax(dim=1).mean(dim=0)
    return float(torch.xlogy(totals, totals / shares).sum()) / _SKEWED


def balanced_pseudo_labels(logits: Tensor, shares: Tensor) -> Tensor:
    """Return probabilities whose class totals are drawn towards `shares`, by a damped Sinkhorn iteration.

    Totals near the shares differ by the head's bias, and are corrected firmly. Skewed ones are mostly left alone.
    """
    firmness = max(_LOOSEST, _FIRMEST - (_FIRMEST - _LOOSEST) * skew(logits, shares))
    offsets = torch.zeros_like(shares)
    for _ in range(_ITERATIONS):
        totals = (logits + offsets).softmax(dim=1).mean(dim=0).clamp(min=1e-8)
        offsets = firmness * (offsets - (totals / shares).log())
    return (logits + offsets).softmax(dim=1)
