"""Other ways of pooling the same encoder's features: by region, or over more views of each image."""

from regraft.features.branch import Branch
from regraft.learners.context import FitContext
from regraft.learners.ridge import Candidate, candidate_of
from regraft.networks.encoder import PIXELS
from regraft.networks.pooling import CELLS
from regraft.search.proposal import Proposal, adding_seconds, reserved_seconds

_MOST_IMAGES_FOR_CELLS = 1000  # the cells are nine times as wide, so more images would make the head slow to solve
_MOST_CHANNELS_FOR_CELLS = 768
_LEAST_GAIN_OF_A_VIEW = 0.02  # it is high because a view makes every prediction slower


def branch_with_cells(context: FitContext) -> Branch:
    """Return the context's branch, which also reads each stage's mean in 3×3 cells if the search may try those."""
    branch = context.with_spreads(context.branch)
    if not context.budget or context.settings.head != "joined" or len(context.train) > _MOST_IMAGES_FOR_CELLS:
        return branch
    shapes = {stage: branch.encoder.shapes[stage] for stage in context.branch.stages if stage != PIXELS}
    divisible = [
        stage for stage, (channels, side, _) in shapes.items() if channels <= _MOST_CHANNELS_FOR_CELLS and side >= 3
    ]
    return branch.changed(stages=[*branch.stages, *(stage + CELLS for stage in divisible)])


def propose_cells(context: FitContext, best: Candidate) -> Proposal | None:
    """The cells help where it matters in which part of the frame something lies."""
    branch = branch_with_cells(context)
    if not any(stage.endswith(CELLS) for stage in branch.stages):
        return None
    seconds = adding_seconds(context, best, 0, branch.shapes)
    return Proposal("noting where in the picture things are", seconds, lambda: candidate_of(context, [branch]))


def propose_view(view: str, context: FitContext, best: Candidate) -> Proposal:
    """Average the leading branch's features over one more view. One that changes the label loses when scored."""
    leader = best.leading_branch
    branches = [leader.changed(views=[*leader.views, view]) if each is leader else each for each in best.branches]
    pace = context.seconds_per_image(leader) / len(leader.views)
    seconds = adding_seconds(context, best, pace) + reserved_seconds(context, best, pace)
    name = f"a second look at each image, {view}"
    return Proposal(name, seconds, lambda: candidate_of(context, branches), _LEAST_GAIN_OF_A_VIEW)
