"""`distill` for classes, tags and numbers: which student, and what may be stated of it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from regraft.core.budget import Budget
from regraft.core.errors import RegraftError, some
from regraft.core.progress import warn
from regraft.core.settings import DEFAULT_ENCODER, DistillSettings
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders.encoder import POOLED, Encoder
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.pooling import SPREAD
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.distillation import (
    SPARE,
    Counts,
    Distillation,
    Student,
    StudentChoice,
    Timer,
    largest_within_latency,
)
from regraft.tasks.learner import Job, TrainingData
from regraft.tasks.whole_image.distilling.student import (
    MOST_REFERENCES,
    embedding_depends_on_labels,
    graft_head,
    train_student,
)
from regraft.tasks.whole_image.distilling.transfer_set import MOST_IMAGES, TransferSet, transfer_set
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.model import Model, head_on, store_at
from regraft.tasks.whole_image.network import Network
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector
from regraft.tasks.whole_image.task import ImageTask

_UNLABELLED_WITHOUT_LIMIT = 2000
_UNLABELLED_A_SECOND = 5
_LEAST_IMAGES = 4
_DEFAULT_SIZE = 192
_SIZES = (224, 192, 160, 128, 96, 64)
# With time to spare, the student is the default encoder. On smaller images, it is no better than a MobileNet.
_LARGER_SIZES = (126, 168, 224)
_LEAST_COST_OF_LARGER = 2  # times that of the usual student


class WholeImageDistillation(Distillation[TransferSet]):
    teacher: Model[Any, Any]

    def __init__(self, job: Job[DistillSettings], teacher: Model[Any, Any]) -> None:
        super().__init__(job, teacher)
        self.side = max(teacher.side, job.settings.size or 0)
        self.most_unlabelled = _UNLABELLED_WITHOUT_LIMIT
        if job.settings.time:
            self.most_unlabelled = min(MOST_IMAGES, 1 + int(_UNLABELLED_A_SECOND * job.settings.time))

    def for_training(self, train: ImageSet) -> tuple[ImageTask, ImageSet]:
        task = self.teacher.task_definition
        if not train.classes:
            raise RegraftError(
                "No labelled training images were found. Give those that the model was fitted to, with --labels if "
                "they need it, and name images without labels with --unlabelled."
            )
        labelled = task.entry.for_scoring(train, task.classes)
        present = {name for name, count in task.entry.class_counts(labelled).items() if count}
        if unknown := sorted(present - set(task.classes)):
            raise RegraftError(
                f"{labelled.origin} has labels that the model does not know: {some(unknown)}. "
                "Fit a model to these images first, and distil that one."
            )
        if missing := sorted(set(task.classes) - present):
            warn(f"No labelled image shows {some(missing)}, so the student's held-out figures leave them out.")
        return task, labelled

    def check(self, data: TrainingData[ImageSet]) -> None:
        if len(np.unique(data.folds.groups[data.folds.validated])) < _LEAST_IMAGES:
            raise RegraftError(
                f"{data.train.labelled.origin} has too few labelled images to set a student's confidence on. Give at "
                f"least {_LEAST_IMAGES} distinct images or groups, with two or more of a class."
            )
        is_fair = not embedding_depends_on_labels(self.teacher)
        if (alarm := self.teacher.task_definition.alarm) and not self.job.settings.holdout:
            raise alarm.lacks_held_out_images()
        if alarm and not is_fair:
            raise RegraftError(
                "This teacher's features were trained on the labels, so no image is left to set a student's threshold "
                "on. Fit the teacher with --head joined, or without --recall and --false-alarms."
            )
        if not (is_fair or data.images_to_score):
            warn(
                "This teacher's features were trained on the labels, so no labelled image can test the student "
                "fairly, and its confidence may be too high. To learn its accuracy, give --test images that the "
                "teacher has not seen."
            )

    def choose(self, timed: Timer) -> StudentChoice:
        """Unless its size is pinned, a student gets no larger images than its teacher."""
        settings, pinned, largest = self.job.settings, self.job.pinned, self.teacher.side
        if settings.latency is None:
            own_size = "encoder" in pinned and not settings.size
            size = min(open_encoder(settings).spec.size if own_size else _DEFAULT_SIZE, largest)
            choice = StudentChoice(settings.encoder, settings.size or size)
            self._encoder(choice)  # a misspelt stage stops before any work
            return choice

        sizes = [settings.size] if settings.size else [size for size in _SIZES if size <= largest] or [largest]
        best = largest_within_latency(
            (timed(StudentChoice(settings.encoder, size)) for size in sizes), settings.latency
        )
        latency, is_free = settings.latency / SPARE, not pinned.keys() & {"encoder", "size", "scratch", "cut", "freeze"}
        if is_free and _LEAST_COST_OF_LARGER * best.seconds <= latency:
            for size in _LARGER_SIZES:
                if size > largest or (larger := timed(StudentChoice(DEFAULT_ENCODER, size))).seconds > latency:
                    break
                best = larger
        return best

    def untrained(self, choice: StudentChoice) -> Model[Any, Any]:
        task, encoder = self.teacher.task_definition, self._encoder(choice)
        stages = encoder.stages_through(self.job.settings.cut or encoder.stages[-1])
        spreads = [stage + SPREAD for stage in stages if task.reads_spreads and encoder.shapes[stage][1] > 1]
        branch = Branch(encoder, [*stages, *spreads])
        with seeded(0):
            head = head_on([branch], "joined", task.output_count)
            references = torch.rand(MOST_REFERENCES, sum(encoder.shapes[stage][0] for stage in stages))
        detector = OutOfDistributionDetector.fitted(references, range(len(stages)))
        network = Network([branch], head, task.new_calibration(), detector)
        return Model(
            task, network, head="joined", cut=stages[-1], scale=self.teacher.scale, inference=self.job.inference
        )

    def ask_teacher(self, data: TrainingData[ImageSet], choice: StudentChoice, counts: Counts | None) -> TransferSet:
        return transfer_set(
            self.teacher,
            data.train.store,
            data.folds,
            data.unlabelled,
            settings=self.job.settings,
            size=choice.size,
            budget=self.job.budget,
            counts=counts,
        )

    def train(
        self, data: TrainingData[ImageSet], choice: StudentChoice, targets: TransferSet, budget: Budget | None
    ) -> Student:
        context = FitContext(
            **self.student_job(choice, budget),
            task=self.teacher.task_definition,
            train=store_at(data.train.store.subset(targets.labelled_rows), choice.size),
            folds=data.folds.subset(targets.labelled_rows),
            unlabelled=None,
            encoder=self._encoder(choice),
            extractor=FeatureExtractor(self.job.inference, cache="none"),
            images_to_score=data.images_to_score,
        )
        history = train_student(context, targets, self.job.settings)
        (model, surrogate_outputs), counts = graft_head(context, targets, self.teacher), targets.counts
        if (alarm := context.task.alarm) and not model.held_out:
            raise alarm.lacks_held_out_images()
        return Student(
            model=model,
            held_out=model.held_out,
            teacher_outputs=surrogate_outputs,
            history=history,
            encoder_learnt=counts._replace(labelled=counts.labelled - len(targets.held_out)),
            head_learnt=f"{counted(counts.labelled, 'label')}, and the teacher's answers for the rest",
        )

    def _encoder(self, choice: StudentChoice) -> Encoder:
        settings = self.job.settings
        encoder = open_encoder(replace(settings, encoder=choice.encoder, size=choice.size))
        for stage in (settings.cut, settings.freeze):
            encoder.stages_through(stage or encoder.stages[-1])
        if settings.freeze == POOLED:
            raise RegraftError("Freezing every stage leaves nothing to train. Set freeze to an earlier one.")
        return encoder
