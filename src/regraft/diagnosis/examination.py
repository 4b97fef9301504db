"""Examining encoders on one labelled set, and recommending a stage."""

from dataclasses import replace
from typing import NamedTuple

from regraft.base.errors import RegraftError
from regraft.base.progress import say
from regraft.base.settings import DiagnoseSettings, EncoderSettings
from regraft.data.duplicates import duplicate_groups, warn_of_overlap
from regraft.data.folds import sample_by_class
from regraft.data.image_set import ImageSet
from regraft.data.store import PixelStore, build_store, side_for_crops
from regraft.diagnosis import profile
from regraft.diagnosis.linear_evaluation import PROTOCOLS
from regraft.diagnosis.profile import Labelled
from regraft.diagnosis.results import EncoderResult, StageResult
from regraft.diagnosis.survey import Survey
from regraft.measure.ridge import can_be_validated
from regraft.models.encoders import open_encoder, pretraining_classifier, pretraining_of, snapshots_of
from regraft.networks.encoder import POOLED, Encoder
from regraft.runtime.processes import Fabric


class Examined(NamedTuple):
    stages: list[StageResult]
    result: EncoderResult
    target: Labelled
    seen: Labelled | None


class Examiner:
    def __init__(
        self, train: ImageSet, test: ImageSet | None, seen: ImageSet | None, settings: DiagnoseSettings, fabric: Fabric
    ) -> None:
        self.settings, self.fabric = settings, fabric
        self.train, self.test, self.seen = (
            self._sampled(train),
            test and self._sampled(test),
            seen and self._sampled(seen),
        )
        self.by_size: dict[int, tuple[Survey, PixelStore | None]] = {}

    def open(self, name: str) -> Encoder:
        return open_encoder(EncoderSettings(encoder=name, size=self.settings.size))

    def examine(self, encoder: Encoder, run: str) -> Examined:
        """Every stage of an encoder, and the pooled features of each snapshot that its run has kept."""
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
        if size not in self.by_size:
            self.by_size[size] = self._stores(size)
        survey, seen_store = self.by_size[size]
        stages = []
        for stage, (verdict, logme, test_accuracy, setting) in survey(encoder, every_stage).items():
            assert verdict.accuracy is not None and verdict.interval is not None
            held_out = verdict.accuracy, verdict.interval, verdict.error
            stages.append(StageResult(name, stage, *held_out, logme, test_accuracy, setting))
        extract = survey.extractor(encoder)
        target = Labelled(extract(survey.train)[0], survey.train.images)
        seen = None if seen_store is None else Labelled(extract(seen_store)[0], seen_store.images)
        measures = profile.measures(target, seen, pretraining_classifier(name, encoder), self.settings.neighbours)
        encoder.cpu()
        return Examined(stages, EncoderResult(name, size, [each.stage for each in stages], measures), target, seen)

    def _sampled(self, images: ImageSet) -> ImageSet:
        rows = sample_by_class(images.labels, self.settings.max_images, self.settings.seed)
        if len(rows) < len(images):
            say(f"Using {len(rows):,} of the {len(images):,} images in {images.origin}; --max-images changes that.")
        return images.subset(rows)

    def _stores(self, size: int) -> tuple[Survey, PixelStore | None]:
        protocol = PROTOCOLS.get(self.settings.protocol)
        if protocol:
            protocol = replace(protocol, training=replace(protocol.training, seed=self.settings.seed))
        train = build_store(self.train, side_for_crops(self.train, size) if protocol else size)
        if not can_be_validated(train.images.labels, duplicate_groups(train)).any():
            raise RegraftError(
                f"No class in {self.train.origin} has two distinct images, so none can be held out. Add some."
            )
        test = None if self.test is None else build_store(self.test, train.side, train.scale)
        if test is not None:
            warn_of_overlap(train, test, "test")
        return Survey(train, test, protocol, self.fabric), None if self.seen is None else build_store(
            self.seen, train.side
        )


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
    """Best first. Of equal stages, as a ResNet's `layer4` and `pooled` are, the later one leads."""
    return sorted((each for one in examined for each in reversed(one.stages)), key=lambda each: round(each.error, 5))


def recommendation(ranking: list[StageResult]) -> str:
    best = ranking[0]
    low, high = best.interval
    return (
        f"Cut {best.encoder} at {best.stage}: a linear head there gets {best.accuracy:.1%} of held-out images right "
        f"(95% interval {low:.1%} to {high:.1%})."
    )
