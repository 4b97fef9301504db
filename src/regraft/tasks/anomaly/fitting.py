"""`fit` for anomalies: learn what normal images look like, set the threshold, score, and report."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.core.errors import RegraftError, look_up
from regraft.core.processes import on_first_process
from regraft.core.progress import warn
from regraft.core.run_folder import REPORT, RunFolder
from regraft.core.settings import FitSettings
from regraft.core.unused_settings import warn_of_unused_settings
from regraft.data.folds import Folds, make_folds
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.sources import Splits, training_split
from regraft.data.store import PixelStore, build_store, typical_side
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.head_names import ANOMALY_HEADS
from regraft.networks.runtime.inference import Inference
from regraft.pipeline.fit_data import check_groups, fingerprints, scored_splits
from regraft.pipeline.fit_request import FitRequest
from regraft.tasks.anomaly.learner import AnomalyContext, fit_anomaly_model
from regraft.tasks.anomaly.model import THUMBNAIL_SIDE, AnomalyModel
from regraft.tasks.anomaly.report import AnomalyResults, write_anomaly_page
from regraft.tasks.anomaly.task import Anomaly
from regraft.train.launching import Fabric

_MOST_COPIES = 4
_MOST_FIRST_SIZE = 224  # at which the encoder is opened to be measured. The learner opens it again for its tiles.


def fit_anomalies(
    request: FitRequest,
    task_type: type[Anomaly],
    splits: Splits,
    *,
    fabric: Fabric,
    run: RunFolder | None,
    warnings: Sequence[str],
) -> AnomalyModel:
    settings = FitSettings.from_layers(request.pinned)
    if "head" in request.pinned:
        look_up("head for anomalies called", settings.head, dict.fromkeys(ANOMALY_HEADS))
    if request.class_weight is not None:
        raise RegraftError("class_weight is for classification. For anomalies, give recall or false_alarms instead.")
    if splits.get("unlabelled"):
        warn("An anomaly model has no use for unlabelled images. Add those that are normal to the training images.")
    warn_of_unused_settings(settings, request.pinned)
    task, images = task_type.for_training(training_split(splits), settings)
    train, folds = thumbnails_and_folds(task, images, request.source.columns.group)
    scored = scored_splits(task, splits, train)
    # A transformer takes only whole patches, so a size that is asked for is the frame's, and not the encoder's.
    first_size = settings.size if settings.scratch and (settings.size or 0) <= _MOST_FIRST_SIZE else None
    encoder = open_encoder(replace(settings, size=first_size), lambda: typical_side(images))
    if run:
        run.begin("fit", settings, **fingerprints(task, train, encoder))

    model, evaluation, attempts = fit_anomaly_model(
        AnomalyContext(
            settings=settings,
            pinned=request.pinned,
            fabric=fabric,
            inference=Inference.on(fabric.device, settings.precision),
            run=run,
            budget=request.budget,
            task=task,
            train=train,
            folds=folds,
            encoder=encoder,
            images_to_score=sum(map(len, scored.values())),
        )
    )
    for name, store in scored.items():
        if run:  # scoring may take long, and the model is ready
            on_first_process(lambda: model._write(run.path))
        evaluation = model._evaluate(store)
        setattr(model, name, evaluation.scores)
    if run:
        assert model.operating_point is not None
        results = AnomalyResults(
            train=train.images,
            scale=train.scale,
            network=encoder.spec.origin,
            stages=model._network.branch.branch.stages,
            point=model.operating_point,
            attempts=attempts,
            validation=model.validation,
            test=model.test,
            images=evaluation.labelled,
            is_defect=task.is_defect(evaluation.labelled),
            outputs=evaluation.outputs,
        )
        on_first_process(lambda: model._write(run.path))
        on_first_process(lambda: write_anomaly_page(run.path / REPORT, results, warnings))
    return model


def thumbnails_and_folds(
    task: Anomaly, images: ImageSet, group_column: str | None, scale: DepthScale | None = None
) -> tuple[PixelStore, Folds]:
    train = build_store(images, THUMBNAIL_SIDE, scale)
    check_groups(train, group_column)
    folds = _folds(train, task.strata(train.images))
    if len(np.unique(folds.groups[folds.strata == 0])) < 2:
        raise RegraftError(
            f"{images.origin} has only one distinct image or group of '{task.alarm.normal}', and the threshold is set "
            "by comparing several. Add more: twenty are a good start."
        )
    return train, folds


def _folds(train: PixelStore, strata: np.ndarray) -> Folds:
    """Return the folds. On a tightly controlled line, all good parts can look like copies of one photo."""
    folds = make_folds(train, strata)
    if np.bincount(folds.groups[strata == 0]).max() <= max(_MOST_COPIES, np.sum(strata == 0) / 2):
        return folds
    exact = make_folds(train, strata, identical_only=True)
    if len(np.unique(exact.groups)) > len(np.unique(folds.groups)):
        warn(
            "Most normal images are so alike that they could be copies of one photo. They are taken for different "
            "parts. If they are copies, the figures are too good: photograph more parts."
        )
    return exact
