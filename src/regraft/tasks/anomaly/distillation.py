"""`distill` for an anomaly model: train the student's encoder on the teacher's patches, and fit a head on it."""

import math
from dataclasses import asdict, replace

import numpy as np

from regraft.core.budget import Budget
from regraft.core.errors import RegraftError
from regraft.core.settings import DistillSettings, FitSettings
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.features.branch import Branch
from regraft.features.tiled import TiledBranch
from regraft.features.tiling import Tiling
from regraft.networks.encoders.opening import open_encoder, resized_encoder
from regraft.networks.patches import patch_side, patch_stages
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.anomaly.entry import ANOMALY, LEAST_DEFECTS
from regraft.tasks.anomaly.learner import AnomalyContext, fit_anomaly_model
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.anomaly.network import AnomalyHead, AnomalyNetwork
from regraft.tasks.anomaly.patch_distillation import PatchDistillation
from regraft.tasks.anomaly.patch_targets import MOST_FRAMES, PatchCrops, PatchTargets, patch_targets
from regraft.tasks.anomaly.task import Anomaly
from regraft.tasks.distillation import Counts, Distillation, Student, StudentChoice, Timer, largest_within_latency
from regraft.tasks.fitted_model import THUMBNAIL_SIDE
from regraft.tasks.learner import Job, TrainingData

_MEMORY_SIZE = 2048  # with more, comparing the patches would take longer than the student's encoder
_ZOOMS = (1, 0.75, 0.5, 0.35, 0.25)  # of the teacher's frame, that a latency chooses among
_LEAST_SIZE = 32
_MADE_UP_PATCHES = 20_000  # that the teacher is shown, unless one copy of each image has more
_MOST_COPIES = 4
_TEACHER_SHARE = 0.35  # of the time
_TRAINING_SHARE = 0.6  # of what is left after that


class AnomalyDistillation(Distillation[PatchTargets]):
    teacher: AnomalyModel
    side = THUMBNAIL_SIDE
    most_unlabelled = MOST_FRAMES

    def __init__(self, job: Job[DistillSettings], teacher: AnomalyModel) -> None:
        super().__init__(job, teacher)
        self.label_settings = FitSettings(**asdict(teacher.task_definition.alarm))
        self.teacher_size = round(math.sqrt(math.prod(teacher.frame)))
        self.pretrained = open_encoder(replace(job.settings, size=None))
        self.stages = patch_stages(self.pretrained, job.settings.cut)
        self.stride = patch_side(self.pretrained, self.stages[-1])
        # The head leaves out a convolutional network's finer stages, in which any grain looks new.
        self.head_stages = [stage for stage in self.stages if patch_side(self.pretrained, stage) == self.stride]

    def for_training(self, train: ImageSet) -> tuple[Anomaly, ImageSet]:
        images = ANOMALY.for_training(train, self.label_settings)
        return Anomaly.of(images, self.label_settings), images

    def check(self, data: TrainingData[ImageSet]) -> None:
        if not (len(self._shown_rows(data)) or data.unlabelled):
            raise RegraftError("Every normal image shares a group with a defect. Name more images with --unlabelled.")

    def choose(self, timed: Timer) -> StudentChoice:
        """A student sees as much detail as its teacher, unless a latency forbids it."""
        settings = self.job.settings
        if settings.latency is None:
            return StudentChoice(settings.encoder, settings.size or self.teacher_size)
        zoomed = dict.fromkeys(max(_LEAST_SIZE, round(zoom * self.teacher_size)) for zoom in _ZOOMS)
        choices = (StudentChoice(settings.encoder, size) for size in ([settings.size] if settings.size else zoomed))
        return largest_within_latency(map(timed, choices), settings.latency)

    def untrained(self, choice: StudentChoice) -> AnomalyModel:
        teacher = self.teacher
        tiling = Tiling.planned(choice.size, teacher.frame[0] / teacher.frame[1], self.stride)
        encoder = resized_encoder(self.pretrained, self.job.settings, tiling.tile * tiling.stride)
        branch = TiledBranch(Branch(encoder, self.head_stages, "map"), tiling)
        network = AnomalyNetwork(branch, AnomalyHead(sum(branch.widths), _MEMORY_SIZE, pools_all=False))
        return AnomalyModel(
            teacher.task_definition, network, head="memory", scale=teacher.scale, inference=self.job.inference
        )

    def ask_teacher(self, data: TrainingData[ImageSet], choice: StudentChoice, counts: Counts | None) -> PatchTargets:
        rows, images, budget = self._shown_rows(data), data.train.labelled, self.job.budget
        shown = ImageSet.joined(
            [images.subset(rows), *([data.unlabelled.images] if data.unlabelled else [])], images.origin
        )
        copies, tiling = 0, self.teacher.network.branch.tiling
        if len(np.unique(data.folds.groups[data.folds.strata > 0])) < LEAST_DEFECTS:  # real ones teach the head better
            copies = min(_MOST_COPIES, max(1, round(_MADE_UP_PATCHES / (len(shown) * tiling.rows * tiling.columns))))
        if counts:
            shown, budget = shown.subset(np.arange(sum(counts))), None
        budget = budget and budget.less((1 - _TEACHER_SHARE) * budget.left)
        return patch_targets(self.teacher, shown, len(rows), copies, self.job.settings.seed, budget)

    def train(
        self, data: TrainingData[ImageSet], choice: StudentChoice, targets: PatchTargets, budget: Budget | None
    ) -> Student:
        job, settings, groups = self.job, self.job.settings, data.folds.groups
        finest = patch_side(self.pretrained, self.stages[0])
        crops = PatchCrops(targets, choice.size / self.teacher_size, finest, settings.seed, job.fabric.device)
        encoder, width = resized_encoder(self.pretrained, settings, crops.side), targets.features[0].shape[2]
        with seeded(settings.seed, 1):
            objective = PatchDistillation(
                encoder,
                self.stages,
                width,
                projector=settings.projector,
                is_pretrained=not settings.scratch,
                has_maps=bool(targets.maps),
            )
        history = job.loop(
            objective, crops, settings, budget and budget.less((1 - _TRAINING_SHARE) * budget.left)
        ).train()

        context = AnomalyContext(
            **self.student_job(choice, budget),
            task=Anomaly.of(data.train.labelled, self.label_settings),
            train=data.train.store,
            folds=data.folds,
            encoder=encoder,
            images_to_score=data.images_to_score,
            memory_size=_MEMORY_SIZE,
            stages=self.head_stages,
            was_shown=np.isin(groups, groups[self._shown_rows(data)]),
        )
        model, held_out, *_ = fit_anomaly_model(context)
        labels = counted(len(data.train), "label")
        return Student(
            model=model, held_out=held_out, history=history, encoder_learnt=targets.counts, head_learnt=labels
        )

    def _shown_rows(self, data: TrainingData[ImageSet]) -> np.ndarray:
        """Return the training images that the student's encoder may see: about half of the normal ones."""
        folds, seed = data.folds, self.job.settings.seed
        rows = folds.split(0.5, seed)[0]
        rows = rows[~np.isin(folds.groups[rows], folds.groups[folds.strata > 0])]
        return np.random.default_rng(seed).permutation(rows)[:MOST_FRAMES]
