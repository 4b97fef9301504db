"""The one probe: ridge regression onto the classes, whose leave-one-out predictions have a closed form.

With the hat matrix H = U diag(s / (s + λ)) Uᵀ, the residuals of a group g that is left out are (I − H_gg)⁻¹ r_g. So one
decomposition scores every penalty on held-out images. It is of the images' kernel or of the channels' covariance,
whichever is smaller.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # for features of unit length
_FLOAT64_VALUES = 20_000_000


class Ridge(NamedTuple):
    weight: Tensor  # (classes, channels)
    bias: Tensor
    held_out: Tensor  # (images, classes), each from a fit without that image's group
    error: float  # the mean squared error of those
    penalty: float


def can_be_validated(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whether an image's class still has an example when its group is left out."""
    pairs = np.unique(np.stack([labels, groups], axis=1), axis=0)
    return np.bincount(pairs[:, 0])[labels] > 1


class LeaveOut:
    """A labelled set, ready to have features or kernels probed on it."""

    def __init__(self, labels: np.ndarray, groups: np.ndarray, classes: int) -> None:
        self.labels, self.classes = torch.from_numpy(labels), classes
        self.validated = can_be_validated(labels, groups)
        order = np.argsort(groups, kind="stable")
        sizes = np.bincount(groups)[groups[order]]
        # Groups of one size are solved together. A group that is the whole set leaves nothing to fit on.
        self.blocks = [torch.from_numpy(order[sizes == n].reshape(-1, n)) for n in np.unique(sizes) if n < len(labels)]

    def fit(self, features: Tensor, penalties: Sequence[float] = PENALTIES) -> Ridge:
        is_wide = len(features) <= features.shape[1]
        features = features.double() if is_wide or features.numel() < _FLOAT64_VALUES else features.float()
        centred = features - (mean := features.mean(dim=0))
        energies, basis = _decomposed(centred @ centred.T if is_wide else centred.T @ centred)
        if not is_wide:
            basis = centred @ (basis / energies.sqrt())
        targets = self._centred_targets(basis.dtype)
        held_out, error, penalty = self._best(energies, basis, targets, penalties)
        weight = (basis.T @ targets / (energies + penalty)[:, None]).T @ (basis.T @ centred)
        shares = torch.bincount(self.labels, minlength=self.classes) / len(self.labels)
        return Ridge(weight.float(), (shares - weight @ mean).float(), (held_out + shares).float(), error, penalty)

    def kernel_error(self, kernel: Tensor) -> float:
        """The error that `fit` gives for features with these dot products."""
        kernel = kernel.double() - kernel.double().mean(dim=0)
        energies, basis = _decomposed(kernel - kernel.mean(dim=1, keepdim=True))
        return self._best(energies, basis, self._centred_targets(basis.dtype), PENALTIES)[1]

    def _centred_targets(self, dtype: torch.dtype) -> Tensor:
        targets = torch.zeros(len(self.labels), self.classes, dtype=dtype).scatter_(1, self.labels[:, None], 1)
        return targets.sub_(targets.mean(dim=0))

    def _best(
        self, energies: Tensor, basis: Tensor, targets: Tensor, penalties: Sequence[float]
    ) -> tuple[Tensor, float, float]:
        projected, best = basis.T @ targets, None
        judged = torch.from_numpy(self.validated if self.validated.any() else ~self.validated)
        for penalty in penalties:
            kept = energies / (energies + penalty)
            residuals = targets - basis @ (kept[:, None] * projected)
            for rows in self.blocks:
                own = basis[rows].mul_(kept.sqrt())
                hat = own @ own.mT + 1 / len(basis)  # the second term is the intercept's
                rest = torch.eye(rows.shape[1], dtype=hat.dtype) - hat
                residuals[rows] = residuals[rows] / rest if rows.shape[1] == 1 else rest.inverse() @ residuals[rows]
            error = float(residuals.square().sum(dim=1)[judged].mean())
            if best is None or error < best[1]:
                best = targets - residuals, error, penalty
        assert best is not None
        return best


def _decomposed(products: Tensor) -> tuple[Tensor, Tensor]:
    energies, directions = torch.linalg.eigh(products.double())
    used = energies > (1e-12 if products.dtype == torch.float64 else 1e-6) * energies[-1].clamp(min=1)
    return energies[used].to(products.dtype), directions[:, used].to(products.dtype)
