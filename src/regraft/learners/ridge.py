"""How the default model is fitted: a linear head on several frozen stages of an encoder, solved in closed form.

1. Extract the mean features of every stage up to the cut (`first_candidate`).
2. Weigh the stages by how much each lowers the cross-validated error (`kernel_weights`).
3. Solve a ridge regression from the joined stages to the task's targets. Its out-of-fold scores come from the same
   decomposition, so every label both trains and validates (`finish`).
4. Calibrate the confidence and the `unfamiliar` flag on those out-of-fold scores (`finish`).

With `--time` or `--unlabelled`, the search improves the candidate between steps 2 and 3.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.data.folds import sample_by_class
from regraft.features.branch import Branch
from regraft.features.extraction import Features, tensors
from regraft.learners.calibration import Embedded, calibrated_model
from regraft.learners.context import FitContext, FitResult, best_stage
from regraft.measure.ridge import GroupedRidgeCV
from regraft.models.out_of_distribution import MOST_REFERENCES, joint_embedding
from regraft.networks.pooling import CELLS
from regraft.tasks.image_task import CVScore

_GREEDY_STEPS = 6  # with few labels a free search overfits, so the even weights keep about half of the total
_STEP_WEIGHT = 0.2  # that one step adds to a stage, where the even weights add up to 1
_STAGES_TRIED_A_STEP = 6


class PseudoLabels(NamedTuple):
    """Unlabelled images that the head also learns from."""

    features: Features
    targets: Tensor
    weights: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """Some branches, the weight of each of their stages in a joined head, and how well that head does."""

    branches: Sequence[Branch]
    kernel_weights: Tensor
    out_of_fold: Tensor  # the scores of the context's sample
    score: CVScore
    pseudo_labels: PseudoLabels | None = None

    @property
    def branch_weights(self) -> list[float]:
        return [float(own.sum()) for own in self.kernel_weights.split([len(b.stages) for b in self.branches])]

    @property
    def leading_branch(self) -> Branch:
        return self.branches[int(np.argmax(self.branch_weights))]

    @property
    def has_learnt_labels(self) -> bool:
        """Whether its features or pseudo-labels depend on every label, so that no fold can be left out of them."""
        return self.pseudo_labels is not None or any(branch.is_adapted for branch in self.branches)


def fit_ridge(context: FitContext) -> FitResult:
    return finish(context, first_candidate(context))


def first_candidate(context: FitContext) -> Candidate:
    """Return every stage up to the cut, joined. The head `linear` reads the cut alone, or else the best stage."""
    branch = context.branch
    if context.settings.head == "linear":
        stage = context.settings.cut or best_stage(context.stage_scores(context.sample), branch.stages)
        context.features([branch])  # the report scores every stage, and one pass gives them all
        branch = branch.changed(stages=[stage])
    return candidate_of(context, [branch])


def candidate_of(context: FitContext, branches: Sequence[Branch]) -> Candidate:
    """Weigh the stages of some branches, and cross-validate a head on them."""
    sample = context.sample
    kernels = sample.kernels(context.features(branches))
    weights = kernel_weights(kernels, sample.ridge, _GREEDY_STEPS if sample.folds.validated.any() else 0)
    out_of_fold, error = sample.ridge.fit_kernel(torch.tensordot(weights, kernels, dims=1))
    score = sample.score(out_of_fold, error)
    return Candidate(branches=branches, kernel_weights=weights, out_of_fold=out_of_fold, score=score)


def kernel_weights(kernels: Tensor, ridge: GroupedRidgeCV, steps: int = _GREEDY_STEPS) -> Tensor:
    """Start from even weights, and add weight to one stage at a time for as long as that lowers the error."""

    def error_of(weights: Tensor) -> float:
        return ridge.fit_kernel(torch.tensordot(weights / weights.sum(), kernels, dims=1))[1]

    weights = torch.full((len(kernels),), 1 / len(kernels))
    error, additions = error_of(weights), list(_STEP_WEIGHT * torch.eye(len(kernels)))
    for _ in range(steps if len(kernels) > 1 else 0):
        ranked = sorted(((error_of(weights + addition), addition) for addition in additions), key=lambda pair: pair[0])
        best_error, best_addition = ranked[0]
        if best_error >= error:
            break
        error, weights = best_error, weights + best_addition
        additions = [addition for _, addition in ranked[:_STAGES_TRIED_A_STEP]]
    return weights / weights.sum()


def finish(context: FitContext, candidate: Candidate) -> FitResult:
    """Fit the candidate's head to every label, and calibrate it."""
    features = context.features(candidate.branches)
    head, fit = context.probe.fit_head(features, candidate.kernel_weights)
    if pseudo := candidate.pseudo_labels:
        embeddings = torch.cat([head.embed(tensors(features)), head.embed(tensors(pseudo.features))])
        taught = context.probe.ridge.with_pseudo_labels(pseudo.targets, pseudo.weights).fit(embeddings, [fit.penalty])
        head.classifier.load_state_dict({"weight": taught.weight, "bias": taught.bias})

    # Where the closed form would flatter the model, the search has cross-validated it the long way, on the sample.
    probe, scores = (
        (context.sample, candidate.out_of_fold) if candidate.has_learnt_labels else (context.probe, fit.out_of_fold)
    )
    validated = probe.folds.validated

    # Images are compared by frozen, whole-image features: adapted ones and cells say more of the class than the domain.
    stages = [(branch, stage) for branch in candidate.branches for stage in branch.stages]
    frozen = [place for place, (branch, _) in enumerate(stages) if not branch.is_adapted]
    compared = [place for place in frozen if not stages[place][1].endswith(CELLS)]

    def embedded(rows: np.ndarray) -> Embedded:
        return Embedded(rows, joint_embedding(tensors([features[place] for place in compared], rows)))

    model, out_of_fold = calibrated_model(
        context,
        branches=candidate.branches,
        head=head,
        cut=next(stage for stage in reversed(candidate.leading_branch.stages) if not stage.endswith(CELLS)),
        references=embedded(sample_by_class(context.folds.strata, MOST_REFERENCES, least_a_class=1)),
        compared=compared,
        held_out=embedded(probe.rows[validated]),
        scores=scores if validated.all() else scores[validated],
    )
    return FitResult(
        model=model,
        out_of_fold=out_of_fold,
        stage_scores=context.stage_scores(context.sample),
        frozen_features=[features[place] for place in frozen],
        branch_weights=candidate.branch_weights,
    )
