"""Measures that come from the features' singular values."""

import numpy as np

from regraft.measure.moments import Array, Classes, gram

_ITERATIONS, _TINY = 200, 1e-12


def rankme(features: Array) -> float:
    """RankMe: exp of the entropy of the normalised singular values. It counts the directions in use, without labels.

    >>> round(rankme([[1, 0, 0], [0, 1, 0]]), 6)
    2.0
    """
    singular = np.sqrt(_cleaned(np.linalg.eigvalsh(gram(features))))
    shares = singular[singular > 0] / singular.sum()
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0


def logme(features: Array, labels: Array) -> float:
    """LogME: the log evidence, per image, of a Bayesian linear model from the features to each class's indicator.

    The precisions α of the weights and β of the noise are those that maximise it; the classes are averaged.

    >>> tidy, muddled = [[1, 0], [1, 0.1], [0, 1], [0.1, 1]], [[1, 0], [0, 1], [1, 0.1], [0.1, 1]]
    >>> logme(tidy, [0, 0, 1, 1]) > logme(muddled, [0, 0, 1, 1])
    True
    """
    classes, images = Classes.of(features, labels), len(features)
    eigenvalues, directions = np.linalg.eigh(gram(features))
    # Directions without data, as with fewer images than channels, add nothing to the evidence.
    used = _cleaned(eigenvalues) > 0
    targets = ((classes.means * classes.counts[:, None]) @ directions[:, used]) ** 2 / eigenvalues[used]
    eigenvalues = eigenvalues[used] / eigenvalues[used].mean() if used.any() else eigenvalues[used]
    unexplained = (classes.counts - targets.sum(axis=1)).clip(min=0)

    ratio = np.ones((len(targets), 1))  # α / β
    for _ in range(_ITERATIONS):  # MacKay's fixed point
        fitted = eigenvalues / (eigenvalues + ratio)
        alpha = fitted.sum(axis=1) / ((fitted**2 * targets / eigenvalues).sum(axis=1) + _TINY)
        beta = (images - fitted.sum(axis=1)) / (((1 - fitted) ** 2 * targets).sum(axis=1) + unexplained + _TINY)
        ratio = (alpha / beta).clip(1e-9, 1e9)[:, None]
    misfit = (targets * ratio / (eigenvalues + ratio)).sum(axis=1) + unexplained + _TINY
    evidence = -images * (np.log(2 * np.pi * misfit / images) + 1) - np.log1p(eigenvalues / ratio).sum(axis=1)
    return float(evidence.mean() / (2 * images))


def _cleaned(eigenvalues: np.ndarray) -> np.ndarray:
    """Rounding error set to zero. Its square root would be large enough to count as a direction."""
    return np.where(eigenvalues > 1e-13 * eigenvalues.max(), eigenvalues, 0)
