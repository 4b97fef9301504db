"""Choosing a few images that stand for many."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SAME_IMAGE = 0.99  # a cosine; short of 1, as features differ a little with the batch and the number format


def representatives(
    vectors: Tensor,
    count: int,
    known: Tensor | None = None,
    is_random: Callable[[int], bool] = lambda turn: False,
    seed: int = 0,
) -> list[int]:
    """Return up to `count` rows, none of them a copy of another or of a `known` one, by greedy facility location.

    Each pick most raises the sum, over all images, of the cosine to the nearest picked or `known` one. In the turns
    that are random, it is drawn evenly instead. Later picks do not keep away from it, or it would lie further from the
    others than a new image does.
    """
    cosines, nearest = _cosines(vectors, known)
    gains = (cosines - nearest).clamp(min=0).sum(dim=1)
    picks: list[int] = []
    is_open, random = nearest < _SAME_IMAGE, np.random.default_rng(seed)
    while len(picks) < count and is_open.any():
        is_drawn = is_random(len(picks))
        pick = int(random.choice(np.flatnonzero(is_open)) if is_drawn else gains.where(is_open, -1).argmax())
        picks.append(pick)
        is_open &= cosines[pick] < _SAME_IMAGE
        is_open[pick] = False
        if is_drawn:
            continue
        closer = cosines[pick] > nearest  # only these images change what another pick would gain
        gains -= (cosines[:, closer].clamp(max=cosines[pick, closer]) - nearest[closer]).clamp(min=0).sum(dim=1)
        nearest = nearest.maximum(cosines[pick])
    return picks


def is_known(vectors: Tensor, known: Tensor) -> Tensor:
    """Return whether each image is one of the `known` ones."""
    return _cosines(vectors, known)[1] >= _SAME_IMAGE


def _cosines(vectors: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the cosines between the standardised vectors, and each one's highest to a known one, or else −1."""
    everything = vectors if known is None else torch.cat([vectors, known])
    spread, mean = torch.std_mean(everything, dim=0, correction=0)
    directions = F.normalize((everything - mean) / (spread + 0.01 * spread.mean() + 1e-12), dim=1)
    cosines, to_known = (directions[: len(vectors)] @ directions.T).tensor_split([len(vectors)], dim=1)
    return cosines, to_known.amax(dim=1) if to_known.numel() else torch.full((len(vectors),), -1.0)
