"""How an anomaly model is fitted.

1. Choose the resolution, and as many images as the time allows (`_plan`).
2. Read every frame in tiles, and keep its patches (`_bags`).
3. Fit each head that the labels allow, and keep the best by its out-of-fold scores (`heads.py`).
4. Set the threshold on those scores, and on those of images that there was no room to learn from (`_finished`).
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from regraft.core.errors import RegraftError
from regraft.core.processes import broadcast
from regraft.core.progress import progress, say, warn
from regraft.core.settings import FitSettings
from regraft.core.text import counted
from regraft.data.folds import Folds, sample_by_class
from regraft.data.image_set import ImageSet
from regraft.data.store import PixelStore, typical_side
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.features.tiled import TiledBranch
from regraft.features.tiling import Tiling
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.opening import open_encoder, resized_encoder
from regraft.networks.encoders.weights import load_weights
from regraft.networks.patches import patch_side, patch_stages
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.alarm import operating_point
from regraft.tasks.anomaly.entry import ANOMALY_HEADS, LEAST_DEFECTS
from regraft.tasks.anomaly.heads import Scorer, best_scorer, fit_scorers
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.anomaly.network import AnomalyNetwork
from regraft.tasks.anomaly.report import anomaly_report
from regraft.tasks.anomaly.task import Anomaly
from regraft.tasks.fitted_model import THUMBNAIL_SIDE
from regraft.tasks.learner import OPERATIONS_A_SECOND, REPORT_SECONDS, Attempt, Fitted, Job, Learner, TrainingData
from regraft.tasks.patch_bags import MEMORY_SIZE, Bags
from regraft.tasks.statistics.tolerance import scores_needed
from regraft.tasks.task import Evaluation

_USUAL_SIZE = 448
_LEAST_SIZE = 224
_MOST_SIZE = 4096
_ZOOM = 2  # the most by which images are enlarged, and by which they are shrunk unless time is short
_QUICK_PIXELS = 140 * _USUAL_SIZE**2  # that are read without --time: about two minutes on two slow cores
_KEPT_PIXELS = 280 * _USUAL_SIZE**2  # whose patches take 0.7 GB
_IMAGES_BEFORE_DETAIL = 40  # the resolution falls before fewer than these are used
_LEAST_IMAGES = 10
_COST_IN_TILES = 1.7  # of a pixel, over that at 224 px, as tiles overlap and attention outgrows their area
_HEAD_SECONDS = 10.0
_MOST_FIRST_SIZE = 224  # at which the encoder is opened to be measured. It is opened again for the tiles.
_ROOM_TO_GAIN = 0.99  # the AUROC below which a finer resolution is tried
_DESCRIPTIONS = {
    "memory": "comparing each patch with normal ones",
    "patches": "learning what the defects' patches look like",
    "whole": "judging the whole image",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class AnomalyContext(Job[FitSettings]):
    task: Anomaly
    train: PixelStore  # thumbnails. The frames are read again, at the resolution that is chosen.
    folds: Folds
    encoder: Encoder
    images_to_score: int
    memory_size: int = MEMORY_SIZE
    was_shown: np.ndarray | None = None  # for an encoder that has been trained, whether it saw each image


class AnomalyResult(NamedTuple):
    model: AnomalyModel
    out_of_fold: Evaluation[ImageSet]
    attempts: list[Attempt]


class _Plan(NamedTuple):
    size: int  # the side of a square with a frame's area
    rows: np.ndarray  # the images to learn from


class AnomalyLearner(Learner[ImageSet]):
    side = THUMBNAIL_SIDE

    def __init__(self, job: Job[FitSettings], task: Anomaly, train: ImageSet) -> None:
        self.job, self.task, settings = job, task, job.settings
        # A transformer takes only whole patches, so a size that is asked for is the frame's, and not the encoder's.
        first_size = settings.size if settings.scratch and (settings.size or 0) <= _MOST_FIRST_SIZE else None
        self.encoder = open_encoder(replace(settings, size=first_size), lambda: typical_side(train))

    def fit(self, data: TrainingData[ImageSet]) -> Fitted:
        context = AnomalyContext(
            **vars(self.job),
            task=self.task,
            train=data.train.store,
            folds=data.folds,
            encoder=self.encoder,
            images_to_score=data.images_to_score,
        )
        model, held_out, attempts = fit_anomaly_model(context)
        return Fitted(model=model, held_out=held_out, report=partial(anomaly_report, model, attempts))


def fit_anomaly_model(context: AnomalyContext) -> AnomalyResult:
    original = typical_side(context.train.images)
    plan = _plan(context, original)
    fitted = _fitted_at(context, plan)
    best = best_scorer([scorer for scorer, _ in fitted])
    finer = _Plan(min(original, _ZOOM * plan.size, _MOST_SIZE), plan.rows)
    if _is_worth_trying(context, finer, plan, best):
        more = _fitted_at(context, finer)
        best, fitted = best_scorer([best, best_scorer([scorer for scorer, _ in more])]), fitted + more
    branch = next(branch for scorer, branch in fitted if scorer is best)
    shrinking = original / math.sqrt(math.prod(branch.tiling.usual_frame))
    if shrinking > 1.25 * _ZOOM and not context.settings.size:
        warn(
            f"The images are read {shrinking:.1f} times smaller than they are, so a defect of under "
            f"{shrinking * branch.tiling.stride / 3:.0f} px may be missed. For more detail, give a longer --time, or "
            f"--size {min(_MOST_SIZE, original // _ZOOM)}."
        )
    attempts = [
        Attempt(
            "{}, at {}×{} px".format(_DESCRIPTIONS[scorer.name], *own.tiling.usual_frame),
            "kept" if scorer is best else "not clearly better",
            score=scorer.auroc,
        )
        for scorer, own in fitted
    ]
    return AnomalyResult(*_finished(context, plan, branch, best), attempts)


def _plan(context: AnomalyContext, original: int) -> _Plan:
    wanted = min(_MOST_SIZE, max(min(_USUAL_SIZE, _ZOOM * original), original // _ZOOM))
    pixels = _affordable_pixels(context)
    scored = context.images_to_score if context.budget else 0
    affordable = int(math.sqrt(pixels / (min(len(context.train), _IMAGES_BEFORE_DETAIL) + scored)))
    size = context.settings.size or min(wanted, max(_LEAST_SIZE, affordable))
    count = min(int(pixels / size**2) - scored, max(_IMAGES_BEFORE_DETAIL, _KEPT_PIXELS // size**2))
    if not context.budget:
        count = max(count, _IMAGES_BEFORE_DETAIL)
    elif count < min(len(context.train), _LEAST_IMAGES):
        warn("--time is too short for one pass over the fewest images that will do, so this run takes longer.")
    strata = context.folds.strata if context.was_shown is None else context.folds.strata + 2 * context.was_shown
    rows = sample_by_class(strata, max(count, _LEAST_IMAGES), context.settings.seed, least_a_class=1)
    return _Plan(size, rows)


def _affordable_pixels(context: AnomalyContext) -> float:
    """Return how many pixels can still be read. Without a time limit, that does not depend on the machine."""
    if context.budget is None:
        return _QUICK_PIXELS
    branch = Branch(context.encoder, patch_stages(context.encoder, context.settings.cut))
    pace = FeatureExtractor(context.inference).seconds_per_image(branch, context.train)
    products = 2 * context.memory_size * sum(shape[0] for shape in branch.shapes)  # to compare one patch
    comparing = products / OPERATIONS_A_SECOND / context.inference.workers
    seconds_a_pixel = (
        _COST_IN_TILES * pace / branch.size**2 + comparing / patch_side(context.encoder, branch.stages[0]) ** 2
    )
    return max(0, broadcast(context.budget.left) - _HEAD_SECONDS - REPORT_SECONDS) / seconds_a_pixel


def _is_worth_trying(context: AnomalyContext, finer: _Plan, plan: _Plan, best: Scorer) -> bool:
    if not context.budget or context.settings.size or finer.size < 1.25 * plan.size:
        return False
    if len(_heads(context, plan)) < 2 or best.auroc is None or best.auroc >= _ROOM_TO_GAIN:
        return False
    return (len(finer.rows) + context.images_to_score) * finer.size**2 <= _affordable_pixels(context)


def _heads(context: AnomalyContext, plan: _Plan) -> tuple[str, ...]:
    is_defect = context.task.is_defect(context.train.images)[plan.rows]
    has_defects = len(np.unique(context.folds.groups[plan.rows][is_defect])) >= LEAST_DEFECTS
    head = context.pinned.get("head")
    return (head,) if head else ANOMALY_HEADS if has_defects else ("memory",)


def _fitted_at(context: AnomalyContext, plan: _Plan) -> list[tuple[Scorer, TiledBranch]]:
    settings, heads = context.settings, _heads(context, plan)
    stages = patch_stages(context.encoder, settings.cut)
    tiling = Tiling.planned(plan.size, float(np.median(context.train.aspects)), patch_side(context.encoder, stages[0]))
    encoder = _at_size(context, tiling.tile * tiling.stride)
    branch, train = TiledBranch(Branch(encoder, stages, "map"), tiling), context.train.subset(plan.rows)
    say("Reading {} at {}×{} px.".format(counted(len(train), "image"), *tiling.usual_frame))
    is_defect, folds = context.task.is_defect(train.images), context.folds.subset(plan.rows)
    scorers = fit_scorers(_bags(context, branch, train), is_defect, folds, heads, settings.seed, context.memory_size)
    return [(scorer, branch) for scorer in scorers]


def _at_size(context: AnomalyContext, size: int) -> Encoder:
    """Return the encoder for tiles of that size. One that has been trained cannot be opened again, and is copied."""
    if context.was_shown is None:
        return resized_encoder(context.encoder, context.settings, size)
    with seeded(0):
        return load_weights(Encoder(replace(context.encoder.spec, size=size)), context.encoder.net.state_dict())


def _bags(context: AnomalyContext, branch: TiledBranch, train: PixelStore) -> Bags:
    def patches(frame: Tensor) -> Tensor:
        return branch(frame)[0].cpu()

    def readable(result: tuple[object, Tensor] | str) -> Tensor:
        if isinstance(result, str):
            raise RegraftError(f"An image in {train.images.origin} changed during the run ({result}). Restore it.")
        advance(1)
        return result[1]

    counts = [math.prod(branch.grid(aspect)) for aspect in train.aspects]
    with progress("Extracting patches", len(train)) as advance:
        results = branch.each_frame(train.images, train.scale, context.inference, branch, patches)
        return Bags(map(readable, results), counts, branch.widths)


def _finished(
    context: AnomalyContext, plan: _Plan, branch: TiledBranch, best: Scorer
) -> tuple[AnomalyModel, Evaluation]:
    task, train, head = context.task, context.train, best.head
    # A typical normal image scores 0, and the normal ones spread by 1.
    normal = best.scores[~task.is_defect(train.images)[plan.rows]]
    centre, spread = float(np.median(normal)), float(normal.std()) + 1e-3 * (float(np.ptp(best.scores)) or 1.0)
    head.weight, head.bias = head.weight / spread, (head.bias - centre) / spread
    head.memory_weight = head.memory_weight / spread
    maps = [
        ((own - centre) / spread).reshape(branch.grid(aspect)).numpy()
        for own, aspect in zip(best.patch_scores, train.aspects[plan.rows], strict=True)
    ]
    network, rows, scores = AnomalyNetwork(branch, head), plan.rows, (best.scores - centre) / spread
    model = AnomalyModel(task, network, head=best.name, scale=train.scale, inference=context.inference)

    if len(extra := _extra_rows(context, plan, branch)):
        outputs = model.outputs(train.subset(extra))
        rows, scores, maps = np.append(rows, extra), np.append(scores, outputs["score"]), maps + outputs["map"]
    if len(rows) < len(train):
        warn(f"Only {len(rows):,} of the {len(train):,} images were used. A longer --time uses more of them.")
    if context.was_shown is not None:  # those would look more normal to it than new ones
        kept = np.flatnonzero(~context.was_shown[rows])
        rows, scores, maps = rows[kept], scores[kept], [maps[place] for place in kept]
    images, groups = train.images.subset(rows), context.folds.groups[rows]
    threshold = task.alarm.threshold(scores, task.is_defect(images), groups)
    network.threshold.fill_(threshold)
    model.operating_point = operating_point(threshold, scores, task.is_defect(images), groups)
    model.out_of_fold = [
        {"file": item.name, "truth": truth, "label": task.classes[score > threshold], "score": score}
        for item, truth, score in zip(images.items, images.class_names(), scores.tolist(), strict=True)
    ]
    outputs = {"score": scores, "map": maps, "defect": scores > threshold}
    metrics = task.held_out_metrics(images, outputs, groups, model.operating_point)
    return model, Evaluation(images, outputs, metrics)


def _extra_rows(context: AnomalyContext, plan: _Plan, branch: TiledBranch) -> np.ndarray:
    """Return images that were not learnt from, for a surer threshold: as many as the time allows, or as it needs."""
    groups, alarm = context.folds.groups, context.task.alarm
    unused = np.flatnonzero(~np.isin(groups, groups[plan.rows]))
    if len(unused) and context.budget:
        count = int(_affordable_pixels(context) / math.prod(branch.tiling.usual_frame)) - context.images_to_score
    else:
        sets_threshold = context.task.is_defect(context.train.images) == bool(alarm.recall)
        unused = unused[sets_threshold[unused]]
        count = scores_needed(alarm.false_alarms or 1 - (alarm.recall or 0)) - int(sets_threshold[plan.rows].sum())
    return np.sort(np.random.default_rng(context.settings.seed).permutation(unused)[: max(0, count)])
