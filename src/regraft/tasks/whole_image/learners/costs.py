"""What the steps of a fit are likely to cost, so that it ends within its time limit."""

from regraft.tasks.learner import MARGIN, OPERATIONS_A_SECOND, REPORT_SECONDS
from regraft.tasks.whole_image.learners.context import FitContext

SALIENCY_IMAGES = 8  # that the report draws a saliency map for, each at the cost of about two predictions


def solving_seconds(images: int, width: int) -> float:
    """Return the time that a ridge regression takes on features of this shape."""
    smaller = min(images, width)
    return (4 * images * width * smaller + 4 * smaller**3) / OPERATIONS_A_SECOND


def finishing_seconds(context: FitContext, seconds_per_image: float, width: int = 0) -> float:
    """Return the time from the last choice to the written report, for a head on features of this cost and width."""
    scoring = MARGIN * seconds_per_image * (context.images_to_score + 2 * SALIENCY_IMAGES)
    return REPORT_SECONDS + scoring + solving_seconds(len(context.train), width)
