"""How a model of whole images is fitted: by the learner of its head, or by the search if there is time."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from regraft.core import cache
from regraft.core.progress import say, warn
from regraft.core.settings import FitSettings
from regraft.core.text import counted
from regraft.data.folds import sample_by_class
from regraft.data.image_set import ImageSet
from regraft.data.store import typical_side
from regraft.features.extraction import FeatureExtractor
from regraft.networks.augment.presets import preset_named
from regraft.networks.encoders.encoder import PIXELS, Encoder, EncoderSpec
from regraft.networks.encoders.opening import open_encoder
from regraft.tasks.learner import MARGIN, Fitted, Job, Learner, TrainingData
from regraft.tasks.whole_image.learners.context import FitContext, with_best_encoding
from regraft.tasks.whole_image.learners.costs import finishing_seconds, solving_seconds
from regraft.tasks.whole_image.learners.table import learner_for
from regraft.tasks.whole_image.report.gathering import gathered_report
from regraft.tasks.whole_image.search.loop import search
from regraft.tasks.whole_image.search.proposals.self_training import takes_unlabelled
from regraft.tasks.whole_image.task import ImageTask

_PIXELS_SIZE = 32  # a head on pixels gets a token for each few of them
_FIRST_PASS_SHARE = 0.7  # of the time; the rest is for choosing and solving
_LEAST_A_STRATUM = 5  # labels that are used however short the time is
QUICK_UNLABELLED = 500  # images, without --time
_MOST_UNLABELLED = 2000
_UNLABELLED_A_SECOND = 3


class WholeImageLearner(Learner[ImageSet]):
    def __init__(self, job: Job[FitSettings], task: ImageTask, train: ImageSet) -> None:
        self.job, self.task = job, task
        self.of_head = learner_for(job.pinned)[0]
        self.encoder = _open_encoder(job.settings, train)
        self.side = self.encoder.spec.size

    @staticmethod
    def defaults(pinned: Mapping[str, Any]) -> Mapping[str, Any]:
        return learner_for(pinned)[0].defaults

    def most_unlabelled(self, labelled: int) -> int:
        settings = self.job.settings
        if not self.of_head.is_closed_form:
            warn(f"A {settings.head} head has no use for --unlabelled. Pretrain an encoder on those images instead.")
            return 0
        if not takes_unlabelled(labelled):
            return 0
        if settings.time:
            return min(_MOST_UNLABELLED, 1 + int(_UNLABELLED_A_SECOND * settings.time))
        return QUICK_UNLABELLED

    def fingerprints(self, data: TrainingData[ImageSet]) -> dict[str, str]:
        if self.task.class_weight is None:
            return {}
        return {"class_weight": cache.fingerprint(self.task.label_weights(data.train.labelled).tolist())}

    def fit(self, data: TrainingData[ImageSet]) -> Fitted:
        say(f"Fitting {self.task.subject} to {counted(len(data.train), 'image')} on {self.encoder.spec.origin}.")
        context = FitContext(
            **vars(self.job),
            task=self.task,
            train=data.train.store,
            folds=data.folds,
            unlabelled=data.unlabelled,
            encoder=self.encoder,
            extractor=FeatureExtractor(self.job.inference, remember=True),
            images_to_score=data.images_to_score,
        )
        if context.budget and self.of_head.is_closed_form:
            context.compacted(self.encoder)
        context = _within_budget(context)
        # What the search may want costs nothing in the same pass.
        context.features(
            [context.with_cells(context.with_spreads(context.branch)) if context.budget else context.first_branch]
        )
        context = with_best_encoding(context)
        may_search = self.of_head.is_closed_form and (context.budget or context.unlabelled)
        result = search(context) if may_search else self.of_head.fit(context)
        return Fitted(
            model=result.model,
            held_out=result.out_of_fold,
            report=partial(gathered_report, context, result, data.has_validation_split),
            was_interrupted=result.was_interrupted,
            kept=result.kept,
        )


def _open_encoder(settings: FitSettings, images: ImageSet) -> Encoder:
    if settings.cut == PIXELS and settings.head != "finetune":
        return Encoder(EncoderSpec(PIXELS, settings.size or _PIXELS_SIZE, origin=PIXELS))
    encoder = open_encoder(settings, lambda: typical_side(images), preset_named(settings.augment).normalise)
    encoder.stages_through(settings.cut or PIXELS)  # a misspelt cut stops before the images are read
    return encoder


def _within_budget(context: FitContext) -> FitContext:
    """Return the context with no more training images than one pass can get through in the time."""
    if context.budget is None:
        return context
    pace, width = context.seconds_per_image(context.branch), sum(shape[0] for shape in context.branch.shapes)
    count, left = len(context.train), context.seconds_left() - finishing_seconds(context, pace)
    least = min(count, _LEAST_A_STRATUM * len(np.unique(context.folds.strata)))
    while count > least and MARGIN * pace * count + solving_seconds(count, width) > _FIRST_PASS_SHARE * left:
        count = max(least, int(0.9 * count))
    if pace * count > left:
        warn("--time is too short for one pass over the fewest images that will do, so this run takes longer.")
    if count == len(context.train):
        return context
    warn(f"--time allows for only {count:,} of the {len(context.train):,} labelled images. Give more time to use all.")
    rows = sample_by_class(context.folds.strata, count, context.settings.seed, least_a_class=1)
    return replace(context, train=context.train.subset(rows), folds=context.folds.subset(rows))
