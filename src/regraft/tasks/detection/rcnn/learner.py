"""How an R-CNN is fitted: on a feature pyramid over an encoder's stages, shaped to suit the data."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from regraft.core.progress import say
from regraft.core.text import counted
from regraft.data.images.depth import DepthScale
from regraft.data.objects.annotations import SceneSet
from regraft.networks.encoders.encoder import PIXELS
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.detection.entry import classes_in
from regraft.tasks.detection.rcnn.batches import DetectionLoss, SceneBatches
from regraft.tasks.detection.rcnn.design import design_for
from regraft.tasks.detection.rcnn.model import RcnnDetector
from regraft.tasks.detection.rcnn.network import build_detector, freeze
from regraft.tasks.detection.report import detector_report
from regraft.tasks.detection.settings import DetectSettings
from regraft.tasks.detection.task import Detection, fingerprint_of
from regraft.tasks.entry import Split
from regraft.tasks.learner import MARGIN, REPORT_SECONDS, Fitted, Job, Learner, TrainingData

_BATCH_NORM_IMAGES = 16  # a process's batch needs this many for usable BatchNorm statistics
_TIMED_IMAGES = 4
_LEAST_TO_HOLD_OUT = 20
_THUMBNAIL_SIDE = 32


class RcnnLearner(Learner[SceneSet]):
    side = _THUMBNAIL_SIDE  # they only tell copies apart. A detector decodes its images as it goes.

    def __init__(self, job: Job[DetectSettings], task: Detection, train: SceneSet) -> None:
        self.job = job
        # A detector's `size` is the longer side of its images, and says nothing of the encoder.
        self.encoder = open_encoder(replace(job.settings, size=None))

    def fingerprints(self, data: TrainingData[SceneSet]) -> dict[str, str]:
        return {"objects": fingerprint_of(data.train.labelled)}

    def fit(self, data: TrainingData[SceneSet]) -> Fitted:
        job, (train, held_out) = self.job, self._divided(data)
        detector = self._untrained(train.labelled, train.store.scale)
        say(f"Fitting {detector.head} to {counted(len(train), 'image')} on {job.settings.encoder}.")
        images_to_score = data.images_to_score + len(held_out or ())
        budget = job.budget and job.budget.less(_seconds_to_score(detector, train.labelled, images_to_score))
        batches = SceneBatches(
            train.labelled, detector.classes, detector.design, detector.scale, job.settings, job.fabric.device
        )
        history = job.loop(DetectionLoss(detector.network.train()), batches, job.settings, budget).train()
        evaluation = detector.evaluation(held_out) if held_out else None
        report = partial(detector_report, detector, train.labelled, history, evaluation)
        return Fitted(model=detector, held_out=evaluation, report=report)

    def _divided(self, data: TrainingData[SceneSet]) -> tuple[Split[SceneSet], Split[SceneSet] | None]:
        """Return the images to train on, and those that stand in for a missing validation split."""
        settings = self.job.settings
        if not data.has_validation_split and settings.holdout and len(data.train) >= _LEAST_TO_HOLD_OUT:
            train, held_out = map(data.train.subset, data.folds.split(settings.holdout, settings.seed))
            if set(classes_in(held_out.labelled)) & set(classes_in(train.labelled)):
                return train, held_out
        return data.train, None

    def _untrained(self, train: SceneSet, scale: DepthScale) -> RcnnDetector:
        """Return a detector that suits the training set, with new heads and with the stages up to the cut frozen."""
        settings, fabric, encoder = self.job.settings, self.job.fabric, self.encoder
        design = design_for(train, encoder, settings, fabric.device.type)
        cut = settings.cut or (PIXELS if settings.scratch else design.stages[0])
        freezes_batch_norm = settings.freeze_batch_norm
        if freezes_batch_norm is None:
            freezes_batch_norm = settings.batch_size // fabric.world_size < _BATCH_NORM_IMAGES
        # An encoder with random weights has no statistics worth keeping.
        freeze(encoder, cut, design.stages[-1], freezes_batch_norm and not settings.scratch)
        task = Detection.of(train, settings)
        with seeded(settings.seed, 1):
            network = build_detector(encoder, design, len(task.classes), settings.training_proposals)
        return RcnnDetector(task, network, design=design, cut=cut, scale=scale, inference=self.job.inference)


def _seconds_to_score(detector: RcnnDetector, train: SceneSet, images: int) -> float:
    """Return the time that scoring so many images will take, from the pace on a few training images."""
    sample = train.images.subset(np.arange(min(_TIMED_IMAGES, len(train), images)))
    started = time.monotonic()
    list(detector.run(sample))
    return REPORT_SECONDS + MARGIN * images * (time.monotonic() - started) / max(1, len(sample))
