"""`fit`: labelled images in, a model and its report out."""

from typing import Any

import numpy as np

from regraft.augment.presets import preset_named
from regraft.base.errors import some
from regraft.base.files import PathLike
from regraft.base.progress import collected_warnings, say, warn
from regraft.base.recipes import pinned_settings
from regraft.base.settings import FitSettings
from regraft.base.text import counted
from regraft.data.image_set import ImageSet
from regraft.data.sources import Data, Splits, open_for_scoring, open_splits, training_split
from regraft.data.splits import copy_groups, warn_of_conflicts, warn_of_overlap
from regraft.data.store import PixelStore, build_store, typical_side
from regraft.data.tables import Columns
from regraft.fitted.encoders import open_encoder
from regraft.fitted.judging import Judged
from regraft.fitted.model import Model, write_model
from regraft.measure.ridge import can_be_validated
from regraft.models.encoder import PIXELS, Encoder, EncoderSpec
from regraft.models.head_table import head_family
from regraft.report.fit_page import write_fit_page
from regraft.runtime.processes import launch, on_first_process
from regraft.search.candidates import CANDIDATES, finished_model
from regraft.search.task import Task
from regraft.train.run_folder import REPORT, RunFolder

_PIXELS_SIZE = 32  # a head on pixels gets a token for each few of them


def fit(
    data: Data,
    labels: Any = None,
    *,
    out: PathLike | None = None,
    test: Data = None,
    image_column: str | None = None,
    label_column: str | None = None,
    recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Model:
    """Fit a classifier. With `out`, write its folder and report there.

    `labels` is a table for a folder, or a label for each image in memory. `test` is scored once, at the end.
    `settings` are those of docs/settings.md, such as `encoder`, `cut`, `head`, `size`, `epochs` and `seed`.
    """
    pinned = pinned_settings("fit", FitSettings, recipe, settings)
    candidate = CANDIDATES[head_family(pinned.get("head", FitSettings.head))]
    chosen = FitSettings.from_layers(candidate.defaults, pinned)
    preset_named(chosen.augment)
    fabric = launch(chosen.device, chosen.precision)
    run = None if out is None else RunFolder(out, resume, overwrite)
    if run:
        run.protect(chosen.encoder)

    with collected_warnings() as warnings:
        if not candidate.defaults and (idle := pinned.keys() & {"epochs", "batch_size", "lr", "augment"}):
            warn(f"A {chosen.head} head is solved in one step, so it has no use for {some(sorted(idle))}.")
        columns = Columns(image_column, label_column)
        splits = open_splits(data, labels, columns)
        images = training_split(splits).for_classification()
        if test is not None:
            splits["test"] = open_for_scoring(test, columns=columns)
        encoder = _encoder(chosen, images)
        train = build_store(images, encoder.spec.size)
        validation, tested = (_held_apart(splits, name, train) for name in ("validation", "test"))
        task = Task(train, _checked_groups(train), validation, encoder, chosen, pinned, fabric, run)
        if run:
            run.begin("fit", chosen, data=train.fingerprint(), encoder=encoder.fingerprint())
        say(f"Fitting {counted(len(train), 'image')} of {counted(task.classes, 'class')} on {encoder.spec.origin}.")

        graft = candidate.fit(task)
        model, judged = finished_model(task, graft)
        if tested is not None:
            judged = Judged.of_model(model, tested.images)
            model.test = judged.scores()
    if run:
        on_first_process(lambda: write_model(model, run.path))
        on_first_process(lambda: write_fit_page(run.path / REPORT, task, graft, model, judged, warnings))
    return model


def _encoder(settings: FitSettings, images: ImageSet) -> Encoder:
    if settings.cut == PIXELS and settings.head != "finetune":
        return Encoder(EncoderSpec(PIXELS, settings.size or _PIXELS_SIZE, origin=PIXELS))
    encoder = open_encoder(settings, lambda: typical_side(images), preset_named(settings.augment).normalise)
    encoder.stages_through(settings.cut or PIXELS)  # a misspelt cut stops before the images are read
    return encoder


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


def _checked_groups(train: PixelStore) -> np.ndarray:
    groups, images = copy_groups(train), train.images
    warn_of_conflicts(train, groups)
    if len(lone := np.unique(images.labels[~can_be_validated(images.labels, groups)])):
        names = some(images.classes[label] for label in lone)
        warn(f"Only one distinct image shows each of: {names}. They are trained on, but unvalidated.")
    return groups
