"""What a way of fitting a head is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from regraft.base.budget import Budget
from regraft.base.settings import FitSettings
from regraft.data.folds import across_classes, sample_by_class
from regraft.data.store import PixelStore
from regraft.learners.probe import CVScore
from regraft.measure.ridge import GroupedRidgeCV, class_weights
from regraft.models.classifier import Branch
from regraft.networks.encoder import Encoder
from regraft.networks.heads import Head
from regraft.runtime.inference import Inference
from regraft.runtime.processes import Fabric
from regraft.search.sources import Reader, Source
from regraft.train.loop import History
from regraft.train.run_folder import RunFolder

_SEARCH_IMAGES = 600  # choices are made on at most these, as they cost the cube of it


@dataclass(frozen=True, eq=False)
class Task:
    train: PixelStore
    groups: np.ndarray  # training images that are held out together
    validation: PixelStore | None
    unlabelled: PixelStore | None
    test_images: int  # only their number, as scoring them takes time
    reader: Reader  # of the encoder that the settings name
    settings: FitSettings
    pinned: Mapping[str, Any]  # the settings that the user gave
    fabric: Fabric
    run: RunFolder | None
    budget: Budget | None

    @property
    def encoder(self) -> Encoder:
        return self.reader.encoder

    @property
    def source(self) -> Source:
        """Every stage up to the cut."""
        return Source(self.reader, self.encoder.stages_through(self.settings.cut or self.encoder.stages[-1]))

    @property
    def classes(self) -> int:
        return len(self.train.images.classes)

    @property
    def inference(self) -> Inference:
        return Inference.on(self.fabric.device, self.settings.precision)

    @property
    def scored_images(self) -> int:
        """That the finished model has yet to see."""
        return len(self.validation or ()) + self.test_images

    @cached_property
    def sample(self) -> "Sample":
        return self.sample_of(np.arange(len(self.train)))

    def sample_of(self, rows: np.ndarray) -> "Sample":
        labels = self.train.images.labels
        rows = rows[sample_by_class(labels[rows], _SEARCH_IMAGES, self.settings.seed)]
        present, own_labels = np.unique(labels[rows], return_inverse=True)
        return Sample(rows, labelled_set(own_labels, self.groups[rows], len(present)))


class Sample(NamedTuple):
    rows: np.ndarray
    labelled: GroupedRidgeCV


def labelled_set(labels: np.ndarray, groups: np.ndarray, classes: int) -> GroupedRidgeCV:
    return GroupedRidgeCV(labels, across_classes(labels, groups), classes, class_weights(labels, classes)[labels])


class Embedded(NamedTuple):
    store: PixelStore
    embeddings: Tensor  # as `OutOfDistributionDetector` compares them


class Trial(NamedTuple):
    name: str
    outcome: str
    seconds: float | None = None
    accuracy: float | None = None  # on held-out images


@dataclass(frozen=True, eq=False)
class Graft:
    branches: Sequence[Branch]
    head: Head
    cut: str
    references: Embedded  # some of the images that the head was trained on
    held_out: Embedded | None
    logits: Tensor | None  # for `held_out`, each from a head that was not trained on that image
    stage_verdicts: dict[str, CVScore]
    frozen: Sequence[Source]  # features that have not learnt the labels, so that they can be checked against them
    compared: Sequence[int] | None = None  # see `OutOfDistributionDetector`
    shares: dict[str, float] = field(default_factory=dict)  # of each source in a joined head
    training_scores: Tensor | None = None  # a ridge head's held-out ones, for every training image
    history: History = field(default_factory=list)
    trials: Sequence[Trial] = ()
    was_interrupted: bool = False


class Candidate(NamedTuple):
    fit: Callable[[Task], Graft]
    defaults: Mapping[str, Any]  # settings, for those that the user leaves open
