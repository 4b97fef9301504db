"""Other ways of pooling the same encoder's features: by region, or over more views of each image."""

from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.learners.ridge import Candidate
from regraft.tasks.whole_image.search.proposal import Proposal, adding_seconds, reserved_seconds
from regraft.tasks.whole_image.search.proposals.names import with_branches

_LEAST_GAIN_OF_A_VIEW = 0.02  # it is high because a view makes every prediction slower


def propose_cells(context: FitContext, best: Candidate) -> Proposal | None:
    """The cells help where it matters in which part of the frame something lies."""
    branch = context.with_cells(context.with_spreads(context.branch))
    if branch.stages == context.first_branch.stages:
        return None
    seconds = adding_seconds(context, best, 0, branch.shapes)
    return Proposal(
        "noting where in the picture things are", seconds, lambda each: with_branches(context, each, [branch])
    )


def propose_view(view: str, context: FitContext, best: Candidate) -> Proposal:
    """Average the leading branch's features over one more view. One that changes the label loses when scored."""
    leader = best.leading_branch
    pace = context.seconds_per_image(leader) / len(leader.views)
    seconds = adding_seconds(context, best, pace) + reserved_seconds(context, best, pace)

    def run(candidate: Candidate) -> Candidate:
        branches = [
            each.changed(views=[*each.views, view]) if each.encoder is leader.encoder else each
            for each in candidate.branches
        ]
        return with_branches(context, candidate, branches)

    return Proposal(f"a second look at each image, {view}", seconds, run, _LEAST_GAIN_OF_A_VIEW)
