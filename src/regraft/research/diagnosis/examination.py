"""Examining encoders on one labelled set, and recommending a stage."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from regraft.core.errors import RegraftError
from regraft.core.progress import say, warn
from regraft.core.settings import DiagnoseSettings, EncoderSettings
from regraft.data.folds import make_folds, sample_by_class
from regraft.data.image_set import ImageSet
from regraft.data.store import PixelStore, build_store, side_for_crops
from regraft.networks.encoders.encoder import POOLED, Encoder
from regraft.networks.encoders.opening import open_encoder
from regraft.pipeline.reading import without_learnt
from regraft.research.diagnosis import profile
from regraft.research.diagnosis.linear_evaluation import PROTOCOLS
from regraft.research.diagnosis.profile import LabelledFeatures
from regraft.research.diagnosis.results import EncoderResult, StageResult
from regraft.research.diagnosis.survey import Survey
from regraft.research.encoder_folders import pretraining_classifier, pretraining_of, snapshots_of
from regraft.tasks.entry import Split
from regraft.tasks.whole_image.task import ImageTask
from regraft.train.launching import Fabric


class Examined(NamedTuple):
    """What was measured of one encoder, with the pooled features that the measures were taken from."""

    stages: list[StageResult]
    result: EncoderResult
    target: LabelledFeatures
    seen: LabelledFeatures | None


class Examiner:
    """It measures encoders on one labelled set. `seen` holds images of the classes that they were pretrained on."""

    def __init__(
        self,
        task: ImageTask,
        train: ImageSet,
        test: ImageSet | None,
        seen: ImageSet | None,
        settings: DiagnoseSettings,
        fabric: Fabric,
    ) -> None:
        if settings.protocol in PROTOCOLS and not task.is_single_label:
            raise RegraftError(
                f"The protocol {settings.protocol} is for classes. For {task.entry.name}, leave --protocol out."
            )
        self.task = task
        self.settings = settings
        self.fabric = fabric
        self.train = self._sampled(train, task.strata(train))
        self.test = test and self._sampled(test, task.strata(test))
        self.seen = seen and self._sampled(seen, seen.labels)
        self.survey = cache(self._survey)  # encoders of one size share it

    def open(self, name: str) -> Encoder:
        return open_encoder(EncoderSettings(encoder=name, size=self.settings.size))

    def examine(self, encoder: Encoder, run: str) -> Examined:
        """Measure every stage of an encoder, and the pooled features of each snapshot that its run has kept."""
        examined = self.measure(encoder, every_stage=True)
        if not (snapshots := [folder for folder in snapshots_of(run) if str(folder) != encoder.spec.origin]):
            return examined
        earlier = (self.measure(self.open(str(folder)), every_stage=False) for folder in snapshots)
        history = [*map(_history_row, earlier), _history_row(examined)]
        measures = examined.result.measures | profile.threshold(history)
        return examined._replace(result=replace(examined.result, measures=measures, history=history))

    def measure(self, encoder: Encoder, every_stage: bool) -> Examined:
        name, size = encoder.spec.origin, encoder.spec.size
        say(f"Measuring {name}.")
        survey, seen_store = self.survey(size)
        stages = []
        for stage, ((held_out, test, setting), logme) in survey(encoder, every_stage).items():
            assert held_out.value is not None and held_out.interval is not None
            stages.append(
                StageResult(
                    encoder=name,
                    stage=stage,
                    accuracy=held_out.value,
                    interval=held_out.interval,
                    error=held_out.error,
                    logme=logme,
                    test_accuracy=test,
                    setting=setting,
                )
            )
        target = LabelledFeatures(
            survey.pooled_features(encoder, survey.train), self.task.as_classes(survey.train.images)
        )
        seen = None
        if seen_store is not None:
            seen = LabelledFeatures(survey.pooled_features(encoder, seen_store), seen_store.images)
        measures = profile.measures(target, seen, pretraining_classifier(name, encoder), self.settings.neighbours)
        encoder.cpu()
        return Examined(stages, EncoderResult(name, size, [each.stage for each in stages], measures), target, seen)

    def _sampled(self, images: ImageSet, strata: np.ndarray) -> ImageSet:
        rows = sample_by_class(strata, self.settings.max_images, self.settings.seed)
        if len(rows) < len(images):
            say(f"Using {len(rows):,} of the {len(images):,} images in {images.origin}; --max-images changes that.")
        return images.subset(rows)

    def _survey(self, size: int) -> tuple[Survey, PixelStore | None]:
        """Return the survey for encoders of this size, and the seen images at that size."""
        protocol = PROTOCOLS.get(self.settings.protocol)
        if protocol:
            protocol = replace(protocol, training=replace(protocol.training, seed=self.settings.seed))
        train = build_store(self.train, side_for_crops(self.train, size) if protocol else size)
        folds = make_folds(train, self.task.strata(train.images))
        if not folds.validated.any():
            raise RegraftError(
                f"No class in {self.train.origin} has two distinct images, so none can be held out. Add some."
            )
        test = None if self.test is None else build_store(self.test, train.side, train.scale)
        if test is not None:
            splits = Split(train.images, train), Split(test.images, test)
            new, left_out = without_learnt(self.task.entry, *splits, self.task.classes, "test")
            test = new.store if new else None
            for sentence in left_out:
                warn(sentence)
        survey = Survey(task=self.task, train=train, folds=folds, test=test, protocol=protocol, fabric=self.fabric)
        return survey, None if self.seen is None else build_store(self.seen, train.side)


def _history_row(examined: Examined) -> dict[str, float]:
    pooled = next(each for each in examined.stages if each.stage == POOLED)
    epoch = (pretraining_of(examined.result.encoder) or {}).get("epoch", 0)
    low, high = pooled.interval
    return {
        "epoch": epoch,
        "accuracy": pooled.accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
    } | examined.result.measures


def ranked(examined: list[Examined]) -> list[StageResult]:
    """Return the stages, best first. Of equal stages, as a ResNet's `layer4` and `pooled` are, the later one leads."""
    return sorted((each for one in examined for each in reversed(one.stages)), key=lambda each: round(each.error, 5))


def recommendation(ranking: list[StageResult], task: ImageTask) -> str:
    best = ranking[0]
    value, low, high = map(task.metric_text, (best.accuracy, *best.interval))
    return (
        f"Cut {best.encoder} at {best.stage}: a linear head there has a held-out {task.metric_name} of {value} "
        f"(95% interval {low} to {high})."
    )
