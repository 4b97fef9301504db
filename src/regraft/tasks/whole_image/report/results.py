"""The plain results that the report of `fit` is drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regraft.core.settings import FitSettings
from regraft.core.text import counted
from regraft.data.store import PixelStore
from regraft.report.page import Section
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.learner import Attempt
from regraft.tasks.task import LEAST_IMAGES, Evaluation, TaskScores
from regraft.tasks.whole_image.learners.review import CurvePoint, Doubt
from regraft.tasks.whole_image.task import CVScore, ImageTask
from regraft.train.loop import History


class BranchSummary(NamedTuple):
    encoder: str
    size: int
    stages: Sequence[str]
    views: Sequence[str]
    is_adapted: bool
    weight: float  # in the joined head; those of all branches add up to 1


class Saliency(NamedTuple):
    images: PixelStore
    answers: np.ndarray  # the output that each map is for
    maps: np.ndarray  # (images, side, side), from 0 to 1


class Findings(NamedTuple):
    """What a model gets right and wrong. The three texts are those of a `Report`."""

    answer: str
    sections: list[Section]
    certainty: str = ""
    weakness: str = ""  # empty if it made no mistake
    needs: str = ""  # the kind of image that more labels should go to


@dataclass(frozen=True, eq=False, kw_only=True)
class FitResults:
    task: ImageTask
    settings: FitSettings
    train: PixelStore
    groups: np.ndarray
    cut: str
    head: str
    branches: Sequence[BranchSummary]
    validation: TaskScores | None
    test: TaskScores | None
    operating_point: OperatingPoint | None
    has_validation_split: bool
    evaluation: Evaluation[Any] | None  # on the test images if there are any, and else on the held-out ones
    stage_scores: dict[str, CVScore]
    attempts: Sequence[Attempt]
    outlook: str
    history: History
    doubts: Sequence[Doubt]
    learning_curve: Sequence[CurvePoint]
    saliency: Saliency | None  # an update may have no image at hand

    @property
    def can_cross_validate(self) -> bool:
        """Whether the training images are enough for a figure."""
        return len(np.unique(self.groups)) >= LEAST_IMAGES

    @property
    def scored_kind(self) -> str:
        """What to call the images of `evaluation`."""
        return "test" if self.test else "held-out"

    def certainty(self, expected: str) -> str:
        """Return what the headline was measured on, and what to expect of new images: "80% to 95%"."""
        assert self.evaluation
        images = counted(self.evaluation.scores.images, "test image" if self.test else "image")
        return (
            f"It was measured on {images} that the model had not learnt from. On others like them, expect {expected}."
        )
