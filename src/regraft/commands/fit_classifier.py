"""`fit` on labelled images: a classifier and its report."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regraft.augment.presets import preset_named
from regraft.base.budget import Budget
from regraft.base.errors import RegraftError, some
from regraft.base.files import atomic
from regraft.base.progress import collected_warnings, say, warn
from regraft.base.settings import FitSettings
from regraft.base.text import counted
from regraft.data.duplicates import (
    duplicate_groups,
    stated_groups,
    warn_of_conflicts,
    warn_of_overlap,
    with_stated_groups,
)
from regraft.data.folds import sample_by_class
from regraft.data.image_set import ImageSet
from regraft.data.sources import Data, Splits, open_for_scoring, open_images, open_splits, training_split
from regraft.data.store import PixelStore, build_store, typical_side
from regraft.data.tables import Columns
from regraft.models.encoders import open_encoder
from regraft.models.judging import Judged
from regraft.models.model import Model, write_model
from regraft.models.prediction_table import write_table
from regraft.networks.encoder import PIXELS, Encoder, EncoderSpec
from regraft.networks.head_table import head_family
from regraft.report.fit_page import write_fit_page
from regraft.runtime.inference import Inference
from regraft.runtime.processes import launch, on_first_process
from regraft.search.candidates import CANDIDATES, finished_model
from regraft.search.preparation import prepared
from regraft.search.proposals import cells
from regraft.search.review import Review, review
from regraft.search.sources import Reader
from regraft.search.task import Task
from regraft.train.run_folder import DOUBTS, REPORT, RunFolder

_PIXELS_SIZE = 32  # a head on pixels gets a token for each few of them
_QUICK_UNLABELLED, _MOST_UNLABELLED, _UNLABELLED_A_SECOND = 500, 2000, 3


class Given(NamedTuple):
    data: Data
    labels: Any
    test: Data
    unlabelled: Data
    columns: Columns


def fit_classifier(
    given: Given, pinned: Mapping[str, Any], open_run: Callable[[str], RunFolder | None], budget: Budget | None
) -> Model:
    candidate = CANDIDATES[head_family(pinned.get("head", FitSettings.head))]
    chosen, is_trained = FitSettings.from_layers(candidate.defaults, pinned), bool(candidate.defaults)
    preset_named(chosen.augment)
    fabric = launch(chosen.device, chosen.precision)
    run = open_run(chosen.encoder)

    with collected_warnings() as warnings:
        if not is_trained and (idle := pinned.keys() & {"epochs", "batch_size", "lr", "augment"}):
            warn(f"A {chosen.head} head is solved in one step, so it has no use for {some(sorted(idle))}.")
        if is_trained and given.unlabelled is not None:
            warn(f"A {chosen.head} head has no use for --unlabelled. Pretrain an encoder on those images instead.")
        splits = _splits(given)
        images = training_split(splits).for_classification()
        encoder = _encoder(chosen, images)
        train = build_store(images, encoder.spec.size)
        groups = _checked_groups(train, given.columns)
        validation, tested = (_held_apart(splits, name, train) for name in ("validation", "test"))
        unlabelled = None if is_trained else _unlabelled(splits, chosen, train, validation, tested)
        if run:
            run.begin("fit", chosen, data=train.fingerprint(), encoder=encoder.fingerprint())
        say(f"Fitting {counted(len(train), 'image')} of {len(images.classes):,} classes on {encoder.spec.origin}.")

        stages = encoder.stages_through(chosen.cut or encoder.stages[-1])
        if budget and chosen.head == "joined" and len(train) <= cells.MOST_IMAGES:
            stages = cells.with_cells(encoder, stages)
        reader = Reader(encoder, stages, Inference.on(fabric.device, chosen.precision))
        task = prepared(
            Task(train, groups, validation, unlabelled, len(tested or ()), reader, chosen, pinned, fabric, run, budget)
        )
        graft = candidate.fit(task)
        model, judged = finished_model(task, graft)
        if run and tested is not None:  # scoring may take long, and the model is ready
            on_first_process(lambda: write_model(model, run.path))
        if tested is not None and not graft.was_interrupted:
            judged = Judged.of_model(model, tested.images)
            model.test = judged.scores()
    if run:
        reviewed = review(task, graft)
        on_first_process(lambda: write_model(model, run.path))
        on_first_process(lambda: _write_doubts(run.path / DOUBTS, task.train.images, reviewed))
        on_first_process(lambda: write_fit_page(run.path / REPORT, task, graft, model, judged, reviewed, warnings))
    return model


def _splits(given: Given) -> Splits:
    splits = open_splits(given.data, given.labels, given.columns)
    if given.test is not None:
        splits["test"] = open_for_scoring(given.test, columns=Columns(given.columns.image, given.columns.label))
    if given.unlabelled is not None:
        splits["unlabelled"] = open_images(given.unlabelled)
    return splits


def _encoder(settings: FitSettings, images: ImageSet) -> Encoder:
    if settings.cut == PIXELS and settings.head != "finetune":
        return Encoder(EncoderSpec(PIXELS, settings.size or _PIXELS_SIZE, origin=PIXELS))
    encoder = open_encoder(settings, lambda: typical_side(images), preset_named(settings.augment).normalise)
    encoder.stages_through(settings.cut or PIXELS)  # a misspelt cut stops before the images are read
    return encoder


def _checked_groups(train: PixelStore, columns: Columns) -> np.ndarray:
    if columns.group is not None and not any(stated_groups(train)):
        raise RegraftError(f"No image has a group in '{columns.group}'. --group-column names a column of a CSV table.")
    warn_of_conflicts(train, groups := duplicate_groups(train))
    return with_stated_groups(train, groups)


def _held_apart(splits: Splits, name: str, train: PixelStore) -> PixelStore | None:
    """A validation or test split, read now so that its faults show before the training."""
    if name not in splits:
        return None
    if not splits[name].classes:
        warn(f"{splits[name].origin} holds no labelled images, so it is not scored.")
        return None
    images = splits[name].labelled()
    images.labels_among(train.images.classes)
    store = build_store(images, train.side, train.scale)
    warn_of_overlap(train, store, name)
    return store


def _unlabelled(
    splits: Splits, settings: FitSettings, train: PixelStore, *others: PixelStore | None
) -> PixelStore | None:
    """A sample that suits the time, less any copies of the labelled images: people often name one folder for both."""
    if not (images := splits.get("unlabelled")):
        return None
    most = min(_MOST_UNLABELLED, 1 + int(_UNLABELLED_A_SECOND * settings.time)) if settings.time else _QUICK_UNLABELLED
    picked = images.subset(sample_by_class(np.zeros(len(images), int), most, settings.seed, least_a_class=1))
    store = build_store(
        ImageSet.of(images.origin, picked.items, [None] * len(picked), images.skipped), train.side, train.scale
    )
    own, labelled = np.split(duplicate_groups(store, train, *filter(None, others)), [len(store)])
    rows = np.sort(np.unique(own, return_index=True)[1])
    if not len(rows := rows[~np.isin(own[rows], labelled)]):
        warn(f"Every image in {images.origin} is among the labelled ones, so there is nothing more to learn from.")
    return store.subset(rows) if len(rows) else None


def _write_doubts(path: Path, images: ImageSet, reviewed: Review) -> None:
    names = images.classes
    rows = [(images.items[row].name, names[images.labels[row]], names[likelier]) for row, likelier in reviewed.doubts]
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        write_table(("file", "label", "looks_like"), rows, file)
