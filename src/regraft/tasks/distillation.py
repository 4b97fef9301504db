"""What the pipeline asks of a task whose models can be distilled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from regraft.core.budget import Budget
from regraft.core.errors import RegraftError
from regraft.core.settings import DistillSettings, FitSettings
from regraft.data.image_set import ImageSet
from regraft.networks.runtime.timing import milliseconds
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.learner import Job, TrainingData
from regraft.tasks.task import Evaluation, Outputs, Task
from regraft.train.loop import History

SPARE = 1.05  # a latency must be met with this much room, as no two measurements agree
Targets = TypeVar("Targets", bound=Any)  # what the teacher has said of some images. It has their `counts`.


class StudentChoice(NamedTuple):
    encoder: str
    size: int
    seconds: float = 0.0  # for one image in ONNX Runtime; measured only if a latency was asked for


Timer = Callable[[StudentChoice], StudentChoice]  # it fills in the seconds


class Counts(NamedTuple):
    """How many images of each kind the teacher is shown."""

    labelled: int
    unlabelled: int
    crops: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Student:
    model: FittedModel[Any, Any]
    held_out: Evaluation[Any] | None  # on labelled images that its encoder never saw
    teacher_outputs: Outputs = field(default_factory=dict)  # for those, from a teacher that was refitted without each
    history: History
    encoder_learnt: Counts
    head_learnt: str  # in words, for the report


class Distillation(ABC, Generic[Targets]):
    """One teacher and its student. The pipeline calls these methods in the order in which they stand."""

    side: int  # of the squares that the pipeline decodes the images to
    most_unlabelled: int
    label_settings = FitSettings()  # under which the task's entry checks the labels

    def __init__(self, job: Job[DistillSettings], teacher: Any) -> None:
        self.job = job
        self.teacher = teacher

    @abstractmethod
    def for_training(self, train: ImageSet) -> tuple[Task[Any], ImageSet]:
        """Return the student's task and the labelled images, or stop if they do not suit the teacher."""

    @abstractmethod
    def check(self, data: TrainingData[ImageSet]) -> None:
        """Stop if no student can be made from these images."""

    @abstractmethod
    def choose(self, timed: Timer) -> StudentChoice:
        """Return the student that the settings ask for, or stop if there can be none."""

    @abstractmethod
    def untrained(self, choice: StudentChoice) -> FittedModel[Any, Any]:
        """Return a model of the student's shape, to be timed."""

    @abstractmethod
    def ask_teacher(self, data: TrainingData[ImageSet], choice: StudentChoice, counts: Counts | None) -> Targets:
        """Show the teacher as many images as its share of the time allows, or the `counts` of a resumed run."""

    @abstractmethod
    def train(
        self, data: TrainingData[ImageSet], choice: StudentChoice, targets: Targets, budget: Budget | None
    ) -> Student: ...

    def student_job(self, choice: StudentChoice, budget: Budget | None) -> dict[str, Any]:
        """Return the fields of a job that fits a head on the student's encoder."""
        own = self.job.settings
        settings = FitSettings(encoder=choice.encoder, size=choice.size, cut=own.cut, seed=own.seed)
        return vars(self.job) | {"settings": settings, "budget": budget}


def largest_within_latency(choices: Iterable[StudentChoice], latency: float) -> StudentChoice:
    """Return the first of the timed choices that is fast enough. They come from the largest to the smallest."""
    for choice in choices:
        if SPARE * choice.seconds <= latency:
            return choice
    raise RegraftError(
        f"No student meets a latency of {milliseconds(latency)} on one core of this machine. The fastest, "
        f"{choice.encoder} at {choice.size} px, needs {milliseconds(SPARE * choice.seconds)}. "
        "Raise --latency, or name a smaller --encoder or --size."
    )
