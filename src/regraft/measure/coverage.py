"""Choosing a few images that stand for many, and finding those that repeat another."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SAME_IMAGE = 0.99  # a cosine; short of 1, as features differ a little with the batch and the number format
_NEAR_SHARE = 0.25


def representatives(vectors: Tensor, count: int, known: Tensor | None = None) -> list[int]:
    """Facility location: each pick most raises the summed cosine of every image to its nearest picked or known one."""
    spread, mean = torch.std_mean(
        everything := vectors if known is None else torch.cat([vectors, known]), 0, correction=0
    )
    directions = F.normalize((everything - mean) / (spread + 0.01 * spread.mean() + 1e-12), dim=1)
    cosines, to_known = (directions[: len(vectors)] @ directions.T).tensor_split([len(vectors)], dim=1)
    nearest = to_known.amax(dim=1) if to_known.numel() else torch.full((len(vectors),), -1.0)
    gains, picks = (cosines - nearest).clamp(min=0).sum(dim=1), list[int]()
    while len(picks) < count and (is_open := nearest < _SAME_IMAGE).any():
        picks.append(pick := int(gains.where(is_open, -1).argmax()))
        closer = cosines[pick] > nearest
        gains -= (cosines[:, closer].clamp(max=cosines[pick, closer]) - nearest[closer]).clamp(min=0).sum(dim=1)
        nearest = nearest.maximum(cosines[pick])
        nearest[pick] = 1
    return picks


def near_duplicates(vectors: Tensor, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows that lie far closer together than either does to the other images of its class."""
    distances = (1 - vectors @ vectors.T).fill_diagonal_(torch.nan)
    usual = distances.where(torch.from_numpy(labels[:, None] == labels), torch.nan).nanmedian(dim=1).values
    rows, others = (distances < _NEAR_SHARE * torch.minimum(usual[:, None], usual)).triu().nonzero().T
    return rows.numpy(), others.numpy()
