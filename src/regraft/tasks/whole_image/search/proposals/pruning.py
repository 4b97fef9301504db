"""Dropping the branches that do not earn what they add to the model's size and to the time of every prediction."""

from functools import partial

from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.learners.ridge import Candidate
from regraft.tasks.whole_image.search.proposal import Proposal, adding_seconds, is_worth_its_size
from regraft.tasks.whole_image.search.proposals.names import with_branches


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    if len(best.branches) < 2:
        return None
    seconds = len(best.branches) * adding_seconds(context, best, 0)
    return Proposal("dropping a network that adds little", seconds, partial(_run, context), None)


def _run(context: FitContext, best: Candidate) -> Candidate | None:
    kept, weights = best, dict(zip(best.branches, best.branch_weights, strict=True))
    for branch in sorted(best.branches, key=weights.__getitem__):
        if rest := [other for other in kept.branches if other is not branch]:
            without = with_branches(context, best, rest)
            kept = kept if is_worth_its_size(kept, without) else without
    return None if kept is best else kept
