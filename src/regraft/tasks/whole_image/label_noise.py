"""Telling mislabelled images from hard ones."""

import numpy as np
import scipy
import torch
from torch import Tensor

_LEAST_NOISE = 0.05  # the share of wrong labels that is allowed for however clean they look
_MOST_NOISE = 0.4
_MOST_FITTED_VALUES = 1_000_000


def mislabel_probabilities(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the probability that each label is wrong, given out-of-fold scores of (images, classes).

    The model is that the true class follows a softmax of the scores, and that a share of the labels was then swapped
    for another class at random. The softmax's temperature and that share are fitted by maximum likelihood. So a head
    that often errs blames itself, and only one that seldom does blames the labels.
    """
    fitted = slice(None, None, scores.numel() // _MOST_FITTED_VALUES + 1)
    spread = float(scores[fitted].std(dim=1).mean()) or 1.0

    def likelihoods(rows: slice, log_factor: float, noise: float) -> tuple[Tensor, Tensor]:
        """Return the likelihood of each label by way of being right, and by way of being swapped."""
        logits = scores[rows].double() * np.exp(log_factor) / spread
        of_label = logits.softmax(dim=1).gather(1, labels[rows, None])[:, 0]
        return (1 - noise) * of_label, noise * (1 - of_label) / (scores.shape[1] - 1)

    def cost(parameters: np.ndarray) -> float:
        right, swapped = likelihoods(fitted, *parameters)
        return -float((right + swapped).log().sum())

    best = scipy.optimize.minimize(cost, [1, 0.1], bounds=[(-3, 3), (_LEAST_NOISE, _MOST_NOISE)]).x
    step = max(1, _MOST_FITTED_VALUES // scores.shape[1])
    parts = (likelihoods(slice(start, start + step), *best) for start in range(0, len(scores), step))
    return torch.cat([swapped / (right + swapped) for right, swapped in parts])
