"""Approximate nearest neighbours in about linear time and memory, from a forest of random projection trees."""

from collections.abc import Iterator

import numpy as np

EXACT_UP_TO = 4096  # vectors; so few are all compared with each other
_TREES = 8
LEAF_SIZE = 512
_ROWS_AT_ONCE = 8192


def neighbour_pairs(vectors: np.ndarray, neighbours: int) -> np.ndarray:
    """Return the pairs of rows, (pairs, 2), in which one is among the other's nearest by dot product.

    Each pair comes once, with the lower row first. The same vectors always give the same pairs.
    """
    count = len(vectors)
    nearest = np.full((count, neighbours), -1)
    scores = np.full((count, neighbours), -np.inf, np.float32)
    for leaf in _leaves(vectors):
        members = vectors[leaf]
        for start in range(0, len(leaf), LEAF_SIZE):
            rows = leaf[start : start + LEAF_SIZE]
            products = members[start : start + LEAF_SIZE] @ members.T
            np.fill_diagonal(products[:, start:], -np.inf)
            nearest[rows], scores[rows] = _with_closer(nearest[rows], scores[rows], leaf, products)
    rows, places = np.nonzero(np.isfinite(scores))
    others = nearest[rows, places]
    codes = np.unique(np.minimum(rows, others) * count + np.maximum(rows, others))
    return np.stack(np.divmod(codes, max(count, 1)), axis=1)


def _with_closer(
    nearest: np.ndarray, scores: np.ndarray, leaf: np.ndarray, products: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the neighbours so far and their scores, with the worst replaced by closer members of the leaf."""
    rows = np.arange(len(products))
    for _ in range(nearest.shape[1]):
        best, worst = products.argmax(axis=1), scores.argmin(axis=1)
        is_new = (nearest != leaf[best, None]).all(axis=1)
        closer = np.flatnonzero(is_new & (products[rows, best] > scores[rows, worst]))
        nearest[closer, worst[closer]] = leaf[best[closer]]
        scores[closer, worst[closer]] = products[closer, best[closer]]
        products[rows, best] = -np.inf
    return nearest, scores


def _leaves(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows in each leaf of each tree. Splitting at the median bounds the leaves, even of equal vectors."""
    if len(vectors) <= EXACT_UP_TO:
        yield np.arange(len(vectors))
        return
    random = np.random.default_rng(0)
    nodes = [np.arange(len(vectors))] * _TREES
    while nodes:
        rows = nodes.pop()
        if len(rows) <= LEAF_SIZE:
            yield rows
            continue
        # The line through two members follows the data, so it also parts images that all look much alike.
        one, other = random.choice(rows, 2, replace=False)
        direction = vectors[one] - vectors[other]
        parts = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
        order = np.argpartition(np.concatenate([vectors[part] @ direction for part in parts]), len(rows) // 2)
        nodes += [np.sort(half) for half in np.split(rows[order], [len(rows) // 2])]
