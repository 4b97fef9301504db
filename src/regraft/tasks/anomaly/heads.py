"""The three ways of scoring an image for anomalies, each with out-of-fold scores, and the choice among them.

- `memory` needs only normal images: a patch scores by its distance from the nearest normal one.
- `patches` adds a filter that has learnt what the defects look like. The memory stays, for defects of a new kind.
- `whole` is a linear head on the mean of all patches, for defects that change the whole frame. Only the user picks it:
  it also learns the scene that a few defects share, and its out-of-fold scores would then win any choice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.core.progress import progress
from regraft.data.folds import Folds
from regraft.features.ridge import GroupedRidgeCV
from regraft.networks.heads import standardising_head
from regraft.tasks.anomaly.network import AnomalyHead
from regraft.tasks.patch_bags import Background, Bags, MatchedFilters, Sample
from regraft.tasks.statistics.ranking import auroc

_FOLDS = 10
# With ten defects the AUROCs often tie or differ by chance. So a rival must undo this share of the misranked pairs,
# and at least so many of all pairs.
_LEAST_GAIN, _LEAST_DIFFERENCE = 0.3, 0.01


class Scorer(NamedTuple):
    """A head that was fitted on all images, and what each image gets from one that was fitted without it.

    A typical normal image scores 0, and the normal ones spread by 1.
    """

    name: str
    head: AnomalyHead
    memory: Sample
    scores: np.ndarray
    patch_scores: list[Tensor]


def fit_scorers(
    bags: Bags, is_defect: np.ndarray, folds: Folds, names: Sequence[str], seed: int, memory_size: int
) -> list[Scorer]:
    sample = bags.sample(np.flatnonzero(~is_defect), seed)
    memory = sample.coreset(seed, memory_size)
    distances, nearest_of_defects = [], {}
    with progress("Comparing patches", len(bags)) as advance:
        for row, patches in enumerate(bags):
            nearest = memory.nearest_by_image(patches, len(bags))
            distances.append(nearest[:, folds.groups != folds.groups[row]].amin(dim=1).nan_to_num(posinf=0))
            if is_defect[row]:
                nearest_of_defects[row] = nearest
            advance(1)
    spread = torch.cat([distances[row] for row in np.flatnonzero(~is_defect)]).std(correction=0) + 1e-6
    novelties = [own / spread for own in distances]

    scorers = []
    for name in names:
        head = AnomalyHead(len(bags.scales), 0 if name == "whole" else len(memory.patches), pools_all=name == "whole")
        head.scales = bags.scales
        if name == "whole":
            patch_scores = _fit_whole(head, bags, is_defect, folds)
        else:
            head.memory, head.memory_weight, patch_scores = memory.patches, 1 / spread, novelties
        if name == "patches":
            responses = _fit_filter(head, bags, sample, nearest_of_defects, folds)
            patch_scores = [response + novelty for response, novelty in zip(responses, novelties, strict=True)]
        scores = np.array([float(head.pooled(own)) for own in patch_scores])
        centre = float(np.median(scores[~is_defect]))
        unit = float(scores[~is_defect].std()) + 1e-3 * (float(np.ptp(scores)) or 1.0)
        head.weight, head.bias = head.weight / unit, (head.bias - centre) / unit
        head.memory_weight = head.memory_weight / unit
        patch_scores = [(own - centre) / unit for own in patch_scores]
        scorers.append(Scorer(name, head, memory, (scores - centre) / unit, patch_scores))
    return scorers


def best_of(rivals: np.ndarray, is_defect: np.ndarray) -> int:
    """Return 0, or the number of a later rival that is clearly better, going by scores of (rivals, images)."""
    best, errors = 0, [1 - (auroc(scores, is_defect) or 0) for scores in rivals]
    for rival, error in enumerate(errors):
        if errors[best] - error > max(_LEAST_DIFFERENCE, _LEAST_GAIN * errors[best]):
            best = rival
    return best


def nested_choices(rivals: np.ndarray, is_defect: np.ndarray, folds: Folds) -> np.ndarray:
    """Return, for each image, the rival that the other folds choose. The winner's own scores would flatter it."""
    choices = np.zeros(len(is_defect), np.int64)
    for held_out in folds.merged(_FOLDS):
        choices[held_out] = best_of(np.delete(rivals, held_out, axis=1), np.delete(is_defect, held_out))
    return choices


def _fit_filter(
    head: AnomalyHead, bags: Bags, sample: Sample, nearest: dict[int, Tensor], folds: Folds
) -> list[Tensor]:
    """Set the head's filter, and return the out-of-fold response of every patch."""
    background = Background.of(sample.patches)

    def fitted_without(held_out: np.ndarray) -> tuple[Tensor, Tensor]:
        defects = [row for row in nearest if row not in held_out]
        if not defects:  # one stated group holds them all
            return torch.zeros_like(head.weight), torch.tensor(0.0)
        kept = torch.from_numpy(~np.isin(np.arange(len(bags)), held_out))
        novelties = [nearest[row][:, kept].amin(dim=1).nan_to_num(posinf=0) for row in defects]
        filters = MatchedFilters(background.less(sample.patches[~kept[sample.owners]]))
        return filters.fit((bags[row] for row in defects), novelties)

    responses: dict[int, Tensor] = {}
    for held_out in folds.merged(_FOLDS):
        weight, bias = fitted_without(held_out)
        responses |= {row: bags[row] @ weight + bias for row in held_out.tolist()}
    head.weight, head.bias = fitted_without(np.empty(0, int))
    return [responses[row] for row in range(len(bags))]


def _fit_whole(head: AnomalyHead, bags: Bags, is_defect: np.ndarray, folds: Folds) -> list[Tensor]:
    """Set the head's weights by ridge regression, and return patch scores whose means are the out-of-fold scores."""
    means = torch.stack([patches.mean(dim=0) for patches in bags])
    spreads = standardising_head([means], 1).get_buffer("standardise.0.spread") * means.shape[1] ** 0.5
    targets = torch.from_numpy(is_defect).float()
    weights = torch.where(targets > 0, 0.5 / targets.mean(), 0.5 / (1 - targets.mean()))
    fit = GroupedRidgeCV(targets[:, None], folds.ids, weights).fit(means / spreads)
    head.weight, head.bias = fit.weight[0] / spreads, fit.bias[0]
    return [
        (patches - mean) @ head.weight + score
        for patches, mean, score in zip(bags, means, fit.out_of_fold, strict=True)
    ]
