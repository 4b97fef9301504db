"""How the default model is fitted: a linear head on several frozen stages of an encoder, solved in closed form.

1. Extract the mean features of every stage up to the cut, with their cells or spreads (`first_candidate`).
2. Weigh the stages by how much each lowers the cross-validated error (`kernel_weights`).
3. Solve a ridge regression from the joined stages to the task's targets. Its out-of-fold scores come from the same
   decomposition, so every label both trains and validates (`finish`).
4. Calibrate the confidence and the `unfamiliar` flag on those out-of-fold scores (`finish`).

With `--time` or `--unlabelled`, the search improves the candidate between steps 2 and 3.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.data.folds import sample_by_class
from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.features.extraction import Features, tensors
from regraft.features.ridge import PENALTIES, USUAL_PENALTY, GroupedRidgeCV
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.encoders.weights import without_unread_blocks
from regraft.networks.heads import JoinedHead
from regraft.networks.pooling import CELLS, base_stage, joint_embedding
from regraft.tasks.learner import Kept
from regraft.tasks.whole_image.learners.calibration import Embedded, calibrated_model
from regraft.tasks.whole_image.learners.context import FitContext, FitResult, best_stage
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.out_of_distribution import MOST_REFERENCES

_GREEDY_STEPS = 6  # with few labels a free search overfits, so the first weights keep about half of the total
_STEP_WEIGHT = 0.2  # that one step adds to a stage, where the first weights add up to 1
_STAGES_TRIED_A_STEP = 6
_PRIOR_OF_A_TOKEN = 4.0
_PRIOR_OF_CELLS = 0.25
TAUGHT_SHARE = 0.7  # of a head that has learnt from pseudo-labels, in its average with the head on the labels alone


class PseudoLabels(NamedTuple):
    """Unlabelled images that the head also learns from."""

    images: PixelStore
    features: Features
    targets: Tensor
    weights: Tensor


class NamePrior(NamedTuple):
    """Scores that the classes' names give an image before any label is seen. The head learns only what they miss."""

    place: int  # of the stage that they are read from, among those of all branches
    head: JoinedHead  # on that stage alone, standardised as the model's head will be

    def __call__(self, features: Features) -> Tensor:
        return self.head(tensors([features[self.place]]))

    @property
    def directions(self) -> Tensor:
        """Its weights on the stage's channels as they are before standardising, as (classes, channels)."""
        return self.head.classifier.weight / self.head.get_buffer("standardise.0.spread")


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """Some branches, the weight of each of their stages in a joined head, and how well that head does."""

    branches: Sequence[Branch]
    kernel_weights: Tensor
    probe: Probe  # the images that it was cross-validated on
    out_of_fold: Tensor  # their scores
    name_prior: NamePrior | None = None
    pseudo_labels: PseudoLabels | None = None
    finished: FitResult | None = None  # another kind of model, which has beaten this one and takes its place

    @property
    def error(self) -> float:
        return self.probe.ridge.error_of(self.out_of_fold)

    @property
    def image_errors(self) -> Tensor:
        """The weighted squared error of each held-out image."""
        probe = self.probe
        return (probe.weights * (probe.targets - self.out_of_fold).square().sum(dim=1))[probe.folds.validated]

    @property
    def value(self) -> float | None:
        """The task's main metric on held-out images."""
        if self.finished and self.finished.out_of_fold:
            return getattr(self.finished.out_of_fold.scores, self.probe.task.metric_of_interval["interval"])
        return self.probe.score(self.out_of_fold, self.error).value

    @property
    def stages(self) -> list[str]:
        return [stage for branch in self.branches for stage in branch.stages]

    @property
    def branch_weights(self) -> list[float]:
        return [float(own.sum()) for own in self.kernel_weights.split([len(b.stages) for b in self.branches])]

    @property
    def leading_branch(self) -> Branch:
        return self.branches[int(np.argmax(self.branch_weights))]

    @property
    def frozen_stages(self) -> list[int]:
        """The places, among the stages of all branches, of those whose encoder has not been trained on the labels."""
        is_adapted = [branch.is_adapted for branch in self.branches for _ in branch.stages]
        return [place for place, adapted in enumerate(is_adapted) if not adapted]

    @property
    def has_learnt_labels(self) -> bool:
        """Whether its features or pseudo-labels depend on every label, so that no fold can be left out of them."""
        return self.pseudo_labels is not None or any(branch.is_adapted for branch in self.branches)

    @property
    def compared_stages(self) -> list[int]:
        """The places of the stages' plain means, which tell an unfamiliar image. Cells say more of the layout."""
        return [place for place in self.frozen_stages if self.stages[place] == base_stage(self.stages[place])]

    def with_prior(self, context: FitContext, probe: Probe) -> Probe:
        """Return the probe with this candidate's prior, if it has one."""
        if self.name_prior is None:
            return probe
        return replace(probe, offsets=self.name_prior(context.features(self.branches))[probe.rows])


def fit_ridge(context: FitContext) -> FitResult:
    return finish(context, first_candidate(context, context.sample))


def first_candidate(context: FitContext, probe: Probe) -> Candidate:
    """Return every stage up to the cut, joined. The head `linear` reads the cut alone, or else the best stage."""
    branch = context.first_branch
    if context.settings.head == "linear":
        branch = branch.changed(stages=[context.settings.cut or best_stage(context.stage_scores(probe), branch.stages)])
    return candidate_of(context, probe, [branch])


def candidate_of(context: FitContext, probe: Probe, branches: Sequence[Branch]) -> Candidate:
    """Weigh the stages of some branches, and cross-validate a head on them, with the probe's labels alone."""
    kernels = probe.kernels(context.features(branches))
    steps = _GREEDY_STEPS if probe.folds.validated.any() else 0
    prior = _prior_weights(branches) if context.task.is_single_label else None
    weights = kernel_weights(kernels, probe.ridge, steps, prior)
    out_of_fold = probe.ridge.fit_kernel(torch.tensordot(weights, kernels, dims=1))[0]
    return Candidate(branches=branches, kernel_weights=weights, probe=probe, out_of_fold=out_of_fold)


def _prior_weights(branches: Sequence[Branch]) -> Tensor:
    """Return the stages' weights for classes. A transformer's pooled token counts as much as its four maps together."""

    def weight(branch: Branch, stage: str) -> float:
        if stage.endswith(CELLS):
            return _PRIOR_OF_CELLS
        return _PRIOR_OF_A_TOKEN if stage == POOLED and branch.encoder.is_transformer else 1.0

    return torch.tensor([weight(branch, stage) for branch in branches for stage in branch.stages])


def kernel_weights(
    kernels: Tensor, ridge: GroupedRidgeCV, steps: int = _GREEDY_STEPS, prior: Tensor | None = None
) -> Tensor:
    """Start from the prior or from even weights, and add weight to one stage at a time while that lowers the error."""

    def error_of(weights: Tensor) -> float:
        return ridge.fit_kernel(torch.tensordot(weights / weights.sum(), kernels, dims=1))[1]

    weights = torch.full((len(kernels),), 1 / len(kernels)) if prior is None else prior / prior.sum()
    error, additions = error_of(weights), list(_STEP_WEIGHT * torch.eye(len(kernels)))
    for _ in range(steps if len(kernels) > 1 else 0):
        ranked = sorted(((error_of(weights + addition), addition) for addition in additions), key=lambda pair: pair[0])
        best_error, best_addition = ranked[0]
        if best_error >= error:
            break
        error, weights = best_error, weights + best_addition
        additions = [addition for _, addition in ranked[:_STAGES_TRIED_A_STEP]]
    return weights / weights.sum()


def finish(context: FitContext, candidate: Candidate, optimism: Tensor | None = None) -> FitResult:
    """Fit the candidate's head to every label, and calibrate it.

    `optimism` is taken off every image's out-of-fold scores before anything is calibrated or stated.
    """
    features, pseudo = context.features(candidate.branches), candidate.pseudo_labels
    full, prior = candidate.with_prior(context, context.probe), candidate.name_prior
    # The search cross-validates at the usual penalty, and the head must be the one that it has validated.
    penalties = [USUAL_PENALTY] if candidate.has_learnt_labels else PENALTIES
    head, fit = full.fit_head(features, candidate.kernel_weights, penalties)
    if pseudo:
        embeddings = torch.cat([head.embed(tensors(features)), head.embed(tensors(pseudo.features))])
        ridge = full.ridge.with_pseudo_labels(pseudo.targets, pseudo.weights, prior(pseudo.features) if prior else None)
        taught = ridge.fit(embeddings, [USUAL_PENALTY])
        weight, bias = fit.weight.lerp(taught.weight, TAUGHT_SHARE), fit.bias.lerp(taught.bias, TAUGHT_SHARE)
        head.classifier.load_state_dict({"weight": weight, "bias": bias})
    if prior:
        columns = head.classifier.weight.split([stage.shape[1] for stage in features], dim=1)[prior.place]
        columns += prior.head.classifier.weight / head.shares[prior.place].sqrt()

    # Where the closed form would flatter the model, the search has cross-validated it the long way, on every label.
    scores = candidate.out_of_fold if candidate.has_learnt_labels else fit.out_of_fold
    if optimism is not None:
        scores = scores - optimism
    validated, compared, stages = context.folds.validated, candidate.compared_stages, candidate.stages

    def embedded(rows: np.ndarray) -> Embedded:
        return Embedded(rows, joint_embedding(tensors([features[place] for place in compared], rows)))

    model, out_of_fold = calibrated_model(
        context,
        branches=[_trimmed(context, branch) for branch in candidate.branches],
        head=head,
        cut=next(stage for stage in reversed(candidate.leading_branch.stages) if stage == base_stage(stage)),
        references=embedded(sample_by_class(context.folds.strata, MOST_REFERENCES, least_a_class=1)),
        compared=compared,
        held_out=embedded(np.flatnonzero(validated)),
        scores=scores if validated.all() else scores[validated],
        is_cross_validated=True,
    )
    return FitResult(
        model=model,
        out_of_fold=out_of_fold,
        stage_scores=context.stage_scores(context.sample),
        frozen_features=[features[place] for place in candidate.frozen_stages if not stages[place].endswith(CELLS)],
        branch_weights=candidate.branch_weights,
        kept=_kept(context, candidate, optimism),
    )


def _trimmed(context: FitContext, branch: Branch) -> Branch:
    """Return the branch without the blocks that the search has cut off. A user's own cut keeps its whole encoder."""
    if not context.budget or context.settings.cut or context.settings.head != "joined":
        return branch
    encoder = without_unread_blocks(branch.encoder, branch.stages)
    return Branch(encoder, branch.stages, branch.pooling, branch.views, is_adapted=branch.is_adapted)


def _kept(context: FitContext, candidate: Candidate, optimism: Tensor | None) -> Kept:
    """Return what the updater needs to make this candidate again."""
    stores, features = [context.train], context.features(candidate.branches)
    if pseudo := candidate.pseudo_labels:
        stores.append(pseudo.images)
        features = [np.concatenate(both) for both in zip(features, pseudo.features, strict=True)]
    arrays = {f"stage{place}": stage for place, stage in enumerate(features)}
    arrays["is_adapted"] = np.array([branch.is_adapted for branch in candidate.branches])
    if optimism is not None:
        arrays["optimism"] = optimism.numpy()
    if arrays["is_adapted"].any():  # the features alone cannot give these scores again
        arrays["out_of_fold"] = candidate.out_of_fold.numpy()
    if prior := candidate.name_prior:
        arrays["name_prior"] = prior.directions.numpy()
        arrays["name_prior_stage"] = np.array(prior.place)
    return Kept(stores, arrays)
