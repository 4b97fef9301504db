"""What the search can try, and what that is likely to cost."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from regraft.tasks.learner import MARGIN, OPERATIONS_A_SECOND
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.learners.costs import SALIENCY_IMAGES, finishing_seconds, solving_seconds
from regraft.tasks.whole_image.learners.ridge import Candidate

_HIGH_ACCURACY = 0.9
_FITS_TO_WEIGH_STAGES = 60
_RESERVED_UNLABELLED_IMAGES = 300


class Proposal(NamedTuple):
    """One change to the best candidate so far."""

    name: str  # for the user, to follow "Tried"
    seconds: float  # that it is likely to take, with what it adds to the work that follows
    run: Callable[[], Candidate | None]  # None if it turns out to have nothing to offer
    # The share by which the cross-validated error must fall, which is a prior for the simpler model.
    # It is None for a proposal that has made sure itself that it does no harm.
    least_gain: float | None = 0.005


Propose = Callable[[FitContext, Candidate], Proposal | None]  # None where the change does not apply


def is_clearly_higher(errors: Tensor, baseline: Tensor, standard_errors: float) -> bool:
    """Return whether the same images' errors have risen, on average, by more than so many standard errors."""
    rise = errors - baseline
    return bool(rise.mean() > standard_errors * rise.std() / len(rise) ** 0.5)


def has_room_to_gain(context: FitContext, best: Candidate) -> bool:
    """Return whether held-out images hold enough mistakes to show that a costly change helps."""
    return not context.task.is_single_label or (best.score.value is not None and best.score.value < _HIGH_ACCURACY)


def width_of(candidate: Candidate) -> int:
    return sum(shape[0] for branch in candidate.branches for shape in branch.shapes)


def spare_seconds(context: FitContext, best: Candidate) -> float:
    """Return the time that is left once finishing with this candidate is allowed for."""
    assert context.budget is not None
    return context.budget.left - finishing_seconds(context, context.seconds_per_image(*best.branches), width_of(best))


def adding_seconds(
    context: FitContext, best: Candidate, seconds_per_image: float, shapes: Sequence[tuple[int, ...]] = ()
) -> float:
    """Return the time to try more features of this cost and these shapes, and to finish with them if they are kept."""
    images, width = len(context.train), width_of(best)
    extracting = MARGIN * seconds_per_image * (images + context.images_to_score + 2 * SALIENCY_IMAGES)
    solving = solving_seconds(images, width + sum(shape[0] for shape in shapes)) - solving_seconds(images, width)
    weighing = _FITS_TO_WEIGH_STAGES * 10 * len(context.sample.rows) ** 3 / OPERATIONS_A_SECOND
    return extracting + solving + weighing


def reserved_seconds(context: FitContext, best: Candidate, added_seconds_per_image: float) -> float:
    """Return the time that a proposal of little promise must leave for learning from the unlabelled images."""
    images = min(len(context.unlabelled or ()), _RESERVED_UNLABELLED_IMAGES)
    return MARGIN * images * (context.seconds_per_image(*best.branches) + added_seconds_per_image)
