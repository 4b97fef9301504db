"""How an anomaly model is fitted.

1. Choose the resolution, and a first batch of as many images as there is room for the patches of (`_plan`).
2. Fit the heads to that batch, and keep the best by its out-of-fold scores (`_candidates`, `heads.py`).
3. Score all other images as they stream by, and merge the normal ones into the memory (`_streamed`).
4. Set the threshold on scores from heads that have neither learnt from the image nor been chosen on it (`_concluded`).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.core.budget import Budget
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
from regraft.tasks.anomaly.entry import LEAST_DEFECTS
from regraft.tasks.anomaly.heads import Scorer, best_of, fit_scorers, nested_choices
from regraft.tasks.anomaly.kept_patches import KeptPatches, patches_to_keep
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.anomaly.network import AnomalyNetwork
from regraft.tasks.anomaly.report import anomaly_report
from regraft.tasks.anomaly.task import Anomaly
from regraft.tasks.fitted_model import THUMBNAIL_SIDE
from regraft.tasks.learner import OPERATIONS_A_SECOND, REPORT_SECONDS, Attempt, Fitted, Job, Kept, Learner, TrainingData
from regraft.tasks.patch_bags import MEMORY_SIZE, SAMPLED_PATCHES, Bags, Sample
from regraft.tasks.statistics.ranking import auroc
from regraft.tasks.task import Evaluation

_USUAL_SIZE = 448
_LEAST_SIZE = 224
_MOST_SIZE = 4096
_ZOOM = 2  # the most by which images are enlarged, and by which they are shrunk unless time is short
_FIRST_BATCH = 280  # images of the usual size, whose patches take 0.7 GB
_IMAGES_BEFORE_DETAIL = 40  # under --time, the resolution falls before fewer than these are used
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
    stages: Sequence[str] = ()  # that the head reads, if not the usual ones
    was_shown: np.ndarray | None = None  # for an encoder that has been trained, whether it saw each image
    kept: KeptPatches | None = None  # in an update, of the old images


class AnomalyResult(NamedTuple):
    model: AnomalyModel
    out_of_fold: Evaluation[ImageSet]
    attempts: list[Attempt]
    kept: Kept


class _Plan(NamedTuple):
    size: int  # the side of a square with a frame's area
    rows: np.ndarray  # of the first batch


class _Candidate(NamedTuple):
    scorer: Scorer
    branch: TiledBranch
    bags: Bags


class HeldOut(NamedTuple):
    """A training image, as a head scores it that knows nothing of it."""

    row: int
    score: float
    map: np.ndarray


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
        model, held_out, attempts, kept = fit_anomaly_model(context)
        return Fitted(model=model, held_out=held_out, report=partial(anomaly_report, model, attempts), kept=kept)


def fit_anomaly_model(context: AnomalyContext) -> AnomalyResult:
    original = typical_side(context.train.images)
    plan = _plan(context, original)
    candidates = _candidates(context, _branch_at(context, plan.size), plan.rows)
    finer = _Plan(min(original, _ZOOM * plan.size, _MOST_SIZE), plan.rows)
    if _is_worth_trying(context, finer, plan, candidates):
        candidates += _candidates(context, _branch_at(context, finer.size), plan.rows)
    result = _concluded(context, plan.rows, candidates)
    tiling = result.model.network.branch.tiling
    shrinking = original / math.sqrt(math.prod(tiling.usual_frame))
    if shrinking > 1.25 * _ZOOM and not context.settings.size:
        cure = "Give a longer --time, or none" if original < _ZOOM * _MOST_SIZE else "Cut the images into pieces"
        warn(
            f"The images are read {shrinking:.1f} times smaller than they are, so a defect of under "
            f"{shrinking * tiling.stride / 3:.0f} px may be missed. {cure}."
        )
    return result


def refit_anomaly_model(context: AnomalyContext, branch: TiledBranch) -> AnomalyResult:
    """Fit the heads again on a model's own branch. New images get as much of the first batch as old ones."""
    assert context.kept is not None
    at_hand = np.flatnonzero(context.kept.is_at_hand)
    strata = (context.folds.strata + 2 * np.isin(np.arange(len(context.train)), list(context.kept.bags)))[at_hand]
    room = _batch_size(math.prod(branch.tiling.usual_frame))
    rows = at_hand[sample_by_class(strata, room, context.settings.seed, least_a_class=1)]
    return _concluded(context, rows, _candidates(context, branch, rows))


def _concluded(context: AnomalyContext, rows: np.ndarray, candidates: list[_Candidate]) -> AnomalyResult:
    """Choose among the candidates of the first batch, add the other images, and set the threshold."""
    is_defect = context.task.is_defect(context.train.images)[rows]
    rivals = np.stack([each.scorer.scores for each in candidates])
    best = candidates[best_of(rivals, is_defect)]
    attempts = [
        Attempt(
            "{}, at {}×{} px".format(_DESCRIPTIONS[scorer.name], *branch.tiling.usual_frame),
            "kept" if scorer is best.scorer else "not clearly better",
            score=auroc(scorer.scores, is_defect),
        )
        for scorer, branch, _ in candidates
    ]
    held_out, optimism = [], context.kept.optimism if context.kept else np.zeros(len(context.train))
    for place, choice in enumerate(nested_choices(rivals, is_defect, context.folds.subset(rows))):
        chosen, row = candidates[choice], rows[place]
        held_out.append(_held_out(context, chosen, row, chosen.scorer.patch_scores[place] - optimism[row]))
        if chosen.branch is not best.branch:  # an update cannot make that choice again, so it needs the difference
            optimism[row] = best.scorer.scores[place] - chosen.scorer.scores[place]
    more, memory = _streamed(context, rows, best)
    head = best.scorer.head
    unscaled = memory._replace(patches=memory.patches / head.scales)
    kept = Kept([context.train], patches_to_keep(best.bags, rows, context.folds.strata, unscaled, optimism))
    model, evaluation = thresholded_model(context, AnomalyNetwork(best.branch, head), best.scorer.name, held_out + more)
    return AnomalyResult(model, evaluation, attempts, kept)


def _batch_size(pixels: int) -> int:
    """Return how many frames of that area there is room for the patches of."""
    return min(_FIRST_BATCH, max(_IMAGES_BEFORE_DETAIL, _FIRST_BATCH * _USUAL_SIZE**2 // pixels))


def _plan(context: AnomalyContext, original: int) -> _Plan:
    size = context.settings.size or min(_MOST_SIZE, max(min(_USUAL_SIZE, _ZOOM * original), original // _ZOOM))
    count = len(context.train)
    if context.budget:
        pixels, scored = _affordable_pixels(context, context.budget), context.images_to_score
        affordable = int(math.sqrt(pixels / (min(count, _IMAGES_BEFORE_DETAIL) + scored)))
        size = context.settings.size or min(size, max(_LEAST_SIZE, affordable))
        count = int(pixels / size**2) - scored
        if count < min(len(context.train), _LEAST_IMAGES):
            warn("--time is too short for one pass over the fewest images that will do, so this run takes longer.")
    count = min(count, _batch_size(size**2))
    strata = context.folds.strata if context.was_shown is None else context.folds.strata + 2 * context.was_shown
    return _Plan(size, sample_by_class(strata, max(count, _LEAST_IMAGES), context.settings.seed, least_a_class=1))


def _affordable_pixels(context: AnomalyContext, budget: Budget) -> float:
    """Return how many pixels can still be read."""
    branch = Branch(context.encoder, context.stages or patch_stages(context.encoder, context.settings.cut))
    pace = FeatureExtractor(context.inference).seconds_per_image(branch, context.train)
    products = 2 * context.memory_size * sum(shape[0] for shape in branch.shapes)  # to compare one patch
    comparing = products / OPERATIONS_A_SECOND / context.inference.workers
    seconds_a_pixel = (
        _COST_IN_TILES * pace / branch.size**2 + comparing / patch_side(context.encoder, branch.stages[0]) ** 2
    )
    return max(0, broadcast(budget.left) - _HEAD_SECONDS - REPORT_SECONDS) / seconds_a_pixel


def _is_worth_trying(context: AnomalyContext, finer: _Plan, plan: _Plan, candidates: list[_Candidate]) -> bool:
    if not context.budget or context.settings.size or finer.size < 1.25 * plan.size or len(candidates) < 2:
        return False
    is_defect = context.task.is_defect(context.train.images)[plan.rows]
    if any((auroc(each.scorer.scores, is_defect) or 0) >= _ROOM_TO_GAIN for each in candidates):
        return False
    pixels = (len(context.train) + context.images_to_score) * finer.size**2
    return pixels <= _affordable_pixels(context, context.budget)


def _branch_at(context: AnomalyContext, size: int) -> TiledBranch:
    stages = context.stages or patch_stages(context.encoder, context.settings.cut)
    tiling = Tiling.planned(size, float(np.median(context.train.aspects)), patch_side(context.encoder, stages[0]))
    return TiledBranch(Branch(_at_size(context, tiling.tile * tiling.stride), stages, "map"), tiling)


def _candidates(context: AnomalyContext, branch: TiledBranch, rows: np.ndarray) -> list[_Candidate]:
    settings, train, folds = context.settings, context.train.subset(rows), context.folds.subset(rows)
    is_defect = context.task.is_defect(train.images)
    heads = ["patches", "memory"] if len(np.unique(folds.groups[is_defect])) >= LEAST_DEFECTS else ["memory"]
    verb = "Comparing {}, old and new," if context.kept else "Reading {}"
    say("{} at {}×{} px.".format(verb.format(counted(len(train), "image")), *branch.tiling.usual_frame))
    with progress("Extracting patches", len(train)) as advance:
        counts = [math.prod(branch.grid(aspect)) for aspect in train.aspects]
        bags = Bags(_patches(context, branch, rows, advance), counts, branch.widths)
    heads = [context.pinned["head"]] if context.pinned.get("head") else heads
    scorers = fit_scorers(bags, is_defect, folds, heads, settings.seed, context.memory_size)
    return [_Candidate(scorer, branch, bags) for scorer in scorers]


def _at_size(context: AnomalyContext, size: int) -> Encoder:
    """Return the encoder for tiles of that size. One that has been trained cannot be opened again, and is copied."""
    if context.was_shown is None:
        return resized_encoder(context.encoder, context.settings, size)
    with seeded(0):
        return load_weights(Encoder(replace(context.encoder.spec, size=size)), context.encoder.net.state_dict())


def _patches(
    context: AnomalyContext, branch: TiledBranch, rows: np.ndarray, advance: Callable[[int], object]
) -> Iterator[Tensor]:
    kept = context.kept.bags if context.kept else {}
    images = context.train.images.subset(rows[~np.isin(rows, list(kept))])
    results = branch.each_frame(images, context.train.scale, context.inference, branch, branch)
    for row in rows.tolist():
        if row in kept:
            patches = torch.tensor(kept[row])
        elif isinstance(result := next(results), str):
            name = context.train.images.items[row].name
            raise RegraftError(f"{name} cannot be read ({result}). Restore or remove it.")
        else:
            patches = result[1][0]
        advance(1)
        yield patches.float().cpu()


def _held_out(context: AnomalyContext, candidate: _Candidate, row: int, patch_scores: Tensor) -> HeldOut:
    grid = candidate.branch.grid(context.train.aspects[row])
    return HeldOut(row, float(candidate.scorer.head.pooled(patch_scores)), patch_scores.reshape(grid).numpy())


def _streamed(context: AnomalyContext, first: np.ndarray, best: _Candidate) -> tuple[list[HeldOut], Sample]:
    """Merge the normal images that the first batch lacks into the head's memory, a few at a time.

    Each image is first scored by the memory so far, less its own group. Return those scores, except in the groups
    that the head was fitted to, and the memory.
    """
    (scorer, branch, _), train, groups, seed = best, context.train, context.folds.groups, context.settings.seed
    is_defect, is_new = context.task.is_defect(train.images), ~np.isin(groups, groups[first])
    head, memory = scorer.head, scorer.memory._replace(owners=first[scorer.memory.owners])
    is_remembered = ~is_defect & (has_memory := not head.pools_all)
    is_streamed = is_new | is_remembered
    if kept := context.kept:
        is_streamed &= kept.is_at_hand
        if has_memory and (is_normal := is_remembered[kept.memory.owners]).any():
            old = kept.memory.subset(is_normal)
            memory = memory.joined(old._replace(patches=old.patches * head.scales)).coreset(seed, context.memory_size)
            head.memory = memory.patches
    rows = np.random.default_rng(seed).permutation(np.setdiff1d(np.flatnonzero(is_streamed), first))
    if len(rows) and context.budget:
        affordable = _affordable_pixels(context, context.budget) / math.prod(branch.tiling.usual_frame)
        if len(rows) > (count := max(0, int(affordable) - context.images_to_score)):
            rows, used = rows[:count], len(first) + count
            warn(f"--time allows only {used:,} of the {len(train):,} images. Give a longer one, or none, to use all.")
    if not len(rows):
        return [], memory

    say(f"Reading {counted(len(rows), 'further image')}.")
    held_out, step = [], max(1, SAMPLED_PATCHES // (branch.tiling.rows * branch.tiling.columns))
    with progress("Adding to the memory", len(rows)) as advance:
        for number, some in enumerate(np.split(rows, range(step, len(rows), step)), 1):
            images = dict(zip(some.tolist(), list(_patches(context, branch, some, advance)), strict=True))
            for row in some[is_new[some]].tolist():
                if has_memory:
                    head.memory = memory.patches[groups[memory.owners] != groups[row]]
                held_out.append(_held_out(context, best, row, head(images[row][None])[1][0]))
            if len(normal := some[is_remembered[some]]):
                memory = memory.with_images([images.pop(row) * head.scales for row in normal], normal)
                memory = memory.coreset(seed + number, context.memory_size)
            if has_memory:
                head.memory = memory.patches
    return held_out, memory


def thresholded_model(
    context: AnomalyContext, network: AnomalyNetwork, head: str, held_out: list[HeldOut]
) -> tuple[AnomalyModel, Evaluation]:
    """Return the model with its threshold set, and its outputs and metrics on the held-out images."""
    task, train = context.task, context.train
    model = AnomalyModel(task, network, head=head, scale=train.scale, inference=context.inference)
    if context.was_shown is not None:  # those would look more normal to it than new ones
        held_out = [each for each in held_out if not context.was_shown[each.row]]
    held_out = sorted(held_out, key=lambda each: each.row)
    rows, scores = np.array([each.row for each in held_out]), np.array([each.score for each in held_out])
    images, groups = train.images.subset(rows), context.folds.groups[rows]
    threshold = task.alarm.threshold(scores, task.is_defect(images), groups)
    network.threshold.fill_(threshold)
    model.operating_point = operating_point(threshold, scores, task.is_defect(images), groups)
    model.out_of_fold = [
        {"file": item.name, "truth": truth, "label": task.classes[score > threshold], "score": score}
        for item, truth, score in zip(images.items, images.class_names(), scores.tolist(), strict=True)
    ]
    outputs = {"score": scores, "map": [each.map for each in held_out], "defect": scores > threshold}
    metrics = task.held_out_metrics(images, outputs, groups, model.operating_point)
    return model, Evaluation(images, outputs, metrics)
