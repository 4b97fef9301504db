"""Average precision. pycocotools matches detections with objects, and any part of the images can then be scored."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.tasks.detection.entry import USUAL_DETECTIONS, classes_in

Detections = Sequence[Sequence[Annotation]]  # the objects that were found in each image
_RECALLS = np.linspace(0, 1, 101)


class Matches(NamedTuple):
    """One class's detections, the surest first."""

    images: np.ndarray  # the row of each one's image
    is_right: np.ndarray  # (10 overlaps, detections)
    is_wrong: np.ndarray  # one on a crowd is neither
    objects: np.ndarray  # how many each image holds

    def precisions(self, is_scored: np.ndarray) -> np.ndarray:
        """Return COCO's (10 overlaps, 101 recalls) precisions on some of the images, or NaN if they hold no object."""
        if not (objects := self.objects[is_scored].sum()):
            return np.full((len(self.is_right), len(_RECALLS)), np.nan)
        right, wrong = (each[:, is_scored[self.images]].cumsum(axis=1) for each in (self.is_right, self.is_wrong))
        precisions = np.pad(right / np.maximum(1, right + wrong), [(0, 0), (0, 1)])  # 0 at a recall never reached
        best_beyond = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
        return np.stack(
            [best[(own / objects).searchsorted(_RECALLS)] for best, own in zip(best_beyond, right, strict=True)]
        )


def matches(truth: SceneSet, found: Detections, kind: str) -> list[Matches]:
    """Return how each `box` or `mask` matches the truth, for each class that has objects."""
    classes = classes_in(truth)
    with redirect_stdout(io.StringIO()):
        annotated = _as_coco(truth, [scene.annotations for scene in truth.scenes], classes)
        scorer = COCOeval(annotated, _as_coco(truth, found, classes), "bbox" if kind == "box" else "segm")
        scorer.params.maxDets = [max(USUAL_DETECTIONS, truth.most_objects)]
        scorer.params.areaRng, scorer.params.areaRngLbl = [[0, np.inf]], ["all"]
        scorer.evaluate()
    by_class = []
    for start in range(0, len(scorer.evalImgs), len(truth)):
        images = [each for each in scorer.evalImgs[start : start + len(truth)] if each]
        joined = {
            key: np.concatenate([each[key] for each in images], axis=-1)
            for key in ("dtScores", "dtMatches", "dtIgnore")
        }
        order, objects = np.argsort(-joined["dtScores"], kind="stable"), np.zeros(len(truth), np.int64)
        objects[[each["image_id"] for each in images]] = [(each["gtIgnore"] == 0).sum() for each in images]
        rows = np.repeat([each["image_id"] for each in images], [len(each["dtScores"]) for each in images])
        is_matched, is_judged = joined["dtMatches"][:, order] > 0, joined["dtIgnore"][:, order] == 0
        by_class.append(Matches(rows[order], is_matched & is_judged, ~is_matched & is_judged, objects))
    return by_class


def precisions(by_class: Sequence[Matches], is_scored: np.ndarray) -> np.ndarray:
    """Return (10 overlaps, 101 recalls, classes)."""
    return np.stack([each.precisions(is_scored) for each in by_class], axis=2)


def _as_coco(truth: SceneSet, objects: Detections, classes: Sequence[str]) -> COCO:
    numbers = {name: number for number, name in enumerate(classes)}
    listed = [(row, each) for row, own in enumerate(objects) for each in own if each.label in numbers]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": row, "width": s.size[0], "height": s.size[1]} for row, s in enumerate(truth.scenes)],
        "categories": [{"id": number} for number in numbers.values()],
        "annotations": [
            {
                "id": number,
                "image_id": row,
                "category_id": numbers[each.label],
                "bbox": list(each.box),
                "segmentation": each.mask,
                "area": each.box[2] * each.box[3],
                "iscrowd": int(each.is_crowd),
                "score": each.score,
            }
            # From 1, because the scorer takes a match with object 0 for no match.
            for number, (row, each) in enumerate(listed, start=1)
        ],
    }
    coco.createIndex()
    return coco
