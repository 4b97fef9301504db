"""How well scores rank the positive images above the others."""

import numpy as np

from regraft.tasks.statistics.intervals import effective_count, wilson_interval


def auroc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Return the area under the ROC curve, or None unless there are images of both kinds.

    >>> auroc(np.array([0.1, 0.4, 0.35, 0.8]), np.array([False, False, True, True]))
    0.75
    """
    if is_positive.all() or not is_positive.any():
        return None
    from sklearn.metrics import roc_auc_score  # slow to import, and predicting does without

    return float(roc_auc_score(is_positive, scores))


def auroc_interval(area: float, is_positive: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return a cautious 95% interval.

    An AUROC varies at most as much as a share that is measured on the smaller class (Birnbaum and Klose, 1957).
    """
    return wilson_interval(area, min(effective_count(groups[is_positive]), effective_count(groups[~is_positive])))
