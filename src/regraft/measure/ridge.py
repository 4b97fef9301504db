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
USUAL_PENALTY = 0.1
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


def class_weights(labels: np.ndarray, classes: int) -> Tensor:
    """For an image of each class, with a mean of 1 over the images.

    The root goes half way to equal classes: a rare class is found more often, at little cost to plain accuracy.
    """
    weights = np.bincount(labels, minlength=classes).clip(min=1) ** -0.5
    return torch.from_numpy(weights / weights[labels].mean()).float()


class GroupedRidgeCV:
    """A labelled set, ready to have features or kernels probed on it.

    `weights` are the images' say in the fit. `targets` are (images, classes), in the place of one-hot labels.
    """

    def __init__(
        self,
        labels: np.ndarray,
        groups: np.ndarray,
        classes: int,
        weights: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> None:
        self.labels, self.folds, self.classes, self.targets = torch.from_numpy(labels), groups, classes, targets
        self.weights = torch.ones(len(labels)) if weights is None else weights
        self.validated = can_be_validated(labels, groups)
        order = np.argsort(groups, kind="stable")
        sizes = np.bincount(groups)[groups[order]]
        # Groups of one size are solved together. A group that is the whole set leaves nothing to fit on.
        self.blocks = [torch.from_numpy(order[sizes == n].reshape(-1, n)) for n in np.unique(sizes) if n < len(labels)]

    def with_pseudo_labels(self, targets: Tensor, weights: Tensor) -> "GroupedRidgeCV":
        """Followed by more images that have soft labels, each a group by itself."""
        labels = torch.cat([self.labels, targets.argmax(dim=1)]).numpy()
        groups = np.concatenate([self.folds, self.folds.max() + 1 + np.arange(len(targets))])
        every_target = torch.cat([self._targets(targets.dtype), targets])
        return GroupedRidgeCV(labels, groups, self.classes, torch.cat([self.weights, weights]), every_target)

    def error_of(self, held_out: Tensor) -> float:
        return self._error((self._targets(held_out.dtype) - held_out) * self.weights.sqrt()[:, None])

    def fit(self, features: Tensor, penalties: Sequence[float] = PENALTIES) -> Ridge:
        is_wide = len(features) <= features.shape[1]
        features = features.double() if features.numel() < _FLOAT64_VALUES else features.float()
        centred, mean = self._centred(features)
        eigenvalues, basis = _decomposed(centred @ centred.T if is_wide else centred.T @ centred)
        if not is_wide:
            basis = centred @ (basis / eigenvalues.sqrt())
        targets, shares = self._centred(self._targets(basis.dtype))
        held_out, error, penalty = self._best(eigenvalues, basis, targets, penalties)
        weight = (basis.T @ targets / (eigenvalues + penalty)[:, None]).T
        weight = weight @ basis.T @ centred if is_wide else weight @ (basis.T @ centred)  # the cheaper order
        return Ridge(weight.float(), (shares - weight @ mean).float(), (held_out + shares).float(), error, penalty)

    def kernel_fit(self, kernel: Tensor) -> tuple[Tensor, float]:
        """The `held_out` and `error` that `fit` gives at the usual penalty, for features with these dot products."""
        centred = self._centred(self._centred(kernel.double())[0].T)[0]
        inverse = torch.linalg.inv(centred + USUAL_PENALTY * torch.eye(len(kernel)))
        roots, (targets, shares) = self.weights.double().sqrt(), self._centred(self._targets(torch.float64))
        rest = USUAL_PENALTY * inverse - torch.outer(roots, roots) / self.weights.sum()  # I − H
        residuals = rest @ targets
        for rows in self.blocks:
            residuals[rows] = torch.linalg.solve(rest[rows[:, :, None], rows[:, None]], residuals[rows])
        return ((targets - residuals) / roots[:, None] + shares).float(), self._error(residuals)

    def _targets(self, dtype: torch.dtype) -> Tensor:
        if self.targets is not None:
            return self.targets.to(dtype)
        return torch.zeros(len(self.labels), self.classes, dtype=dtype).scatter_(1, self.labels[:, None], 1)

    def _centred(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Less their weighted mean, and times the root of their weight, as for a plain regression; and that mean."""
        weights = self.weights.to(values.dtype)
        mean = weights @ values / weights.sum()
        return (values - mean).mul_(weights.sqrt()[:, None]), mean

    def _error(self, residuals: Tensor) -> float:
        judged = torch.from_numpy(self.validated if self.validated.any() else ~self.validated)
        return float(residuals.square().sum(dim=1)[judged].sum() / self.weights[judged].sum())

    def _best(
        self, eigenvalues: Tensor, basis: Tensor, targets: Tensor, penalties: Sequence[float]
    ) -> tuple[Tensor, float, float]:
        projected, best = basis.T @ targets, None
        roots = self.weights.to(basis.dtype).sqrt()[:, None]
        for penalty in penalties:
            kept = eigenvalues / (eigenvalues + penalty)
            residuals = targets - basis @ (kept[:, None] * projected)
            for rows in self.blocks:
                own = basis[rows].mul_(kept.sqrt())
                hat = own @ own.mT + roots[rows] @ roots[rows].mT / self.weights.sum()  # the second is the intercept's
                rest = torch.eye(rows.shape[1], dtype=hat.dtype) - hat
                residuals[rows] = residuals[rows] / rest if rows.shape[1] == 1 else rest.inverse() @ residuals[rows]
            error = self._error(residuals)
            if best is None or error < best[1]:
                best = (targets - residuals).div_(roots), error, penalty
        assert best is not None
        return best


def _decomposed(products: Tensor) -> tuple[Tensor, Tensor]:
    eigenvalues, directions = torch.linalg.eigh(products.double())
    used = eigenvalues > (1e-12 if products.dtype == torch.float64 else 1e-6) * eigenvalues[-1].clamp(min=1)
    return eigenvalues[used].to(products.dtype), directions[:, used].to(products.dtype)
