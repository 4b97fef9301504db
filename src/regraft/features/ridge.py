"""Ridge regression onto any matrix of targets, with leave-one-fold-out cross-validation in closed form.

With the hat matrix H = U diag(s / (s + λ)) Uᵀ and the residuals r of a fit on all images, the residuals of a fold g
that is left out are (I − H_gg)⁻¹ r_g. So one eigendecomposition scores every penalty λ without refitting. It is taken
of the images' kernel or of the channels' covariance, whichever is smaller.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # for features of unit length
USUAL_PENALTY = 0.1
_VALUES_AT_ONCE = 20_000_000


class RidgeFit(NamedTuple):
    weight: Tensor  # (outputs, channels)
    bias: Tensor  # (outputs,)
    out_of_fold: Tensor  # (images, outputs), each row from a fit without that image's fold
    error: float  # the weighted mean over the images of their squared out-of-fold error
    penalty: float


class GroupedRidgeCV:
    """Weighted ridge regression with an intercept, cross-validated by leaving out one fold at a time.

    `targets` is (images, outputs), of any type. `folds` numbers each image's fold. Only the images that are `scored`
    count in the error, or all of them if none is. `offsets` are a prior's scores for each image: the regression then
    fits what they leave of the targets, and its out-of-fold scores include them.
    """

    def __init__(
        self,
        targets: Tensor,
        folds: np.ndarray,
        weights: Tensor | None = None,
        scored: np.ndarray | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        self.targets = targets
        self.offsets = offsets
        self.folds = folds
        self.weights = torch.ones(len(targets)) if weights is None else weights
        self._scored = torch.from_numpy(scored if scored is not None and scored.any() else np.ones(len(folds), bool))
        order = np.argsort(folds, kind="stable")
        sizes = np.bincount(folds)[folds[order]]
        # Folds of one size are solved as one batch. A fold that is the whole set leaves nothing to fit on.
        self._batches = [
            torch.from_numpy(order[sizes == size].reshape(-1, size)) for size in np.unique(sizes) if size < len(folds)
        ]

    def with_pseudo_labels(self, targets: Tensor, weights: Tensor, offsets: Tensor | None = None) -> "GroupedRidgeCV":
        """Return the same problem with more images after these. Each is a fold by itself, and is not scored."""
        return GroupedRidgeCV(
            torch.cat([self.targets.to(targets.dtype), targets]),
            np.concatenate([self.folds, self.folds.max() + 1 + np.arange(len(targets))]),
            torch.cat([self.weights, weights]),
            np.concatenate([self._scored.numpy(), np.zeros(len(targets), bool)]),
            None if self.offsets is None or offsets is None else torch.cat([self.offsets, offsets]),
        )

    def error_of(self, out_of_fold: Tensor) -> float:
        return self._error((self.targets.to(out_of_fold.dtype) - out_of_fold) * self.weights.sqrt()[:, None])

    def fit(self, features: Tensor, penalties: Sequence[float] = PENALTIES, at_once: int = _VALUES_AT_ONCE) -> RidgeFit:
        """Fit to features of (images, channels), with the penalty that has the lowest out-of-fold error.

        A matrix of more values than `at_once` is kept in float32, or handled a block of columns at a time.
        """
        if self.offsets is not None:
            rest = self._without_offsets().fit(features, penalties, at_once)
            return rest._replace(out_of_fold=rest.out_of_fold + self.offsets)
        features = features.double() if features.numel() < at_once else features.float()
        centred, feature_mean = self._centred(features)
        eigenvalues, basis = _left_singular_vectors(centred)
        to_channels = basis.T @ centred
        roots = self.weights.to(basis.dtype).sqrt()[:, None]

        def solve(columns: slice, penalty: float) -> RidgeFit:
            targets, target_mean = self._centred(self.targets[:, columns].to(basis.dtype))
            projected, shrinkage = basis.T @ targets, eigenvalues / (eigenvalues + penalty)
            residuals = targets - basis @ (shrinkage[:, None] * projected)
            for rows in self._batches:
                # H = F Fᵀ, where the last column of F is the intercept's.
                factor = torch.cat([basis[rows].mul_(shrinkage.sqrt()), roots[rows] / roots.norm()], dim=2)
                residuals[rows] = _left_out_residuals(factor, residuals[rows])
            weight = (projected / (eigenvalues + penalty)[:, None]).T @ to_channels
            out_of_fold = (targets - residuals).div_(roots).add_(target_mean)
            bias = target_mean - weight @ feature_mean
            return RidgeFit(weight.float(), bias.float(), out_of_fold.float(), self._error(residuals), penalty)

        images, outputs = self.targets.shape
        width = max(1, at_once // images)
        stride = -(-outputs // width)
        best = min((solve(slice(None, None, stride), penalty) for penalty in penalties), key=lambda fit: fit.error)
        if stride == 1:
            return best
        # There are too many outputs to solve at once, so every stride-th one has chosen the penalty for all.
        weight, bias, error = torch.empty(outputs, features.shape[1]), torch.empty(outputs), 0.0
        out_of_fold = torch.empty(images, outputs)
        for start in range(0, outputs, width):
            columns = slice(start, start + width)
            part = solve(columns, best.penalty)
            weight[columns], bias[columns], out_of_fold[:, columns] = part.weight, part.bias, part.out_of_fold
            error += part.error
        return RidgeFit(weight, bias, out_of_fold, error, best.penalty)

    def fit_kernel(self, kernel: Tensor, penalty: float = USUAL_PENALTY) -> tuple[Tensor, float]:
        """Return the out-of-fold scores and the error that `fit` gives for features with these dot products."""
        if self.offsets is not None:
            out_of_fold, error = self._without_offsets().fit_kernel(kernel, penalty)
            return out_of_fold + self.offsets, error
        centred = self._centred(self._centred(kernel.double())[0].T)[0]
        roots = self.weights.double().sqrt()
        targets, target_mean = self._centred(self.targets.double())
        inverse = torch.linalg.inv(centred + penalty * torch.eye(len(kernel)))
        one_less_hat = penalty * inverse - torch.outer(roots, roots) / self.weights.sum()
        residuals = one_less_hat @ targets
        for rows in self._batches:
            residuals[rows] = torch.linalg.solve(one_less_hat[rows[:, :, None], rows[:, None]], residuals[rows])
        return ((targets - residuals) / roots[:, None] + target_mean).float(), self._error(residuals)

    def _without_offsets(self) -> "GroupedRidgeCV":
        assert self.offsets is not None
        return GroupedRidgeCV(self.targets - self.offsets, self.folds, self.weights, self._scored.numpy())

    def _centred(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows less their weighted mean, and that mean.

        Each row is also scaled by the root of its weight, which turns the weighted regression into a plain one.
        """
        weights = self.weights.to(values.dtype)
        mean = weights @ values / weights.sum()
        return (values - mean).mul_(weights.sqrt()[:, None]), mean

    def _error(self, weighted_residuals: Tensor) -> float:
        return float(weighted_residuals.square().sum(dim=1)[self._scored].sum() / self.weights[self._scored].sum())


def _left_singular_vectors(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues of X Xᵀ that are not rounding error, and their eigenvectors as (images, rank)."""
    is_wide = len(features) <= features.shape[1]
    products = features @ features.T if is_wide else features.T @ features
    eigenvalues, vectors = torch.linalg.eigh(products.double())
    used = eigenvalues > (1e-12 if features.dtype == torch.float64 else 1e-6) * eigenvalues[-1].clamp(min=1)
    eigenvalues, vectors = eigenvalues[used].to(features.dtype), vectors[:, used].to(features.dtype)
    return eigenvalues, vectors if is_wide else features @ (vectors / eigenvalues.sqrt())


def _left_out_residuals(factor: Tensor, residuals: Tensor) -> Tensor:
    """Return (I − F Fᵀ)⁻¹ r for a batch of folds, with F as (folds, images, rank) and r as (folds, images, outputs)."""
    _, images, rank = factor.shape
    if images == 1:
        return residuals / (1 - factor.square().sum(dim=2, keepdim=True))
    if images <= rank:
        return torch.linalg.solve(torch.eye(images, dtype=factor.dtype) - factor @ factor.mT, residuals)
    # By Woodbury's identity, a large fold needs a system only as large as the rank.
    small = torch.eye(rank, dtype=factor.dtype) - factor.mT @ factor
    return residuals + factor @ torch.linalg.solve(small, factor.mT @ residuals)
