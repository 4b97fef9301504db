"""Counting: how far counts are off, and the score from which a detection of each class is counted."""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy

from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.tasks.detection.average_precision import Detections

LEAST_THRESHOLD, USUAL_THRESHOLD = 0.1, 0.5
_THRESHOLDS = np.linspace(LEAST_THRESHOLD, 0.9, 81)
_SMOOTHING = 4  # steps between thresholds. The best among a few images' counts would otherwise be luck.
_BIAS_WEIGHT = 0.25  # of the error of the total. Without it, a hard class would do best by never being counted.
_PULL = 25.0  # towards the threshold of all classes together: a step of 0.2 must save one miscounted object


def counts_in(found: Detections, classes: Sequence[str]) -> np.ndarray:
    """Return the number of objects of each class in each image, as (images, classes). Crowds are not counted."""
    places, counts = {name: place for place, name in enumerate(classes)}, np.zeros((len(found), len(classes)), np.int64)
    for row, objects in enumerate(found):
        np.add.at(
            counts[row], [places[each.label] for each in objects if each.label in places and not each.is_crowd], 1
        )
    return counts


def true_counts(truth: SceneSet, classes: Sequence[str]) -> np.ndarray:
    return counts_in([scene.annotations for scene in truth.scenes], classes)


def usual_counts(train: SceneSet, classes: Sequence[str]) -> dict[str, float]:
    """Return each class's median count, which is the constant guess with the least mean error."""
    return dict(zip(classes, np.median(true_counts(train, classes), axis=0).tolist(), strict=True))


def excess(counts: np.ndarray, truth: SceneSet, classes: Sequence[str]) -> np.ndarray:
    """Return (..., images, classes) counts less the true ones. Beside a crowd, no count is known to be too high."""
    crowds = [[each._replace(is_crowd=False) for each in s.annotations if each.is_crowd] for s in truth.scenes]
    errors = counts - true_counts(truth, classes)
    return np.where(counts_in(crowds, classes) > 0, errors.clip(max=0), errors)


def counted_among(candidates: Sequence[Annotation], thresholds: Mapping[str, float]) -> list[Annotation]:
    return [each for each in candidates if each.score >= thresholds[each.label]]


def best_thresholds(truth: SceneSet, candidates: Detections, classes: Sequence[str]) -> dict[str, float]:
    """Return the thresholds that count these images best."""
    counts = np.zeros((len(_THRESHOLDS), len(truth), len(classes)), np.int32)
    for row, own in enumerate(candidates):
        for each in own:
            counts[: _THRESHOLDS.searchsorted(each.score, "right"), row, classes.index(each.label)] += 1
    errors = excess(counts, truth, classes)
    costs = np.abs(errors).sum(axis=1) + _BIAS_WEIGHT * np.abs(errors.sum(axis=1))
    costs = scipy.ndimage.gaussian_filter1d(costs, _SMOOTHING, axis=0, mode="nearest")
    shared = _THRESHOLDS[(costs.sum(axis=1) + _PULL * (_THRESHOLDS - USUAL_THRESHOLD) ** 2).argmin()]
    own_best = _THRESHOLDS[(costs + _PULL * (_THRESHOLDS[:, None] - shared) ** 2).argmin(axis=0)]
    return dict(zip(classes, own_best.round(2).tolist(), strict=True))


def counted_by_other_folds(
    truth: SceneSet, candidates: Detections, classes: Sequence[str], folds: np.ndarray
) -> tuple[Detections, np.ndarray]:
    """Return each image's counted objects, and the usual counts to guess for it, as the other folds would choose.

    Thresholds that were chosen on the images that they count would flatter the error.
    """
    objects, counts, guesses = list(candidates), true_counts(truth, classes), np.zeros((len(truth), len(classes)))
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold)
        thresholds = best_thresholds(truth.subset(others), [candidates[row] for row in others.tolist()], classes)
        for row in np.flatnonzero(folds == fold).tolist():
            objects[row] = counted_among(candidates[row], thresholds)
            guesses[row] = np.median(counts[others], axis=0) if len(others) else 0
    return objects, guesses
