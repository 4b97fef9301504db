"""95% confidence intervals that count a group of copies, or one patient's images, as one observation."""

import numpy as np
from scipy.special import stdtrit

_Z_95 = 1.959964


def effective_count(groups: np.ndarray) -> float:
    """Return how many independent images these are worth, if those of one group are all right or all wrong (Kish).

    >>> effective_count(np.array([0, 1, 2, 3])), effective_count(np.array([0, 0, 1, 1]))
    (4.0, 2.0)
    """
    sizes = np.unique(groups, return_counts=True)[1].astype(float)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's interval for a share that was measured on `count` independent images."""
    centre = (share * count + _Z_95**2 / 2) / (count + _Z_95**2)
    half = _Z_95 * (count * share * (1 - share) + _Z_95**2 / 4) ** 0.5 / (count + _Z_95**2)
    return (centre - half if share > 0 else 0.0), (centre + half if share < 1 else 1.0)


def mean_interval(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return Student's interval for a mean, with the standard error taken over the groups."""
    mean, count = float(values.mean()), effective_count(groups)
    half = float(stdtrit(max(1, count - 1), 0.975) * values.std() / max(1, count - 1) ** 0.5)
    return mean - half, mean + half
