"""What the search can try, and what that is likely to cost."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from regraft.tasks.learner import MARGIN, OPERATIONS_A_SECOND
from regraft.tasks.whole_image.learners.context import FitContext, lowest
from regraft.tasks.whole_image.learners.costs import SALIENCY_IMAGES, finishing_seconds, solving_seconds
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.learners.ridge import Candidate

_OUTER_FOLDS = 5
_HIGH_ACCURACY = 0.9
_RESERVED_UNLABELLED_IMAGES = 300
_FITS_TO_WEIGH_STAGES = 60


class Proposal(NamedTuple):
    """One change to the best candidate so far."""

    name: str  # for the user, to follow "Tried"
    seconds: float  # that it is likely to take, with what it adds to the work that follows
    run: Callable[[Candidate], Candidate | None]  # None if it turns out to have nothing to offer
    # The share by which the cross-validated error must fall, which is a prior for the simpler model.
    # It is None for a proposal that has made sure itself that it does no harm.
    least_gain: float | None = 0.005
    # Whether it is run again on each outer fold's candidate. It may then read no labels but those of that one's probe.
    is_nested: bool = True


class OutOfTimeError(Exception):
    """A proposal needs more time than is left."""

    def __init__(self, seconds: float, spare: float) -> None:
        self.seconds, self.lacking = seconds, seconds - spare


Propose = Callable[[FitContext, Candidate], Proposal | None]  # None where the change does not apply


def outer_folds(probe: Probe) -> list[np.ndarray]:
    """Return the places in the probe of each fold that a nested cross-validation leaves out."""
    return probe.folds.merged(_OUTER_FOLDS)


def is_clearly_higher(errors: Tensor, baseline: Tensor, standard_errors: float) -> bool:
    """Return whether the same images' errors have risen, on average, by more than so many standard errors."""
    rise = errors - baseline
    return lowest([float(-standard_errors * rise.std() / len(rise) ** 0.5), float(-rise.mean())]) == 1


def is_worth_its_size(larger: Candidate, smaller: Candidate) -> bool:
    """Return whether more networks lower the error by more than its noise, which is one standard error."""
    return is_clearly_higher(smaller.image_errors, larger.image_errors, standard_errors=1)


def has_room_to_gain(context: FitContext, best: Candidate) -> bool:
    """Return whether held-out images hold enough mistakes to show that a costly change helps."""
    return not context.task.is_single_label or (best.value or 0) < _HIGH_ACCURACY


def unless_faultless(propose: Propose) -> Propose:
    """Return a `propose` that offers nothing once every held-out image has the right class.

    It is for changes that make every prediction slower, as no gain in accuracy could then be shown for that cost.
    """
    return lambda context, best: None if context.task.is_single_label and best.value == 1 else propose(context, best)


def width_of(candidate: Candidate) -> int:
    return sum(shape[0] for branch in candidate.branches for shape in branch.shapes)


def spare_seconds(context: FitContext, best: Candidate) -> float:
    """Return the time that is left once finishing with this candidate is allowed for."""
    pace = context.seconds_per_image(*best.branches)
    return context.seconds_left() - finishing_seconds(context, pace, width_of(best))


def require_time(context: FitContext, best: Candidate, seconds: float) -> None:
    if context.budget and seconds > (spare := spare_seconds(context, best)):
        raise OutOfTimeError(seconds, spare)


def adding_seconds(
    context: FitContext, best: Candidate, seconds_per_image: float, shapes: Sequence[tuple[int, ...]] = ()
) -> float:
    """Return the time to try more features of this cost and these shapes, and to finish with them if they are kept."""
    images, width = len(context.train), width_of(best)
    extracting = MARGIN * seconds_per_image * (images + context.images_to_score + 2 * SALIENCY_IMAGES)
    solving = solving_seconds(images, width + sum(shape[0] for shape in shapes)) - solving_seconds(images, width)
    inner = [len(context.sample.rows) - len(rows) for rows in outer_folds(context.sample)]
    inversions = sum(10 * count**3 for count in (len(context.sample.rows), *inner))
    return extracting + solving + _FITS_TO_WEIGH_STAGES * inversions / OPERATIONS_A_SECOND


def reserved_seconds(context: FitContext, best: Candidate, added_seconds_per_image: float) -> float:
    """Return the time that a proposal of little promise must leave for learning from the unlabelled images."""
    images = min(len(context.unlabelled or ()), _RESERVED_UNLABELLED_IMAGES)
    return MARGIN * images * (context.seconds_per_image(*best.branches) + added_seconds_per_image)
