"""What a learner is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from regraft.core.processes import broadcast
from regraft.core.settings import FitSettings
from regraft.data.folds import Folds
from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor, Features
from regraft.networks.encoders.encoder import PIXELS, Encoder
from regraft.networks.pooling import CELLS, SPREAD, base_stage
from regraft.tasks.learner import Attempt, Job, Kept
from regraft.tasks.task import Evaluation
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.task import CVScore, ImageTask
from regraft.train.loop import History

SAMPLE_IMAGES = 600  # choices are made on at most this many labels, as their cost grows with its cube
_LEAST_GAIN_OF_AN_ENCODING = 0.02  # over the plainest one, as a share of its error
MOST_IMAGES_FOR_CELLS = 1000  # the cells are nine times as wide, so more images would make the head slow to solve
_MOST_CHANNELS_FOR_CELLS = 768


@dataclass(frozen=True, eq=False, kw_only=True)
class FitContext(Job[FitSettings]):
    """All that a learner of whole images may use. Validation and test images are not here, so they steer nothing."""

    task: ImageTask
    train: PixelStore
    folds: Folds
    unlabelled: PixelStore | None
    encoder: Encoder  # the one that the settings name
    extractor: FeatureExtractor
    images_to_score: int  # the number of validation and test images, for the time estimates

    @cached_property
    def branch(self) -> Branch:
        """Every stage of the encoder up to the cut."""
        stages = self.encoder.stages_through(self.settings.cut or self.encoder.stages[-1])
        return Branch(self.encoder, stages, "grid" if PIXELS in stages else "mean")  # the pixels' mean is only a colour

    def with_spreads(self, branch: Branch) -> Branch:
        """Return the branch that a joined head reads: with each map's spread too, if the task gains from those."""
        if not (self.task.reads_spreads and self.settings.head == "joined" and branch.pooling == "mean"):
            return branch
        maps = [stage for stage in branch.stages if branch.encoder.shapes[stage][1] > 1]
        return branch.changed(stages=[*branch.stages, *(stage + SPREAD for stage in maps)])

    def with_cells(self, branch: Branch) -> Branch:
        """Return the branch that also reads each map's mean in 3×3 cells, if a joined head can afford those."""
        if self.settings.head != "joined" or branch.pooling != "mean" or len(self.train) > MOST_IMAGES_FOR_CELLS:
            return branch
        shapes = {stage: branch.encoder.shapes[stage] for stage in branch.stages if stage == base_stage(stage)}
        divisible = [
            stage for stage, (channels, side, _) in shapes.items() if channels <= _MOST_CHANNELS_FOR_CELLS and side >= 3
        ]
        return branch.changed(stages=[*branch.stages, *(stage + CELLS for stage in divisible)])

    @cached_property
    def first_branch(self) -> Branch:
        """What the quick model reads. Cells have been shown to help it only for classes, and on a transformer."""
        branch = self.with_spreads(self.branch)
        return self.with_cells(branch) if self.task.is_single_label and self.encoder.is_transformer else branch

    @cached_property
    def probe(self) -> Probe:
        return Probe.of(self.task, self.train.images, self.folds)

    @cached_property
    def sample(self) -> Probe:
        """The probe that choices are made with."""
        return self.probe.sample(SAMPLE_IMAGES, self.settings.seed)

    def features(self, branches: Sequence[Branch]) -> Features:
        """Return the features of the training images. They are extracted once, however often they are asked for."""
        return self.extractor(branches, self.train)

    def seconds_per_image(self, *branches: Branch) -> float:
        return sum(self.extractor.seconds_per_image(branch, self.train) for branch in branches)

    def compacted(self, encoder: Encoder) -> Encoder:
        """Return an encoder for the search, with 16-bit weights unless the user has named it.

        They are rounded before any feature is read, so the stored model is exactly the one that was validated.
        """
        if "encoder" not in self.pinned:
            encoder.round_to_float16()
        return encoder

    def seconds_left(self) -> float:
        """Return the rest of the time limit by the first process's clock, so that all processes plan alike."""
        assert self.budget is not None
        return broadcast(self.budget.left)

    def stage_scores(self, probe: Probe) -> dict[str, CVScore]:
        """Return how well each stage up to the cut does by itself."""
        stages = zip(self.branch.stages, self.features([self.branch]), strict=True)
        return {stage: probe.score_stage(features) for stage, features in stages}


def lowest(errors: Sequence[float]) -> int:
    """Return the place of the first lowest error as the first process sees it. Others may round differently."""
    return broadcast(int(np.argmin(errors)))


def with_best_encoding(context: FitContext) -> FitContext:
    """Return the context with the encoding of its labels, such as their logarithm, that cross-validates best."""
    options = [replace(context, task=task) for task in context.task.encodings(context.train.images)]
    if len(options) == 1 or not context.folds.validated.any():
        return options[0]
    kernel = context.sample.kernels(context.features([context.branch])).mean(dim=0)
    errors = [option.sample.score(*option.sample.ridge.fit_kernel(kernel)).value or 0 for option in options]
    errors[0] *= 1 - _LEAST_GAIN_OF_AN_ENCODING
    return options[lowest(errors)]


def best_stage(scores: Mapping[str, CVScore], among: Sequence[str]) -> str:
    """Return the stage with the lowest error. Of equally good stages, it is the later one."""
    return min(reversed(among), key=lambda stage: round(scores[stage].error, 5))


@dataclass(frozen=True, eq=False, kw_only=True)
class FitResult:
    model: Model[Any, Any]
    out_of_fold: Evaluation[Any] | None  # on training images, each from a head that was not trained on it
    stage_scores: dict[str, CVScore]
    frozen_features: list[np.ndarray]  # of the training images, from encoders that have not learnt their labels
    branch_weights: Sequence[float] = (1.0,)
    history: History = field(default_factory=list)
    attempts: Sequence[Attempt] = ()
    outlook: str = ""  # a sentence on whether a longer search would help
    was_interrupted: bool = False
    kept: Kept | None = None
