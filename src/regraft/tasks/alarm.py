"""The threshold between the normal class and all others, and what the held-out images can promise of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from regraft.core.errors import RegraftError, some, unknown
from regraft.core.settings import FitSettings
from regraft.core.text import counted
from regraft.data.image_set import NORMAL_NAMES
from regraft.data.tables.label_cells import label_text
from regraft.tasks.statistics.intervals import effective_count
from regraft.tasks.statistics.tolerance import (
    CONFIDENCE,
    expected_share_below,
    most_share_below,
    scores_needed,
    threshold_with_share_below,
)

_MARGIN = 1e-4  # of the scores' range. With it, rounding cannot move an image that set the threshold across it.


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """A model's threshold, and what to expect of it on new images like the held-out ones. Shares run from 0 to 1.

    `recall` is the share of the defects that it catches on average, and `false_alarms` the share of the normal images
    that it flags. `least_recall` and `most_false_alarms` each hold with 90% confidence. Without defects to measure it
    on, the recall is None. `false_alarms_without_margin` are those of a threshold that just catches all these defects.
    """

    threshold: float
    recall: float | None
    least_recall: float | None
    false_alarms: float
    most_false_alarms: float
    defects: int
    normal_images: int
    false_alarms_without_margin: float | None = None

    def summary(self) -> list[str]:
        """Return the promise as sentences."""
        or_fewer = " or fewer" if self.false_alarms * (self.normal_images + 1) <= 1 + _MARGIN else ""
        sure = f"with {CONFIDENCE:.0%} confidence"
        cost = (
            f"Expected false alarms: {self.false_alarms:.1%}{or_fewer} of normal images, and {sure} at most "
            f"{self.most_false_alarms:.1%} (from {counted(self.normal_images, 'normal image')})."
        )
        if self.recall is None:
            return [cost]
        or_more = " or more" if (1 - self.recall) * (self.defects + 1) <= 1 + _MARGIN else ""
        caught = (
            f"Expected recall: {self.recall:.1%}{or_more} of defects, and {sure} at least {self.least_recall:.1%} "
            f"(from {counted(self.defects, 'defect')})."
        )
        return [caught, cost]


@dataclass(frozen=True, kw_only=True)
class Alarm:
    """What the user has asked of the threshold: a `recall`, or else a share of `false_alarms`.

    An image is flagged if its score is above the threshold. Every class but `normal` counts as a defect.
    """

    normal: str
    recall: float | None = None
    false_alarms: float | None = None

    @classmethod
    def asked(cls, classes: Sequence[str], settings: FitSettings) -> Self | None:
        """Return the threshold that the settings ask for among these classes, if they ask for one."""
        if not (settings.recall or settings.false_alarms):
            return None
        normal = normal_class(classes, settings.normal)
        return cls(normal=normal, recall=settings.recall, false_alarms=settings.false_alarms)

    def threshold(self, scores: np.ndarray, is_defect: np.ndarray, groups: np.ndarray) -> float:
        """Return the threshold that gives what was asked, from scores of images that their model did not learn from."""
        margin = _MARGIN * (float(np.ptp(scores)) or 1.0)
        normal, normal_count = -scores[~is_defect], effective_count(groups[~is_defect])
        if not self.recall:
            assert self.false_alarms is not None
            return margin - threshold_with_share_below(normal, self.false_alarms, normal_count)
        defects, count, misses = scores[is_defect], effective_count(groups[is_defect]), 1 - self.recall
        threshold, lowest = threshold_with_share_below(defects, misses, count), float(defects.min())
        if threshold < lowest:
            # The defects' tail is a guess, which ends deep among the normal scores if the defects lie far apart. So
            # the false alarms may grow only by the factor by which the misses must shrink.
            growth = expected_share_below(defects, lowest, count) / misses
            false_alarms = growth * expected_share_below(normal, -lowest, normal_count)
            threshold = min(lowest, max(threshold, -threshold_with_share_below(normal, false_alarms, normal_count)))
        return threshold - margin

    def lacks_held_out_images(self) -> RegraftError:
        return RegraftError(
            f"A threshold is set on held-out images of '{self.normal}' and of another class, and there are none. "
            "Give each at least two distinct images, and keep holdout above 0."
        )

    def shortfalls(self, point: OperatingPoint) -> list[str]:
        """Return a sentence if the held-out images are too few to show what was asked."""
        if self.recall and point.defects < (needed := scores_needed(1 - self.recall)):
            text = (
                f"{counted(point.defects, 'defect')} cannot show a recall of {100 * self.recall:g}%: that takes "
                f"{needed:,}, at {CONFIDENCE:.0%} confidence. "
                f"The threshold rejects about {point.false_alarms:.0%} of normal images"
            )
            if (more := math.ceil(round(self.recall / (1 - self.recall), 6)) - point.defects) <= 0:
                return [f"{text}. Count on the lower bound, or add {needed - point.defects:,} more defects."]
            return [
                f"{text}, as it leaves a margin below all the defects. Just catching them would reject "
                f"{point.false_alarms_without_margin:.0%}. With {more:,} more defects it needs no margin, and further "
                "ones usually lower the cost."
            ]
        if self.false_alarms and self.false_alarms * (point.normal_images + 1) < 1:
            return [
                f"{counted(point.normal_images, 'normal image')} cannot show false alarms of "
                f"{100 * self.false_alarms:g}%: that takes {scores_needed(self.false_alarms):,}, at {CONFIDENCE:.0%} "
                "confidence. Count on the upper bound, or add normal images."
            ]
        return []


def operating_point(threshold: float, scores: np.ndarray, is_defect: np.ndarray, groups: np.ndarray) -> OperatingPoint:
    """Return what a threshold will do, going by held-out scores. The images of one group count as one."""
    normal = (-scores[~is_defect], -threshold, effective_count(groups[~is_defect]))
    recall = least_recall = without_margin = None
    if is_defect.any():
        defects = (scores[is_defect], threshold, effective_count(groups[is_defect]))
        recall, least_recall = 1 - expected_share_below(*defects), 1 - most_share_below(*defects)
        without_margin = expected_share_below(normal[0], -scores[is_defect].min(), normal[2])
    return OperatingPoint(
        threshold=threshold,
        recall=recall,
        least_recall=least_recall,
        false_alarms=expected_share_below(*normal),
        most_false_alarms=most_share_below(*normal),
        defects=len(np.unique(groups[is_defect])),
        normal_images=len(np.unique(groups[~is_defect])),
        false_alarms_without_margin=without_margin,
    )


def normal_class(classes: Sequence[str], named: str | None) -> str:
    """Return the class that needs no attention: the one that the user has named, or the one with a usual name."""
    if named is not None:
        matches = [name for name in classes if name.casefold() == label_text(named).casefold()]
        if label_text(named) not in classes and len(matches) != 1:
            raise unknown("class for --normal called", named, classes)
        return label_text(named) if label_text(named) in classes else matches[0]
    usual = [name for name in classes if name.casefold() in NORMAL_NAMES] if len(classes) > 1 else list(classes)
    if len(usual) != 1:
        raise RegraftError(
            f"It is unclear which of {some(usual or classes)} needs no attention. Name it with --normal."
        )
    return usual[0]
