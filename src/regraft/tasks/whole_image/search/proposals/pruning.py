"""Dropping the branches that do not earn what they add to the model's size and to the time of every prediction."""

from functools import partial

from regraft.tasks.whole_image.learners.context import FitContext, lowest
from regraft.tasks.whole_image.learners.ridge import Candidate, candidate_of
from regraft.tasks.whole_image.search.proposal import Proposal, adding_seconds

_GAIN_FOR_ALL_THE_TIME = 0.04  # a branch that takes half of the time must lower the error by half of this share


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    if len(best.branches) < 2:
        return None
    seconds = len(best.branches) * adding_seconds(context, best, 0)
    return Proposal("dropping a network that adds little", seconds, partial(_run, context), None)


def _run(context: FitContext, best: Candidate) -> Candidate | None:
    kept, total = best, context.seconds_per_image(*best.branches)
    weights = dict(zip(best.branches, best.branch_weights, strict=True))
    for branch in sorted(best.branches, key=weights.__getitem__):
        if rest := [other for other in kept.branches if other is not branch]:
            without = candidate_of(context, best.probe, rest)
            allowed = 1 + _GAIN_FOR_ALL_THE_TIME * context.seconds_per_image(branch) / total
            if lowest([allowed * kept.error, without.error]) == 1:
                kept = without
    return None if kept is best else kept
