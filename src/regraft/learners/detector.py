"""How a detector is fitted: an R-CNN on a feature pyramid over an encoder's stages, shaped to suit the data."""

import time
from dataclasses import dataclass

import numpy as np

from regraft.base.settings import DetectSettings, EncoderSettings
from regraft.data.annotations import SceneSet
from regraft.data.depth import DepthScale
from regraft.learners.context import Job
from regraft.learners.costs import MARGIN, REPORT_SECONDS
from regraft.learners.detector_batches import DetectionLoss, SceneBatches
from regraft.models.detector import Detector
from regraft.models.encoders import open_encoder
from regraft.networks.detector import build_detector, freeze
from regraft.networks.detector_design import design_for
from regraft.networks.encoder import PIXELS
from regraft.runtime.seeds import seeded
from regraft.tasks.detection import Detection
from regraft.train.loop import History, Loop

_BATCH_NORM_IMAGES = 16  # with fewer in a process's batch, a pretrained encoder keeps its BatchNorm statistics
_TIMED_IMAGES = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectorContext(Job[DetectSettings]):
    task: Detection
    train: SceneSet
    scale: DepthScale
    images_to_score: int  # the number of validation and test images, for the time estimate


def untrained_detector(context: DetectorContext) -> Detector:
    settings, fabric = context.settings, context.fabric
    # A detector's `size` is the longer side of its images, and says nothing of the encoder.
    encoder = open_encoder(
        EncoderSettings(
            encoder=settings.encoder, scratch=settings.scratch, stem_stride=settings.stem_stride, seed=settings.seed
        )
    )
    design = design_for(context.train, encoder, settings, fabric.device.type)
    cut = settings.cut or (PIXELS if settings.scratch else design.stages[0])
    has_small_batches = settings.batch_size // fabric.world_size < _BATCH_NORM_IMAGES
    freeze(encoder, cut, design.stages[-1], has_small_batches and not settings.scratch)
    with seeded(settings.seed, 1):
        network = build_detector(encoder, design, len(context.task.classes))
    task = Detection(context.task.category_ids, has_masks=design.head == "mask-rcnn")
    return Detector(task, network, design=design, cut=cut, scale=context.scale, inference=context.inference)


def train_detector(context: DetectorContext, detector: Detector) -> History:
    settings, fabric = context.settings, context.fabric
    budget = context.budget and context.budget.less(_seconds_to_score(context, detector))
    batches = SceneBatches(context.train, detector.classes, detector._design, context.scale, settings, fabric.device)
    is_pinned = "batch_size" in context.pinned
    objective = DetectionLoss(detector._network)
    return Loop(objective, batches, settings, fabric, context.run, pinned_batch=is_pinned, budget=budget).train()


def _seconds_to_score(context: DetectorContext, detector: Detector) -> float:
    """Return the time that the validation and test images will take, from the pace on a few training images."""
    few = context.train.images.subset(np.arange(min(_TIMED_IMAGES, len(context.train), context.images_to_score)))
    started = time.monotonic()
    for _ in detector._detect(few):
        pass
    return REPORT_SECONDS + MARGIN * context.images_to_score * (time.monotonic() - started) / max(1, len(few))
