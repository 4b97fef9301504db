"""How the light detector is fitted.

1. Choose the resolution from the objects' sizes, and encode some augmented tiles, once (`views.py`).
2. Train some heads on crops of them, side by side. Each never sees one fold of the images, and is scored on it.
3. Choose each class's threshold on those held-out images. The model is the mean of the heads.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from regraft.core.processes import broadcast, gather_objects, process_count, rank
from regraft.core.progress import progress, say, warn
from regraft.core.text import counted
from regraft.data.folds import random_sample
from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.features.tile_views import Placement, TileViews, encoded_views
from regraft.features.tiling import Tiling
from regraft.networks.augment.views import as_images
from regraft.networks.patches import patch_side
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.detection.average_precision import Detections
from regraft.tasks.detection.counting import best_thresholds, counted_by_other_folds, true_counts
from regraft.tasks.detection.light.crops import CropBatches
from regraft.tasks.detection.light.large_images import TrainingScale
from regraft.tasks.detection.light.loss import LightLoss
from regraft.tasks.detection.light.model import LightDetector, of_first_frame
from regraft.tasks.detection.light.network import LightNetwork
from regraft.tasks.detection.light.views import objects_in, placements_for, size_for, tiling_for
from regraft.tasks.detection.report import detector_report
from regraft.tasks.detection.scores import score
from regraft.tasks.detection.settings import MOST_OBJECTS, DetectSettings
from regraft.tasks.detection.task import Detection, fingerprint_of
from regraft.tasks.fitted_model import readable_outputs
from regraft.tasks.learner import MARGIN, REPORT_SECONDS, Fitted, Job, TrainingData
from regraft.tasks.task import Evaluation
from regraft.tasks.tile_learner import TileLearner

_HEADS = 5
_BEST_PATCH = 15
_VIEWS_AN_IMAGE, _LEAST_VIEWS, _USUAL_VIEWS, _MOST_VIEWS, _MOST_VIEWS_WITH_TIME = 3, 30, 60, 400, 2000
_VIEWS_SHARE = 0.35  # of a time limit
_AMPLE_SECONDS = 300  # a time limit that repays a larger size
_HELD_OUT_PIXELS, _LEAST_HELD_OUT = 100 * 560**2, 20  # that are scored, and the images that are in any case
_LEAST_OBJECTS = 300  # that the model can give for one image


class LightLearner(TileLearner[SceneSet]):
    job: Job[DetectSettings]
    task: Detection
    tiles_a_scored_area = 1.5

    def fingerprints(self, data: TrainingData[SceneSet]) -> dict[str, str]:
        return {"objects": fingerprint_of(data.train.labelled)}

    def tiling(self, data: TrainingData[SceneSet]) -> Tiling:
        settings, train = self.job.settings, data.train.labelled
        size = settings.size or size_for(train, has_time=(settings.time or 0) >= _AMPLE_SECONDS)
        stride = min((patch_side(self.encoder, each) for each in self.stages), key=lambda side: abs(side - _BEST_PATCH))
        return tiling_for(train, size, stride)

    def usual_views(self, data: TrainingData[SceneSet]) -> int:
        images = len(data.train)
        return max(min(_VIEWS_AN_IMAGE * images, _USUAL_VIEWS), _LEAST_VIEWS, round(images * self.tiles_a_frame))

    def frames_to_score(self, data: TrainingData[SceneSet]) -> float:
        """A held-out image of one tile is among the views, so only its heads are run."""
        return data.images_to_score + min(len(data.train), self._most_scored) * (0.2 if self.tiles_a_frame == 1 else 1)

    @property
    def _most_scored(self) -> int:
        return max(_LEAST_HELD_OUT, _HELD_OUT_PIXELS // math.prod(self.branch.tiling.usual_frame))

    def fit(self, data: TrainingData[SceneSet]) -> Fitted:
        job, settings, train, store = self.job, self.job.settings, data.train.labelled, data.train.store
        folds = data.folds.merged(_HEADS)
        # With fewer, a head would miss too much of what there is to learn from.
        holds_out = bool(settings.holdout) and len(folds) == _HEADS
        model = self._untrained(data, _HEADS if holds_out else 1)
        network, tiling = model.network, self.branch.tiling
        rows = self._rows_of_views(data)
        learnt = np.unique(rows)
        say("Learning from {} at {}×{} px.".format(counted(len(learnt), "image"), *model.frame))
        placements = placements_for(
            train, rows, list(map(tiling.frame, store.aspects)), network.branch.branch.size, settings
        )
        views = encoded_views(store, placements, network.branch, job.inference)
        objects = [objects_in(each, train.scenes[each.row], model.classes, train.has_masks) for each in placements]

        holds_out &= all(np.setdiff1d(rows, fold).size for fold in folds)
        allowed = [~np.isin(rows, fold) for fold in folds] if holds_out else [rows >= 0] * len(network.heads)
        for head, is_allowed in zip(network.heads, allowed, strict=True):
            head.mean[:], head.scale[:] = views.standardising(is_allowed)
        scored = learnt[random_sample(len(learnt), self._most_scored, settings.seed)]
        scoring_seconds = MARGIN * self.tiles_to_score(data) * self.seconds_a_tile
        budget = job.budget and job.budget.less(REPORT_SECONDS + scoring_seconds)
        if "epochs" not in job.pinned and not budget:
            settings = replace(settings, epochs=round(settings.epochs * max(1, len(rows) / _USUAL_VIEWS) ** 0.25))
        if "batch_size" not in job.pinned:
            settings = replace(settings, batch_size=settings.batch_size * process_count())
        batches = CropBatches(views, objects, allowed, settings, job.fabric.device)
        history = job.loop(LightLoss(network.heads, "flip" in settings.augment), batches, settings, budget).train()
        network.eval()

        heads = {row: head for head, is_allowed in enumerate(allowed) for row in rows[~is_allowed].tolist()}
        heads = {row: heads.get(row, 0) for row in scored.tolist()}  # without folds, the one head has seen them all
        found = _candidates_by_row(model, train, heads, placements, views)
        truth, candidates = train.subset(scored), [found[row] for row in heads]
        model.set_thresholds(best_thresholds(truth, candidates, model.classes))
        held_out = (
            _evaluation(model, truth, candidates, list(heads.values()), data.folds.groups[scored])
            if holds_out
            else None
        )
        report = partial(detector_report, model, train.subset(learnt), history, held_out)
        return Fitted(model=model, held_out=held_out, report=report)

    def _untrained(self, data: TrainingData[SceneSet], heads: int) -> LightDetector:
        settings, train = self.job.settings, data.train.labelled
        most_objects = settings.most_objects or int(np.clip(3 * train.most_objects, _LEAST_OBJECTS, MOST_OBJECTS))
        with seeded(settings.seed, 1):
            network = LightNetwork(self.branch, len(self.task.classes), heads, most_objects)
        return LightDetector(
            self.task, network, TrainingScale.of(train), scale=data.train.store.scale, inference=self.job.inference
        )

    def _rows_of_views(self, data: TrainingData[SceneSet]) -> np.ndarray:
        """Return the image of each view, in order. If not all can have one, those with rare classes are likelier to."""
        settings, budget, train = self.job.settings, self.job.budget, data.train.labelled
        count = self.usual_views(data)
        if budget:
            affordable = _VIEWS_SHARE * broadcast(budget.left) / self.seconds_a_tile
            count = int(np.clip(affordable, _HEADS, min(4 * count, _MOST_VIEWS_WITH_TIME)))
        count = settings.cached_views or (count if budget else min(count, _MOST_VIEWS))
        has_class = true_counts(train, self.task.classes) > 0
        weights = (has_class / has_class.sum(axis=0)).sum(axis=1) + 0.1 / len(train)
        random = np.random.default_rng(settings.seed)
        rows = random.choice(len(train), min(count, len(train)), replace=False, p=weights / weights.sum())
        if len(rows) < len(train):
            warn(f"Only {len(rows):,} of the {len(train):,} images are learnt from. A longer --time uses more of them.")
        return np.sort(np.resize(rows, count))


def _candidates_by_row(
    model: LightDetector, train: SceneSet, heads: dict[int, int], placements: list[Placement], views: TileViews
) -> dict[int, list[Annotation]]:
    """Return the candidates that each row's head finds in it. The processes of a run share the work."""
    cached = {each.row: n for n, each in enumerate(placements) if _is_whole_frame(each)}
    device, own = model.inference.device, list(heads)[rank() :: process_count()]

    def from_cache(row: int) -> list[Annotation]:
        pixels, patches = (
            torch.from_numpy(each[cached[row]][None]).to(device) for each in (views.pixels, views.patches)
        )
        found = model.network.found(as_images(pixels), heads[row], patches)
        return model.candidates_in(of_first_frame(found), model.frame, train.scenes[row].size)

    def each_row() -> Iterator[tuple[int, list[Annotation]]]:
        rows = [row for row in own if row in cached]
        yield from zip(rows, model.inference.run(model.network, from_cache, rows), strict=True)
        for head in range(_HEADS):
            rows = [row for row in own if heads[row] == head and row not in cached]
            results = model.candidates(train.images.subset(np.array(rows)), head) if rows else []
            for row, result in zip(rows, results, strict=True):
                outputs = readable_outputs(
                    train.images.items[row].name, result if isinstance(result, str) else result[1]
                )
                yield row, outputs["candidates"]

    found = {}
    with progress("Predicting", len(own)) as advance:
        for row, candidates in each_row():
            found[row] = candidates
            advance(1)
    return {row: candidates for part in gather_objects(found) for row, candidates in part.items()}


def _is_whole_frame(placement: Placement) -> bool:
    side = placement.side
    return placement == Placement(row=placement.row, size=(side, side), corner=(0, 0), side=side)


def _evaluation(
    model: LightDetector, truth: SceneSet, candidates: Detections, folds: list[int], groups: np.ndarray
) -> Evaluation[SceneSet]:
    classes = model.classes
    objects, guesses = counted_by_other_folds(truth, candidates, classes, np.array(folds))
    scores = score(
        truth, candidates, objects, classes, guesses, groups, has_masks=truth.has_masks, cross_validated=True
    )
    return Evaluation(truth, {"candidates": candidates, "objects": objects}, scores)
