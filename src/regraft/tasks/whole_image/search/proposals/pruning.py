"""Dropping the networks and blocks that do not earn their share of the model's size and of a prediction's time."""

from functools import partial

from regraft.features.branch import Branch
from regraft.networks.pooling import base_stage
from regraft.tasks.whole_image.learners.context import FitContext, lowest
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


def propose_cut(context: FitContext, best: Candidate) -> Proposal | None:
    """The last blocks have specialised to their pretraining, so on other images a head may do better without them."""
    if context.settings.cut or context.settings.head != "joined" or not any(map(_shorter, best.branches)):
        return None
    seconds = 3 * len(best.branches) * adding_seconds(context, best, 0)
    return Proposal("cutting off a network's last blocks", seconds, partial(_cut, context), None)


def _cut(context: FitContext, best: Candidate) -> Candidate | None:
    kept = best
    for place, branch in enumerate(best.branches):
        before, after = kept.branches[:place], kept.branches[place + 1 :]
        options = [kept, *(with_branches(context, kept, [*before, each, *after]) for each in _shorter(branch))]
        kept = options[lowest([option.error for option in options])]
    return None if kept is best else kept


def _shorter(branch: Branch) -> list[Branch]:
    """Return a transformer's branch as it is when cut at each of its maps but the last."""
    maps = [stage for stage in branch.stages if stage in branch.encoder.taps and branch.encoder.is_transformer]
    return [
        branch.changed(stages=[stage for stage in branch.stages if base_stage(stage) in maps[:count]])
        for count in range(1, len(maps))
    ]
