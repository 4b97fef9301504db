"""`fit` for the tasks that give one answer for each whole image: run a learner, score, and report."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from regraft.core import cache
from regraft.core.allocator import machine_memory
from regraft.core.errors import RegraftError
from regraft.core.processes import broadcast, on_first_process
from regraft.core.progress import say, warn
from regraft.core.run_folder import RunFolder
from regraft.core.settings import FitSettings
from regraft.core.text import counted
from regraft.core.unused_settings import warn_of_unused_settings
from regraft.data.folds import make_folds, sample_by_class
from regraft.data.image_set import NORMAL_NAMES, UNLABELLED, ImageSet
from regraft.data.sources import Splits, training_split
from regraft.data.store import PixelStore, build_store, typical_side
from regraft.features.extraction import FeatureExtractor
from regraft.networks.augment.presets import preset_named
from regraft.networks.encoders.encoder import PIXELS, Encoder, EncoderSpec
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference
from regraft.pipeline.fit_data import check_groups, fingerprints, scored_splits, unlabelled_sample
from regraft.pipeline.fit_request import FitRequest
from regraft.tasks.whole_image.learners.context import FitContext, with_best_encoding
from regraft.tasks.whole_image.learners.costs import MARGIN, finishing_seconds, solving_seconds
from regraft.tasks.whole_image.learners.table import Learner, learner_for
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.report.gathering import write_report
from regraft.tasks.whole_image.search.loop import search
from regraft.tasks.whole_image.search.proposals.self_training import MOST_LABELS
from regraft.tasks.whole_image.task import ImageTask
from regraft.train.launching import Fabric

_PIXELS_SIZE = 32  # a head on pixels gets a token for each few of them
_HAND_PICKED_SHARE = 0.5  # of the images: if fewer have a label, somebody has chosen them
_BYTES_A_SCORE = 16
_FIRST_PASS_SHARE = 0.7  # of the time; the rest is for choosing and solving
_LEAST_A_STRATUM = 5  # labels that are used however short the time is


def fit_whole_images(
    request: FitRequest,
    task_type: type[ImageTask],
    splits: Splits,
    *,
    fabric: Fabric,
    run: RunFolder | None,
    warnings: Sequence[str],
) -> Model[Any, Any]:
    learner, settings = learner_for(request.pinned)
    warn_of_unused_settings(settings, request.pinned)
    task, images = task_type.for_training(training_split(splits))
    if settings.normal or settings.recall or settings.false_alarms:
        task = task.with_alarm(settings)
    if request.class_weight is not None:
        task.weigh_classes(request.class_weight)
    if "validation" not in splits and "test" not in splits:
        _warn_if_hand_picked(training_split(splits))
    if request.task is None and task.likeliest_of and {name.casefold() for name in task.classes} & set(NORMAL_NAMES):
        say("If you are looking for defects, --task anomaly sees smaller ones, and kinds that it has not been shown.")
    _check_memory(task, images)
    encoder = _open_encoder(settings, images)
    train = build_store(images, encoder.spec.size)
    check_groups(train, request.source.columns.group)
    scored = scored_splits(task, splits, train)
    unlabelled = None
    if splits.get("unlabelled") and _can_use_unlabelled(learner, settings, task, train):
        unlabelled = unlabelled_sample(splits["unlabelled"], settings, train, *scored.values())
    if run:
        run.begin("fit", settings, **_fingerprints(request, task, train, encoder, unlabelled))
    say(f"Fitting {task.subject} to {counted(len(train), 'image')} on {encoder.spec.origin}.")

    inference = Inference.on(fabric.device, settings.precision)
    context = FitContext(
        settings=settings,
        pinned=request.pinned,
        fabric=fabric,
        inference=inference,
        run=run,
        budget=request.budget,
        task=task,
        train=train,
        folds=make_folds(train, task.strata(train.images)),
        unlabelled=unlabelled,
        encoder=encoder,
        extractor=FeatureExtractor(inference, remember=True),
        images_to_score=sum(map(len, scored.values())),
    )
    context = _within_budget(context)
    # What the search may want costs nothing in the same pass.
    context.features(
        [context.with_cells(context.with_spreads(context.branch)) if context.budget else context.first_branch]
    )
    context = with_best_encoding(context)
    task.warn_of_unvalidated(context.train.images, context.folds.validated)
    result = search(context) if learner.is_closed_form and (context.budget or unlabelled) else learner.fit(context)

    model, evaluation = result.model, result.out_of_fold
    if "validation" in scored:
        evaluation = model._evaluate(scored["validation"])
    model.validation = evaluation and evaluation.scores
    for text in task.alarm.shortfalls(model.operating_point) if task.alarm and model.operating_point else ():
        warn(text)
    if "test" in scored and not result.was_interrupted:
        if run:  # scoring may take long, and the model is ready
            on_first_process(lambda: model._write(run.path))
        evaluation = model._evaluate(scored["test"])
        model.test = evaluation.scores
    if run:
        on_first_process(lambda: model._write(run.path))
        on_first_process(lambda: write_report(run.path, context, result, evaluation, scored, warnings))
    return model


def _warn_if_hand_picked(train: ImageSet) -> None:
    without_label = int((train.labels == UNLABELLED).sum()) + train.without_row
    labelled = int((train.labels != UNLABELLED).sum())
    if labelled < _HAND_PICKED_SHARE * (labelled + without_label):
        warn(
            f"Only {labelled:,} of the {labelled + without_label:,} images have a label. If they are typical or easy "
            "ones, such as `regraft suggest` picks, the model does worse on the rest than the figures say. To check, "
            "label a few that `regraft suggest --random` picks, and run `regraft evaluate` on those."
        )


def _can_use_unlabelled(learner: Learner, settings: FitSettings, task: ImageTask, train: PixelStore) -> bool:
    if not learner.is_closed_form:
        reason = f"A {settings.head} head has no use for --unlabelled. Pretrain an encoder on those images instead."
    elif not task.learns_from_unlabelled:
        reason = f"A {task.model_kind} has no use for --unlabelled, as its own answers teach it nothing. Leave it out."
    elif len(train) > MOST_LABELS:
        reason = f"With over {MOST_LABELS:,} labels, unlabelled images add too little for their cost, and are not used."
    else:
        return True
    warn(reason)
    return False


def _fingerprints(
    request: FitRequest, task: ImageTask, train: PixelStore, encoder: Encoder, unlabelled: PixelStore | None
) -> dict[str, str]:
    inputs = fingerprints(task, train, encoder)
    if unlabelled:
        inputs["unlabelled"] = unlabelled.fingerprint()
    if request.class_weight is not None:
        inputs["class_weight"] = cache.fingerprint(task.label_weights(train.images).tolist())
    return inputs


def _check_memory(task: ImageTask, images: ImageSet) -> None:
    """Every image gets a score for every class, which thousands of classes can make too many to hold."""
    needed = _BYTES_A_SCORE * len(images) * task.output_count
    if needed > (memory := machine_memory()):
        raise RegraftError(
            f"{images.origin} has {counted(len(images), 'image')} of {task.subject}, which need {needed / 1e9:,.0f} GB "
            f"of memory; the limit is this machine's {memory / 1e9:,.0f} GB. Use fewer classes or fewer images."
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
    count, left = len(context.train), broadcast(context.budget.left) - finishing_seconds(context, pace)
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
