"""How a segmenter is fitted.

1. Choose the resolution from how thin the classes are (`_size`).
2. Encode some augmented tiles, once (`batches.py`).
3. Train five heads on crops of them, side by side. Each never sees one fold of the images, and is scored on it.
4. Shift each head's logits by what the other folds show (`held_out.py`). The model is the mean of the heads.
"""

import math
from functools import partial

import numpy as np

from regraft.core import cache
from regraft.core.processes import broadcast
from regraft.core.progress import say, warn
from regraft.core.text import counted
from regraft.data.folds import random_sample
from regraft.data.masks.mask_set import NO_LABEL, MaskSet
from regraft.features.tile_views import encoded_views
from regraft.features.tiling import Tiling
from regraft.networks.patches import patch_side
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.learner import MARGIN, REPORT_SECONDS, Fitted, Job, TrainingData
from regraft.tasks.segmentation.batches import CropBatches, placed_views
from regraft.tasks.segmentation.held_out import tuned_and_scored
from regraft.tasks.segmentation.loss import SegmentationLoss
from regraft.tasks.segmentation.model import Segmenter
from regraft.tasks.segmentation.network import SegmentationNetwork
from regraft.tasks.segmentation.report import segmenter_report
from regraft.tasks.segmentation.scores import pixels_of_classes
from regraft.tasks.segmentation.settings import SegmentSettings
from regraft.tasks.segmentation.task import Segmentation
from regraft.tasks.tile_learner import TileLearner
from regraft.tasks.training_sides import TrainingSides

_USUAL_SIZE = 448
_MOST_ZOOM = 3
_MOST_SIZE = 1120
_AMPLE_SECONDS, _AMPLE_ZOOM, _AMPLE_THICKNESS = 300, 1.4, 14.0  # with that much time, thin classes get a larger size
_LEAST_THICKNESS = 3.0  # pixels of the frame, for the thinnest class
_MEASURED_MASKS = 20
_VIEWS_AN_IMAGE, _LEAST_VIEWS, _MOST_VIEWS, _MOST_VIEWS_WITH_TIME = 4, 40, 160, 600
_VIEWS_SHARE = 0.4  # of a time limit
_HELD_OUT_PIXELS = 100 * _USUAL_SIZE**2  # that are scored, unless that leaves fewer than `_MEASURED_MASKS` images
_CANDIDATES = 16  # unlabelled images, among which the next to label is chosen


class SegmenterLearner(TileLearner[MaskSet]):
    job: Job[SegmentSettings]
    task: Segmentation
    tiles_a_scored_area = 2.0

    def most_unlabelled(self, labelled: int) -> int:
        return _CANDIDATES

    def fingerprints(self, data: TrainingData[MaskSet]) -> dict[str, str]:
        train = data.train.labelled
        return {"masks": cache.fingerprint([mask.checksum for mask in train.masks], train.classes, train.places)}

    def tiling(self, data: TrainingData[MaskSet]) -> Tiling:
        size = self.job.settings.size or _size(data.train.labelled, self.job.settings)
        aspect = float(np.median(data.train.store.aspects))
        return Tiling.planned(size, aspect, patch_side(self.encoder, self.stages[0]))

    def usual_views(self, data: TrainingData[MaskSet]) -> int:
        return int(np.clip(_VIEWS_AN_IMAGE * len(data.train), _LEAST_VIEWS, _MOST_VIEWS))

    def frames_to_score(self, data: TrainingData[MaskSet]) -> float:
        return data.images_to_score + len(self._scored_rows(data)) + len(data.unlabelled or ()) + 4

    def fit(self, data: TrainingData[MaskSet]) -> Fitted:
        job, train, settings = self.job, data.train, self.job.settings
        model = self._untrained(data)
        scored, rows = self._scored_rows(data), self._rows_of_views(data)
        say("Learning from {} at {}×{} px.".format(counted(len(np.unique(rows)), "image"), *model.frame))
        placements, masks = placed_views(train.labelled, rows, model.network.branch.tiling, settings)
        views = encoded_views(train.store, placements, model.network.branch, job.inference)

        folds = data.folds.merged(settings.folds)
        # With fewer, a head would miss too much of what there is to learn from.
        holds_out = settings.holdout and len(folds) == settings.folds
        holds_out = holds_out and all(np.setdiff1d(rows, fold).size for fold in folds)
        allowed = [~np.isin(rows, fold) for fold in folds] if holds_out else [rows >= 0] * settings.folds
        for head, is_allowed in zip(model.network.heads, allowed, strict=True):
            head.mean[:, 0, 0], head.scale[:, 0, 0] = views.standardising(is_allowed)
        batches = CropBatches(views, masks, allowed, len(model.classes), settings, job.fabric.device)
        scoring_seconds = MARGIN * self.tiles_to_score(data) * self.seconds_a_tile
        budget = job.budget and job.budget.less(REPORT_SECONDS + scoring_seconds)
        loss = SegmentationLoss(model.network.heads, train.labelled.are_strokes)
        history = job.loop(loss, batches, settings, budget).train()
        model.network.eval()

        held_out = None
        if holds_out:
            heads = sum(head * np.isin(scored, fold) for head, fold in enumerate(folds))
            held_out = tuned_and_scored(
                model, train.labelled.subset(scored), np.array(heads), data.folds.groups[scored]
            )
        report = partial(segmenter_report, model, data, len(np.unique(rows)), history, held_out)
        return Fitted(model=model, held_out=held_out, report=report)

    def _untrained(self, data: TrainingData[MaskSet]) -> Segmenter:
        settings, store = self.job.settings, data.train.store
        with seeded(settings.seed, 1):
            network = SegmentationNetwork(self.branch, len(self.task.classes), settings.folds)
        sides = TrainingSides.of([mask.size for mask in data.train.labelled.masks])
        return Segmenter(self.task, network, sides, scale=store.scale, inference=self.job.inference)

    def _scored_rows(self, data: TrainingData[MaskSet]) -> np.ndarray:
        most = max(_MEASURED_MASKS, _HELD_OUT_PIXELS // math.prod(self.branch.tiling.usual_frame))
        return random_sample(len(data.train), most, self.job.settings.seed)

    def _rows_of_views(self, data: TrainingData[MaskSet]) -> np.ndarray:
        """Return the image of each view, in order. If not all can have one, those with rare classes are likelier to."""
        settings, budget, train = self.job.settings, self.job.budget, data.train.labelled
        count = self.usual_views(data)
        if budget:
            affordable = _VIEWS_SHARE * broadcast(budget.left) / self.seconds_a_tile
            count = int(np.clip(affordable, settings.folds, min(4 * count, _MOST_VIEWS_WITH_TIME)))
        count = settings.cached_views or count
        has_class = train.shares > 0
        weights = (has_class / has_class.sum(axis=0).clip(min=1)).sum(axis=1)
        random = np.random.default_rng(settings.seed)
        rows = random.choice(len(train), min(count, len(train)), replace=False, p=weights / weights.sum())
        if len(rows) < len(train):
            warn(f"Only {len(rows):,} of the {len(train):,} images are learnt from. A longer --time uses more of them.")
        return np.sort(np.resize(rows, count))


def _size(train: MaskSet, settings: SegmentSettings) -> int:
    """Return the side of a square with the frames' area: the usual one, or more if a class would be too thin in it."""
    rows = random_sample(len(train), _MEASURED_MASKS, settings.seed)
    areas, outlines, sides = np.zeros(NO_LABEL), np.zeros(NO_LABEL), []
    for labels in map(train.labels, rows):
        sides.append(math.sqrt(labels.size))
        areas += pixels_of_classes(labels, NO_LABEL) / labels.size
        for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
            is_edge = (first != second) & (first != NO_LABEL) & (second != NO_LABEL)  # that of a stroke says nothing
            outlines += np.bincount(np.append(first[is_edge], second[is_edge]), minlength=NO_LABEL) / sides[-1]
    original, present = float(np.median(sides)), areas > 0
    thinness = (outlines[present] / (2 * areas[present])).max()  # the side of the frame, in that class's thickness
    needed = min(original, _LEAST_THICKNESS * thinness)
    size = np.clip(needed, min(_USUAL_SIZE, _MOST_ZOOM * original), _MOST_SIZE)
    if (settings.time or 0) >= _AMPLE_SECONDS:
        size = np.clip(min(_AMPLE_ZOOM * original, _AMPLE_THICKNESS * thinness), size, _AMPLE_ZOOM * size)
    if needed > 1.25 * size:
        better = min(4096, round(needed))
        warn(f"A class is so thin that it may be lost at {size:.0f} px. For more detail, give --size {better}.")
    return round(size)
