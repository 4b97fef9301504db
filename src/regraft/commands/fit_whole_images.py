"""`fit` for the tasks that give one answer for each whole image: read the data, run a learner, score, and report."""

from dataclasses import replace
from typing import Any

import numpy as np

from regraft.augment.presets import preset_named
from regraft.base.errors import RegraftError, some
from regraft.base.progress import collected_warnings, say, warn
from regraft.base.settings import FitSettings
from regraft.base.text import counted
from regraft.commands.fit_report import write_report
from regraft.commands.fit_request import FitRequest
from regraft.data.duplicates import duplicate_groups, stated_groups, warn_of_conflicts, warn_of_overlap
from regraft.data.folds import make_folds, random_sample, sample_by_class
from regraft.data.image_set import ImageSet
from regraft.data.sources import Splits, open_images, training_split
from regraft.data.store import PixelStore, build_store, typical_side
from regraft.features.extraction import FeatureExtractor
from regraft.learners.context import FitContext
from regraft.learners.costs import MARGIN, finishing_seconds, solving_seconds
from regraft.learners.table import learner_for
from regraft.models.encoders import open_encoder
from regraft.models.model import Model
from regraft.networks.encoder import PIXELS, Encoder, EncoderSpec
from regraft.runtime.inference import Inference
from regraft.runtime.processes import broadcast, launch, on_first_process
from regraft.search.loop import search
from regraft.tasks.image_task import ImageTask

_PIXELS_SIZE = 32  # a head on pixels gets a token for each few of them
_QUICK_UNLABELLED = 500  # images, without --time
_MOST_UNLABELLED = 2000
_UNLABELLED_A_SECOND = 3
_FIRST_PASS_SHARE = 0.7  # of the time; the rest is for choosing and solving
_LEAST_A_STRATUM = 5  # labels that are used however short the time is


def fit_whole_images(request: FitRequest) -> Model[Any, Any]:
    learner, settings = learner_for(request.pinned)
    preset_named(settings.augment)  # a misspelt one stops before any work
    fabric = launch(settings.device, settings.precision)
    with request.claim_out(settings.encoder) as run, collected_warnings() as warnings:
        if learner.is_closed_form and (idle := request.pinned.keys() & {"epochs", "batch_size", "lr", "augment"}):
            warn(f"A {settings.head} head is solved in one step, so it has no use for {some(sorted(idle))}.")
        if not learner.is_closed_form and request.unlabelled is not None:
            warn(f"A {settings.head} head has no use for --unlabelled. Pretrain an encoder on those images instead.")
        splits = _read_splits(request)
        task, images = request.task.for_training(training_split(splits))
        assert isinstance(task, ImageTask)
        encoder = _open_encoder(settings, images)
        train = build_store(images, encoder.spec.size)
        _check_groups(train, request.source.columns.group)
        scored = {name: store for name in ("validation", "test") if (store := _to_score(task, splits, name, train))}
        unlabelled = _unlabelled(splits, settings, train, *scored.values()) if learner.is_closed_form else None
        if run:
            more = {"unlabelled": unlabelled.fingerprint()} if unlabelled else {}
            run.begin("fit", settings, data=train.fingerprint(), encoder=encoder.fingerprint(), **more)
        say(f"Fitting {counted(len(train), 'image')} of {len(task.classes):,} classes on {encoder.spec.origin}.")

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
        task.warn_of_unvalidated(context.train.images, context.folds.validated)
        result = search(context) if learner.is_closed_form and (context.budget or unlabelled) else learner.fit(context)

        model, evaluation = result.model, result.out_of_fold
        if "validation" in scored:
            evaluation = model._evaluate(scored["validation"])
        model.validation = evaluation and evaluation.scores
        if "test" in scored and not result.was_interrupted:
            if run:  # scoring may take long, and the model is ready
                on_first_process(lambda: model._write(run.path))
            evaluation = model._evaluate(scored["test"])
            model.test = evaluation.scores
        if run:
            on_first_process(lambda: model._write(run.path))
            on_first_process(lambda: write_report(run.path, context, result, evaluation, scored, warnings))
    return model


def _read_splits(request: FitRequest) -> Splits:
    splits = request.task.read(request.source)
    if request.test is not None:
        splits["test"] = request.task.read_for_scoring(request.test_source)
    if request.unlabelled is not None:
        splits["unlabelled"] = open_images(request.unlabelled)
    return splits


def _open_encoder(settings: FitSettings, images: ImageSet) -> Encoder:
    if settings.cut == PIXELS and settings.head != "finetune":
        return Encoder(EncoderSpec(PIXELS, settings.size or _PIXELS_SIZE, origin=PIXELS))
    encoder = open_encoder(settings, lambda: typical_side(images), preset_named(settings.augment).normalise)
    encoder.stages_through(settings.cut or PIXELS)  # a misspelt cut stops before the images are read
    return encoder


def _check_groups(train: PixelStore, group_column: str | None) -> None:
    if group_column is not None and not any(stated_groups(train)):
        raise RegraftError(f"No image has a group in '{group_column}'. --group-column names a column of a label table.")
    warn_of_conflicts(train, duplicate_groups(train))


def _to_score(task: ImageTask, splits: Splits, name: str, train: PixelStore) -> PixelStore | None:
    """Return a validation or test split, which is read now so that its faults show before the training."""
    if name not in splits:
        return None
    if not splits[name].classes:
        warn(f"{splits[name].origin} holds no labelled images, so it is not scored.")
        return None
    store = build_store(task.scorable(splits[name]), train.side, train.scale)
    warn_of_overlap(train, store, name)
    return store


def _unlabelled(splits: Splits, settings: FitSettings, *labelled: PixelStore) -> PixelStore | None:
    """Return a sample that suits the time, less copies of labelled images: people often name one folder for both."""
    if not (images := splits.get("unlabelled")):
        return None
    most = min(_MOST_UNLABELLED, 1 + int(_UNLABELLED_A_SECOND * settings.time)) if settings.time else _QUICK_UNLABELLED
    picked = images.subset(random_sample(len(images), most, settings.seed))
    without_labels = ImageSet.of(images.origin, picked.items, [None] * len(picked), images.skipped)
    store = build_store(without_labels, labelled[0].side, labelled[0].scale)
    own_groups, labelled_groups = np.split(duplicate_groups(store, *labelled), [len(store)])
    rows = np.sort(np.unique(own_groups, return_index=True)[1])
    rows = rows[~np.isin(own_groups[rows], labelled_groups)]
    if not len(rows):
        warn(f"Every image in {images.origin} is among the labelled ones, so there is nothing more to learn from.")
        return None
    return store.subset(rows)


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
