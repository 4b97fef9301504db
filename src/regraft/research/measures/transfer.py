"""The measures by which the projector paper explains transfer. Features are (images, channels)."""

import math
from collections.abc import Sequence

import numpy as np

from regraft.core.errors import RegraftError, some
from regraft.research.measures.moments import Array, Classes, as_labels, batches, gram


def inter_class_distance(features: Array, labels: Array) -> float:
    """Return D_inter: the mean of ‖μ_a − μ_b‖² over pairs of distinct classes.

    >>> inter_class_distance([[0], [2], [4], [6]], ["a", "a", "b", "b"])
    16.0
    """
    return _inter_class(Classes.of(features, labels).means)


def intra_class_distance(features: Array, labels: Array) -> float:
    """Return D_intra: the mean over classes of the mean ‖f − μ_c‖².

    >>> intra_class_distance([[0], [2], [4], [6]], ["a", "a", "b", "b"])
    1.0
    """
    return _intra_class(features, Classes.of(features, labels))


def discriminative_ratio(features: Array, labels: Array) -> float:
    """Return φ = D_inter / D_intra, which is high if the classes are tight and far apart.

    It is 0 if the class means coincide. Otherwise it is infinite if no class has any spread.

    >>> discriminative_ratio([[0], [2], [4], [6]], ["a", "a", "b", "b"])
    16.0
    """
    classes = Classes.of(features, labels)
    return _ratio(_inter_class(classes.means), _intra_class(features, classes))


def feature_mixtureness(features: Array, labels: Array, unseen: Array, k: int | None = None) -> float:
    """Return Π, which is near 1 if the seen and the unseen classes are well mixed in feature space.

    Π = 1 − the mean over class centres of |unseen share of its k nearest other centres − unseen share of all|.
    `unseen` lists the unseen classes. `k` defaults to a fifth of the classes, and at most 20.

    >>> feature_mixtureness([[0], [1], [10], [11]], [0, 1, 2, 3], unseen=[2, 3], k=1)
    0.5
    """
    classes = Classes.of(features, labels)
    is_unseen = _is_unseen(classes, unseen)
    centres = classes.means - classes.means.mean(axis=0)
    k = default_neighbours(len(centres)) if k is None else k
    if not 1 <= k < len(centres):
        raise RegraftError(f"k is {k}, with {len(centres)} classes. Make it between 1 and {len(centres) - 1}.")
    squared_lengths = (centres**2).sum(axis=1)
    shares = []
    for rows in np.array_split(np.arange(len(centres)), math.ceil(len(centres) / 256)):
        # These squared distances lack each row's own squared length, which does not change the order within a row.
        distances = squared_lengths - 2 * centres[rows] @ centres.T
        distances[np.arange(len(rows)), rows] = np.inf
        shares.append(is_unseen[distances.argsort(axis=1, kind="stable")[:, :k]].mean(axis=1))
    return float(1 - np.abs(np.concatenate(shares) - is_unseen.mean()).mean())


def default_neighbours(classes: int) -> int:
    return max(1, min(20, classes // 5))


def feature_redundancy(features: Array, centred: bool = True) -> float:
    """Return R: the mean of |ρ(i, j)| over all pairs of channels, each with itself included.

    ρ is Pearson's correlation. Without `centred` it is the cosine, which is the formula that the paper prints.
    A constant channel is correlated only with itself.

    >>> feature_redundancy([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    0.5
    """
    products = gram(features, centred)
    lengths = np.sqrt(products.diagonal().clip(min=0))
    lengths[lengths == 0] = np.inf
    correlations = np.abs(products / lengths / lengths[:, None]).clip(max=1)
    np.fill_diagonal(correlations, 1)
    return float(correlations.mean())


def semantic_overlap(probabilities: Array, labels: Array) -> float:
    """Return P, which is near 1 if each unseen class looks like one seen class.

    P is the mean over unseen classes j of Σ_k P_jk², where P_jk is j's mean probability for the seen class k.
    `probabilities` is (unseen images, seen classes), from the pretraining classifier.

    >>> semantic_overlap([[1, 0], [0, 1], [1, 0]], ["a", "a", "b"])
    0.75
    """
    for _, batch in batches(probabilities):
        if batch.min() < 0 or not np.allclose(batch.sum(axis=1), 1, atol=0.02):
            raise RegraftError("Each row of probabilities must add up to 1. Apply softmax to logits first.")
    return float((Classes.of(probabilities, labels).means ** 2).sum(axis=1).mean())


def psi(features: Array, labels: Array, unseen: Array) -> float:
    """Return ψ = D_inter(unseen) / D_inter(seen). `unseen` lists the unseen classes.

    >>> psi([[0], [2], [10], [11]], [0, 1, 2, 3], unseen=[2, 3])
    0.25
    """
    classes = Classes.of(features, labels)
    is_unseen = _is_unseen(classes, unseen)
    return _ratio(_inter_class(classes.means[is_unseen]), _inter_class(classes.means[~is_unseen]))


def transfer_threshold(psi: float, psi_limit: float, overlap: float) -> float:
    """Return t = 1 / ((ψ / ψ(0) − 1)(1 / P − 1)). Past it, raising φ on the seen classes lowers it on the unseen.

    `psi_limit` is ψ(0), the limit of ψ as φ(seen) grows without end, and `overlap` is P.

    >>> transfer_threshold(psi=0.75, psi_limit=0.5, overlap=0.5)
    2.0
    """
    if not (psi > psi_limit > 0 and 0 < overlap <= 1):
        raise RegraftError(f"t needs ψ > ψ(0) > 0 and 0 < P ≤ 1, but ψ is {psi}, ψ(0) {psi_limit} and P {overlap}.")
    return 1 / ((psi / psi_limit - 1) * (1 / overlap - 1)) if overlap < 1 else math.inf


def extrapolated_psi_limit(ratios: Sequence[float], psis: Sequence[float]) -> float | None:
    """Return ψ(0) from a line through a run's points (1 / φ(seen), ψ), or None unless they clearly follow one."""
    x = 1 / np.maximum(ratios, 1e-12)
    y = np.asarray(psis)
    if len(x) < 4 or not np.isfinite(y).all() or x.max() < 1.25 * x.min() or not np.ptp(x) or not np.ptp(y):
        return None
    limit = float(np.polyfit(x, y, 1)[1])
    return limit if np.corrcoef(x, y)[0, 1] > 0.9 and 0 < limit < y[-1] else None


def _ratio(numerator: float, denominator: float) -> float:
    if denominator:
        return numerator / denominator
    return math.inf if numerator else 0.0


def _inter_class(means: np.ndarray) -> float:
    if len(means) < 2:
        raise RegraftError("A distance between classes needs at least two of them. Pass more classes.")
    # The mean squared distance over all pairs is twice the variance, so the pairs need not be formed.
    return float(2 * (means - means[0]).var(axis=0, ddof=1).sum())


def _intra_class(features: Array, classes: Classes) -> float:
    distances = [
        ((batch - classes.means[classes.of_image[rows]]) ** 2).sum(axis=1) for rows, batch in batches(features)
    ]
    return float((np.bincount(classes.of_image, np.concatenate(distances)) / classes.counts).mean())


def _is_unseen(classes: Classes, unseen: Array) -> np.ndarray:
    listed = set(as_labels(unseen).tolist())
    absent = listed - set(classes.names.tolist())
    if absent:
        raise RegraftError(f"`unseen` lists {some(absent)}, which no image has as its label. List classes, not images.")
    if not 0 < len(listed) < len(classes.names):
        raise RegraftError("`unseen` must list some of the classes, and leave the others as the seen ones.")
    return np.array([name in listed for name in classes.names.tolist()])
