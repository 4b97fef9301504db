"""Where a detector and the labels disagree most: objects that probably lack a box, and those that it has missed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.tasks.detection.average_precision import Detections

_ELSEWHERE, _SAME_OBJECT = 0.25, 0.5  # IoUs


class Mistake(NamedTuple):
    row: int  # of the image
    object: Annotation
    score: float  # that the model gave it


def omissions(truth: SceneSet, objects: Detections) -> list[Mistake]:
    """Return the counted objects that no box or crowd of any class marks, the surest first."""
    unmarked = [
        Mistake(row, each, each.score)
        for row, (scene, own) in enumerate(zip(truth.scenes, objects, strict=True))
        for each, ious in zip(own, _ious(own, scene.annotations), strict=True)
        if ious.max(initial=0) < _ELSEWHERE
    ]
    return sorted(unmarked, key=lambda each: -each.score)


def misses(truth: SceneSet, objects: Detections, candidates: Detections) -> list[Mistake]:
    """Return the labelled objects that were not counted. Those with the lowest score come first, then the largest."""
    missed = []
    for row, scene in enumerate(truth.scenes):
        counted, scores = (_best_scores(scene.targets, found[row]) for found in (objects, candidates))
        missed += [Mistake(row, scene.targets[n], float(scores[n])) for n in np.flatnonzero(counted == 0)]
    return sorted(missed, key=lambda each: (round(each.score, 1), -each.object.box[2] * each.object.box[3]))


def _best_scores(targets: Sequence[Annotation], found: Sequence[Annotation]) -> np.ndarray:
    is_alike = np.array([each.label for each in found], object)[:, None] == np.array([t.label for t in targets], object)
    scores = np.array([each.score for each in found])[:, None]
    return (scores * (is_alike & (_ious(found, targets) >= _SAME_OBJECT))).max(axis=0, initial=0)


def _ious(found: Sequence[Annotation], annotations: Sequence[Annotation]) -> np.ndarray:
    """Return (found, annotations). With a crowd, it is the share of the found box that lies in the crowd's."""
    first, second = (np.array([each.box for each in own], float).reshape(-1, 4) for own in (found, annotations))
    ious = coco_mask.iou(first, second, [each.is_crowd for each in annotations])
    return np.reshape(ious, (len(found), len(annotations)))
