"""How long the parts of a search are likely to take."""

from collections.abc import Sequence

from regraft.search.mix import Mix
from regraft.search.task import Task

MARGIN = 1.2  # a machine's pace drifts
REPORT_SECONDS = 5.0
DRAWN_IMAGES = 8  # that the report shows the evidence in
_OPERATIONS_A_SECOND = 3e10  # of linear algebra, on a modest CPU
_FITS_TO_MIX = 60


def solving_seconds(images: int, width: int) -> float:
    smaller = min(images, width)
    return (4 * images * width * smaller + 4 * smaller**3) / _OPERATIONS_A_SECOND


def finishing_seconds(task: Task, pace: float, width: int) -> float:
    """From a chosen mix to the written report."""
    scoring = MARGIN * pace * (task.scored_images + 2 * DRAWN_IMAGES)
    return REPORT_SECONDS + scoring + solving_seconds(len(task.train), width)


def width_of(mix: Mix) -> int:
    return sum(shape[0] for source in mix.sources for shape in source.branch.shapes)


def spare_seconds(task: Task, mix: Mix) -> float:
    assert task.budget is not None
    return task.budget.left - finishing_seconds(task, mix.pace(task), width_of(mix))


def adding_seconds(task: Task, mix: Mix, pace: float, shapes: Sequence[tuple[int, ...]] = ()) -> float:
    """To try features of this pace and these shapes, and to finish with them if they are kept."""
    images, before = len(task.train), width_of(mix)
    solving = solving_seconds(images, before + sum(shape[0] for shape in shapes)) - solving_seconds(images, before)
    mixing = _FITS_TO_MIX * 10 * len(task.sample.rows) ** 3 / _OPERATIONS_A_SECOND
    return MARGIN * pace * (images + task.scored_images + 2 * DRAWN_IMAGES) + solving + mixing
