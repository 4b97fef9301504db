"""How a detector is fitted: an R-CNN on a feature pyramid over an encoder's stages, shaped to suit the data."""

import time
from dataclasses import dataclass

import numpy as np

from regraft.core.settings import DetectSettings, EncoderSettings
from regraft.data.images.depth import DepthScale
from regraft.data.objects.annotations import SceneSet
from regraft.networks.encoders.encoder import PIXELS
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.detection.batches import DetectionLoss, SceneBatches
from regraft.tasks.detection.design import design_for
from regraft.tasks.detection.model import Detector
from regraft.tasks.detection.network import build_detector, freeze
from regraft.tasks.detection.task import Detection
from regraft.tasks.whole_image.learners.context import Job
from regraft.tasks.whole_image.learners.costs import MARGIN, REPORT_SECONDS
from regraft.train.loop import History, Loop

_BATCH_NORM_IMAGES = 16  # a process's batch needs this many for usable BatchNorm statistics
_TIMED_IMAGES = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectorContext(Job[DetectSettings]):
    """All that the detector's learner may use. Validation and test images are not here, so they steer nothing."""

    task: Detection
    train: SceneSet
    scale: DepthScale
    images_to_score: int  # the number of validation and test images, for the time estimate


def untrained_detector(context: DetectorContext) -> Detector:
    """Return a detector that suits the training set, with new heads and with the stages up to the cut frozen."""
    settings, fabric = context.settings, context.fabric
    # A detector's `size` is the longer side of its images, and says nothing of the encoder.
    encoder = open_encoder(
        EncoderSettings(
            encoder=settings.encoder, scratch=settings.scratch, stem_stride=settings.stem_stride, seed=settings.seed
        )
    )
    design = design_for(context.train, encoder, settings, fabric.device.type)
    cut = settings.cut or (PIXELS if settings.scratch else design.stages[0])
    freezes_batch_norm = settings.freeze_batch_norm
    if freezes_batch_norm is None:
        freezes_batch_norm = settings.batch_size // fabric.world_size < _BATCH_NORM_IMAGES
    # An encoder with random weights has no statistics worth keeping.
    freeze(encoder, cut, design.stages[-1], freezes_batch_norm and not settings.scratch)
    with seeded(settings.seed, 1):
        network = build_detector(encoder, design, len(context.task.classes), settings.training_proposals)
    task = Detection(context.task.category_ids, has_masks=design.head == "mask-rcnn")
    return Detector(task, network, design=design, cut=cut, scale=context.scale, inference=context.inference)


def train_detector(context: DetectorContext, detector: Detector) -> History:
    """Train the detector in place, and return a row of figures for each epoch."""
    settings, fabric = context.settings, context.fabric
    budget = context.budget and context.budget.less(_seconds_to_score(context, detector))
    batches = SceneBatches(context.train, detector.classes, detector._design, context.scale, settings, fabric.device)
    is_pinned = "batch_size" in context.pinned
    objective = DetectionLoss(detector._network)
    return Loop(objective, batches, settings, fabric, context.run, pinned_batch=is_pinned, budget=budget).train()


def _seconds_to_score(context: DetectorContext, detector: Detector) -> float:
    """Return the time that the validation and test images will take, from the pace on a few training images."""
    sample = context.train.images.subset(np.arange(min(_TIMED_IMAGES, len(context.train), context.images_to_score)))
    started = time.monotonic()
    for _ in detector._detect(sample):
        pass
    return REPORT_SECONDS + MARGIN * context.images_to_score * (time.monotonic() - started) / max(1, len(sample))
