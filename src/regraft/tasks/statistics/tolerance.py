"""What share of new scores will fall below a threshold, judged from a few old ones, whatever their distribution.

The k-th lowest of n scores has on average k / (n + 1) of all scores below it. That share follows a beta distribution,
which gives its upper bound (Wilks, 1941). `count` is how many independent scores the old ones are worth.
"""

import math

import numpy as np
import scipy

CONFIDENCE = 0.9
_TAIL_SCORES = 5


def threshold_with_share_below(scores: np.ndarray, share: float, count: float) -> float:
    """Return the threshold that `share` of new scores fall below, on average.

    If the scores are too few for so small a share, it lies below them all, by as much as an exponential tail suggests.

    >>> threshold_with_share_below(np.arange(1.0, 10.0), 0.2, count=9)
    2.0
    """
    ordered, shares = np.sort(scores), _shares_below(len(scores), count)
    if share >= shares[0]:
        return float(np.interp(share, shares, ordered))
    tail = ordered[:_TAIL_SCORES]
    spread = float((tail[-1] - tail[:-1]).mean()) if len(tail) > 1 else 0.0
    return float(ordered[0] - spread * math.log(shares[0] / share))


def expected_share_below(scores: np.ndarray, threshold: float, count: float) -> float:
    """Return the share of new scores below the threshold, on average. Beyond the old scores, it stays the same."""
    return float(np.interp(threshold, np.sort(scores), _shares_below(len(scores), count)))


def most_share_below(scores: np.ndarray, threshold: float, count: float) -> float:
    """Return the upper bound of that share, which holds with the probability CONFIDENCE (Clopper and Pearson).

    >>> round(most_share_below(np.arange(45.0), threshold=0.0, count=45), 3)
    0.05
    """
    below = count * float(np.mean(scores < threshold))
    return 1.0 if below >= count else float(scipy.special.betaincinv(below + 1, count - below, CONFIDENCE))


def scores_needed(share: float) -> int:
    """Return the fewest scores that can show, with CONFIDENCE, that at most `share` fall below a threshold.

    >>> [scores_needed(share) for share in (0.1, 0.05, 0.01)]
    [22, 45, 230]
    """
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - share))


def _shares_below(scores: int, count: float) -> np.ndarray:
    """Return k / (n + 1) for each rank k. Scores that are worth fewer than their number stay further from 0 and 1."""
    return ((np.arange(scores) + 0.5) * count / scores + 0.5) / (count + 1)
