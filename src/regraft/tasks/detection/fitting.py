"""`fit` for detection: read the annotations, train a detector, score it, and report."""

from collections import namedtuple
from dataclasses import replace

from regraft.core import cache
from regraft.core.errors import RegraftError, look_up
from regraft.core.processes import on_first_process
from regraft.core.progress import collected_warnings, say, warn
from regraft.core.run_folder import REPORT
from regraft.core.settings import DetectSettings
from regraft.core.text import counted
from regraft.core.unused_settings import warn_of_unused_settings
from regraft.data.copies.duplicates import warn_of_overlap
from regraft.data.folds import make_folds
from regraft.data.images.depth import DepthScale
from regraft.data.objects.annotations import SceneSet
from regraft.data.store import PixelStore, build_store
from regraft.networks.runtime.inference import Inference
from regraft.pipeline.fit_request import FitRequest
from regraft.tasks.detection.average_precision import classes_in
from regraft.tasks.detection.batches import AUGMENTATIONS
from regraft.tasks.detection.learner import DetectorContext, train_detector, untrained_detector
from regraft.tasks.detection.model import Detector
from regraft.tasks.detection.report import DetectorResults, write_detect_page
from regraft.tasks.detection.task import Detection
from regraft.train.launching import launch

_EPOCHS_WITH_TIME = 100  # the clock then decides
_LEAST_TO_HOLD_OUT = 20
_THUMBNAIL_SIDE = 32


def fit_detector(request: FitRequest) -> Detector:
    settings = DetectSettings.from_layers({"epochs": _EPOCHS_WITH_TIME} if request.budget else {}, request.pinned)
    look_up("augmentation for a detector", settings.augment, AUGMENTATIONS)
    columns = request.source.columns
    if any(each is not None for each in (request.unlabelled, columns.image, columns.label, columns.group)):
        raise RegraftError("A detector takes neither --unlabelled nor a table's columns. Leave them out.")
    if request.groups is not None or request.class_weight is not None:
        raise RegraftError("A detector takes neither groups nor class_weight. Leave them out.")
    if request.test is not None and not Detection.can_read(request.test_source):
        raise RegraftError("A detector is scored on COCO or YOLO annotations, and --test holds none. Check its path.")
    fabric = launch(settings.device, settings.precision)
    with request.claim_out(settings.encoder) as run, collected_warnings() as warnings:
        warn_of_unused_settings(settings, request.pinned)
        task, train, thumbnails, scored = _read_splits(request, settings)
        context = DetectorContext(
            settings=settings,
            pinned=request.pinned,
            fabric=fabric,
            inference=Inference.on(fabric.device, settings.precision),
            run=run,
            budget=request.budget,
            task=task,
            train=train,
            scale=thumbnails.scale,
            images_to_score=sum(map(len, scored.values())),
        )
        detector = untrained_detector(context)
        if run:
            run.begin("fit", settings, data=_fingerprint(train, thumbnails))
        say(f"Fitting {detector.head} to {counted(len(train), 'image')} on {settings.encoder}.")
        history = train_detector(context, detector)

        evaluation = None
        for split, truth in scored.items():
            evaluation = detector._evaluate(truth)
            setattr(detector, split, evaluation.scores)
        if run:
            results = DetectorResults(
                train=train,
                classes=detector.classes,
                design=detector._design,
                cut=detector.cut,
                scale=thumbnails.scale,
                validation=detector.validation,
                test=detector.test,
                evaluation=evaluation,
                history=history,
            )
            on_first_process(lambda: detector._write(run.path))
            on_first_process(lambda: write_detect_page(run.path / REPORT, results, warnings))
    return detector


def _read_splits(
    request: FitRequest, settings: DetectSettings
) -> tuple[Detection, SceneSet, PixelStore, dict[str, SceneSet]]:
    """Return the task, the training scenes, their thumbnails, and the validation and test scenes that there are."""
    splits = Detection.read(request.source)
    if request.test is not None:
        splits["test"] = Detection.read_for_scoring(request.test_source)
    say(Detection.describe(splits))
    task, train = Detection.for_training(splits["train"])
    thumbnails, scored = _thumbnails(train, None), {}
    if "validation" not in splits and settings.holdout and len(train) >= _LEAST_TO_HOLD_OUT:
        rows, held = make_folds(thumbnails, task.strata(train)).split(settings.holdout, settings.seed)
        if set(classes_in(train.subset(held))) & set(classes_in(train.subset(rows))):
            scored["validation"], thumbnails = train.subset(held), thumbnails.subset(rows)
            task, train = Detection.for_training(train.subset(rows))
    for name in filter(splits.__contains__, ("validation", "test")):
        if classes_in(splits[name]):
            scored[name] = task.scorable(splits[name])
            warn_of_overlap(thumbnails, _thumbnails(splits[name], thumbnails.scale), name)
        else:
            warn(f"{splits[name].images.origin} holds no objects, so it is not scored.")
    return task, train, thumbnails, scored


def _thumbnails(scenes: SceneSet, scale: DepthScale | None) -> PixelStore:
    """Return small copies of the images, which tell duplicates apart and give the depth scale."""
    return build_store(replace(scenes.images, skipped=()), _THUMBNAIL_SIDE, scale)  # what was skipped has been said


def _fingerprint(train: SceneSet, thumbnails: PixelStore) -> str:
    """Return what a resumed run's data must match. Stored runs hold it, so these names are part of their format."""
    stored_scene = namedtuple("Scene", "id size things")  # type: ignore[name-match]
    stored_object = namedtuple("Thing", "label box mask score is_crowd")  # type: ignore[name-match]
    scenes = [
        stored_scene(scene.id, scene.size, [stored_object(*each[:5]) for each in scene.annotations])
        for scene in train.scenes
    ]
    return cache.fingerprint(thumbnails.fingerprint(), scenes)
