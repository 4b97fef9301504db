"""What the pipeline gives a task's learner, and what it asks back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from regraft.core import cache
from regraft.core.budget import Budget
from regraft.core.run_folder import RunFolder
from regraft.core.settings import TrainSettings
from regraft.data.copies.duplicates import stated_groups
from regraft.data.folds import Folds
from regraft.data.image_set import ImageSet
from regraft.data.learnt import Learnt
from regraft.data.store import PixelStore
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.runtime.inference import Inference
from regraft.report.page import Report
from regraft.tasks.entry import Labelled, Split
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.task import Evaluation
from regraft.train.batches import Batches
from regraft.train.launching import Fabric
from regraft.train.loop import Loop
from regraft.train.objective import Objective

MARGIN = 1.2  # on every estimate of time, as a machine's pace drifts
REPORT_SECONDS = 5.0
OPERATIONS_A_SECOND = 3e10  # of linear algebra, on a modest CPU
SettingsT = TypeVar("SettingsT")


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(Generic[SettingsT]):
    """One call of `fit` or `distill`: its settings, where it runs, where it writes, and how long it may take."""

    settings: SettingsT
    pinned: Mapping[str, Any]  # the settings that the user gave, as opposed to defaults
    fabric: Fabric
    inference: Inference
    run: RunFolder | None
    budget: Budget | None

    def loop(self, objective: Objective, batches: Batches, settings: TrainSettings, budget: Budget | None) -> Loop:
        """Return the training loop of this run, which resumes from its checkpoints."""
        is_pinned = "batch_size" in self.pinned
        return Loop(objective, batches, settings, self.fabric, self.run, pinned_batch=is_pinned, budget=budget)


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingData(Generic[Labelled]):
    """All the images that a learner may use. Validation and test images are not here, so they steer nothing."""

    train: Split[Labelled]
    folds: Folds
    unlabelled: PixelStore | None
    images_to_score: int  # the number of validation and test images, for the time estimates
    has_validation_split: bool

    def fingerprints(self) -> dict[str, str]:
        """Return what the images of a resumed run must match."""
        inputs = {"data": self.train.store.fingerprint()}
        if self.unlabelled:
            inputs["unlabelled"] = self.unlabelled.fingerprint()
        if any(groups := stated_groups(self.train.store)):
            inputs["groups"] = cache.fingerprint(groups)
        return inputs


class Kept(NamedTuple):
    """What a learner needs in order to fit again without the images."""

    stores: Sequence[PixelStore]  # the labelled images that it has learnt from, and then any unlabelled ones
    features: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    """What a learner gives back."""

    model: FittedModel[Any, Any]
    held_out: Evaluation[Any] | None  # on training images, each from a model that has not learnt from it
    report: Callable[[Evaluation[Any] | None], Report]  # given the evaluation that is furthest from training
    was_interrupted: bool = False
    kept: Kept | None = None  # if the model can be updated


class Attempt(NamedTuple):
    """One thing that a learner tried or passed over, for the report."""

    name: str
    outcome: str
    seconds: float | None = None
    score: float | None = None  # the task's main metric, on held-out images


class Learner(ABC, Generic[Labelled]):
    """One fit of one task. It is made before any image is decoded, and opens its `encoder` then."""

    encoder: Encoder
    side: int  # of the squares that the pipeline decodes the images to

    @abstractmethod
    def __init__(self, job: Job[Any], task: Any, train: Labelled) -> None: ...

    @staticmethod
    def defaults(pinned: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the defaults that follow from the user's choices, such as the optimiser of a head."""
        return {}

    def most_unlabelled(self, labelled: int) -> int:
        """Return how many unlabelled images it can use beside so many labels. If none, it says why."""
        raise NotImplementedError

    def prepare(self, data: TrainingData[Labelled]) -> None:
        """Settle what depends on the images and the machine, such as another `encoder`, before the run is recorded."""

    def fingerprints(self, data: TrainingData[Labelled]) -> dict[str, str]:
        """Return anything else that a resumed run must match, beside the images, the encoder and the task."""
        return {}

    @abstractmethod
    def fit(self, data: TrainingData[Labelled]) -> Fitted: ...


class Updater(Learner[ImageSet]):
    """One update of one model. Among its training images are stand-ins, whose features it takes from `learnt`."""

    heads: ClassVar[tuple[str, ...]]  # that it can update

    def __init__(self, job: Job[Any], task: Any, model: Any, learnt: Learnt) -> None:
        self.job, self.task, self.model, self.learnt = job, task, model, learnt
