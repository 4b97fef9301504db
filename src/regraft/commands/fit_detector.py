"""`fit` on COCO annotations: a detector and its report."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from regraft.base import cache
from regraft.base.budget import Budget
from regraft.base.errors import RegraftError, look_up
from regraft.base.progress import collected_warnings, say, warn
from regraft.base.settings import DetectSettings, EncoderSettings
from regraft.base.text import counted
from regraft.data.annotations import SceneSet
from regraft.data.coco import read_coco
from regraft.data.coco_layout import CocoFile
from regraft.data.depth import DepthScale
from regraft.data.duplicates import duplicate_groups, warn_of_overlap
from regraft.data.folds import hold_out
from regraft.data.store import PixelStore, build_store
from regraft.learners.detector import AUGMENTATIONS, Detection, SceneBatches
from regraft.models.detector import Detector, check_scorable, detections, judge, write_detector
from regraft.models.encoders import open_encoder
from regraft.networks.detector import build_detector, freeze
from regraft.networks.detector_design import design_for
from regraft.networks.encoder import PIXELS
from regraft.report.detect_page import write_detect_page
from regraft.runtime.inference import Inference
from regraft.runtime.processes import Fabric, launch, on_first_process
from regraft.runtime.seeds import seeded
from regraft.tasks.average_precision import classes_in
from regraft.train.loop import Loop
from regraft.train.run_folder import REPORT, RunFolder

_EPOCHS_WITH_TIME = 100  # the clock then decides
_BATCH_NORM_IMAGES = 16  # in a process's batch; with fewer, a pretrained encoder keeps its statistics
_LEAST_TO_HOLD_OUT = 20
_THUMBNAIL, _REPORT_SECONDS = 32, 5


def fit_detector(
    files: Mapping[str, CocoFile],
    pinned: Mapping[str, Any],
    open_run: Callable[[str], RunFolder | None],
    budget: Budget | None,
) -> Detector:
    chosen = DetectSettings.from_layers({"epochs": _EPOCHS_WITH_TIME} if budget else {}, pinned)
    look_up("augmentation for a detector", chosen.augment, AUGMENTATIONS)
    fabric = launch(chosen.device, chosen.precision)
    run = open_run(chosen.encoder)
    with collected_warnings() as warnings:
        train, store, held_apart = _splits(files, chosen)
        detector = _untrained(train, store, chosen, fabric)
        if run:
            run.begin("fit", chosen, data=cache.fingerprint(store.fingerprint(), train.scenes))
        say(f"Fitting {detector.head} to {counted(len(train), 'image')} on {chosen.encoder}.")
        if budget:
            budget = budget.less(_seconds_to_score(detector, train, sum(map(len, held_apart.values()))))
        batches = SceneBatches(train, detector.classes, detector._design, store.scale, chosen, fabric.device)
        objective, is_pinned = Detection(detector._network), "batch_size" in pinned
        history = Loop(objective, batches, chosen, fabric, run, pinned_batch=is_pinned, budget=budget).train()
        scored = None
        for name, truth in held_apart.items():
            scored = judge(detector, truth)
            setattr(detector, name, scored.scores)
    if run:
        on_first_process(lambda: write_detector(detector, run.path))
        on_first_process(lambda: write_detect_page(run.path / REPORT, train, detector, scored, history, warnings))
    return detector


def _splits(
    files: Mapping[str, CocoFile], settings: DetectSettings
) -> tuple[SceneSet, PixelStore, dict[str, SceneSet]]:
    """The training scenes, their thumbnails, and the validation and test scenes, if there are any."""
    if "train" not in files:
        raise RegraftError(f"There are no training annotations beside {next(iter(files.values())).path}. Name a file.")
    train = read_coco(files["train"])
    if not classes_in(train):
        raise RegraftError(f"{files['train'].path} holds no usable object. Annotate some.")
    store, held_apart = _thumbnails(train, None), {}
    if "validation" not in files and settings.holdout and len(train) >= _LEAST_TO_HOLD_OUT:
        rows, held = hold_out(np.zeros(len(train), int), duplicate_groups(store), settings.holdout, settings.seed)
        if set(classes_in(train.subset(held))) & set(classes_in(train.subset(rows))):
            train, store, held_apart["validation"] = train.subset(rows), store.subset(rows), train.subset(held)
    for name in ("validation", "test"):
        if name in files and not classes_in(truth := read_coco(files[name])):
            warn(f"{files[name].path} holds no objects, so it is not scored.")
        elif name in files:
            check_scorable(truth, classes_in(train))
            warn_of_overlap(store, _thumbnails(truth, store.scale), name)
            held_apart[name] = truth
    return train, store, held_apart


def _thumbnails(scenes: SceneSet, scale: DepthScale | None) -> PixelStore:
    """They tell copies apart, and give the depth scale. What was skipped has been told already."""
    return build_store(replace(scenes.images, skipped=()), _THUMBNAIL, scale)


def _untrained(train: SceneSet, store: PixelStore, settings: DetectSettings, fabric: Fabric) -> Detector:
    own = {name: getattr(settings, name) for name in ("encoder", "scratch", "stem_stride", "seed")}
    encoder, classes = open_encoder(EncoderSettings(**own)), classes_in(train)
    design = design_for(train, encoder, settings, fabric.device.type)
    cut = settings.cut or (PIXELS if settings.scratch else design.stages[0])
    has_small_batches = settings.batch_size // fabric.world_size < _BATCH_NORM_IMAGES
    freeze(encoder, cut, design.stages[-1], has_small_batches and not settings.scratch)
    with seeded(settings.seed, 1):
        network = build_detector(encoder, design, len(classes))
    ids = {name: train.category_ids[name] for name in classes}
    return Detector(network, ids, design, cut, store.scale, Inference.on(fabric.device, settings.precision))


def _seconds_to_score(detector: Detector, train: SceneSet, images: int) -> float:
    """From the pace on a few training images."""
    few = train.images.subset(np.arange(min(4, len(train), images)))
    started = time.monotonic()
    for _ in detections(detector, few):
        pass
    return _REPORT_SECONDS + 1.2 * images * (time.monotonic() - started) / max(1, len(few))
