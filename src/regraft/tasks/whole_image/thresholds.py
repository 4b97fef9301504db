"""From scores of (images, tags) to probabilities and decisions, when some tags have very few images."""

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

_COMMON_PRIOR = 0.02  # so that scores that separate the images perfectly still give a finite slope
_OWN_PRIOR = 2.0  # the precision of a tag's own slope and intercept around the common ones
_MOST_VALUES = 2_000_000


def shared_logistic_fit(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each tag's slope and intercept for Platt scaling, under a Gaussian prior around those of all tags."""
    stride = scores.numel() // _MOST_VALUES + 1
    scores, targets = scores[::stride].double(), targets[::stride].double()
    spread, mean = (float(value) for value in torch.std_mean(scores, correction=0))
    standardised = (scores - mean) / (spread or 1)
    priors = torch.tensor([_COMMON_PRIOR] + [_OWN_PRIOR] * scores.shape[1])

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(flat).view(2, -1).requires_grad_()  # the common ones first, then each tag's offset
        slopes, intercepts = parameters[:, :1] + parameters[:, 1:]
        loss = F.binary_cross_entropy_with_logits(standardised * slopes + intercepts, targets, reduction="sum")
        loss = loss + (priors * parameters.square()).sum() / 2
        return loss.item(), torch.autograd.grad(loss, parameters)[0].flatten().numpy()

    with torch.enable_grad():
        best = torch.tensor(
            scipy.optimize.minimize(cost, np.zeros(2 * len(priors)), jac=True, method="L-BFGS-B").x
        ).view(2, -1)
    slopes, intercepts = best[:, :1] + best[:, 1:]
    slopes = slopes.clamp(min=1e-3) / (spread or 1)  # a negative one would turn the ranking round, on noise alone
    return slopes.float(), (intercepts - slopes * mean).float()


def best_f1(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return, for each column, the highest F1 that any threshold gives.

    >>> best_f1(torch.tensor([[0.9], [0.8], [0.7], [0.1]]), torch.tensor([[1], [0], [1], [0]]))
    tensor([0.8000])
    """
    found = targets.float().gather(0, probabilities.argsort(dim=0, descending=True)).cumsum(dim=0)
    given = torch.arange(1, len(found) + 1)[:, None]
    return (2 * found / (given + found[-1])).amax(dim=0)
