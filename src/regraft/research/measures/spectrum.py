"""Measures that come from the features' singular values."""

import numpy as np

from regraft.research.measures.moments import Array, Classes, batches, gram

_ITERATIONS = 200
_TINY = 1e-12


def rankme(features: Array) -> float:
    """Return RankMe, which counts the directions that the features use, and needs no labels.

    It is the exponential of the entropy of the normalised singular values.

    >>> round(rankme([[1, 0, 0], [0, 1, 0]]), 6)
    2.0
    """
    singular = np.sqrt(_without_rounding_error(np.linalg.eigvalsh(_smaller_gram(features))))
    shares = singular[singular > 0] / singular.sum()
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0


def logme(features: Array, labels: Array) -> float:
    """Return LogME: the log evidence, per image, of a Bayesian linear model from the features to one-hot labels.

    The precisions α of the weights and β of the noise are those that maximise it; the classes are averaged.

    >>> tidy, muddled = [[1, 0], [1, 0.1], [0, 1], [0.1, 1]], [[1, 0], [0, 1], [1, 0.1], [0.1, 1]]
    >>> logme(tidy, [0, 0, 1, 1]) > logme(muddled, [0, 0, 1, 1])
    True
    """
    classes = Classes.of(features, labels)
    images = len(features)
    eigenvalues, directions = np.linalg.eigh(gram(features))
    # Directions without data, as with fewer images than channels, add nothing to the evidence.
    used = _without_rounding_error(eigenvalues) > 0
    # The squared length of each class's indicator along each direction of the data, (classes, directions).
    targets = ((classes.means * classes.counts[:, None]) @ directions[:, used]) ** 2 / eigenvalues[used]
    eigenvalues = eigenvalues[used] / eigenvalues[used].mean() if used.any() else eigenvalues[used]
    unexplained = (classes.counts - targets.sum(axis=1)).clip(min=0)  # what lies outside those directions

    ratio = np.ones((len(targets), 1))  # α / β
    for _ in range(_ITERATIONS):  # MacKay's fixed-point iteration
        shrinkage = eigenvalues / (eigenvalues + ratio)
        alpha = shrinkage.sum(axis=1) / ((shrinkage**2 * targets / eigenvalues).sum(axis=1) + _TINY)
        beta = (images - shrinkage.sum(axis=1)) / (((1 - shrinkage) ** 2 * targets).sum(axis=1) + unexplained + _TINY)
        ratio = (alpha / beta).clip(1e-9, 1e9)[:, None]
    penalised_error = (targets * ratio / (eigenvalues + ratio)).sum(axis=1) + unexplained + _TINY
    evidence = -images * (np.log(2 * np.pi * penalised_error / images) + 1) - np.log1p(eigenvalues / ratio).sum(axis=1)
    return float(evidence.mean() / (2 * images))


def _smaller_gram(features: Array) -> np.ndarray:
    """Return XXᵀ or XᵀX, whichever is smaller. Their eigenvalues are the same, apart from zeros."""
    _, first = next(batches(features))
    images, channels = first.shape
    return first @ first.T if images == len(features) and images < channels else gram(features)


def _without_rounding_error(eigenvalues: np.ndarray) -> np.ndarray:
    """Return the eigenvalues with the tiny ones set to zero, as their square roots would count as directions."""
    return np.where(eigenvalues > 1e-13 * eigenvalues.max(), eigenvalues, 0)
