"""The metrics of a detector: average precision, from pycocotools."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from regraft.core.errors import some
from regraft.core.progress import say, warn
from regraft.core.text import counted
from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.tasks.detection.design import USUAL_DETECTIONS
from regraft.tasks.detection.entry import classes_in
from regraft.tasks.task import Figure, TaskScores, parts_of_mean

Detections = Sequence[Sequence[Annotation]]  # the objects that were found in each image

_OVERLAPS = {"ap": slice(None), "ap50": slice(0, 1), "ap75": slice(5, 6)}  # among the IoUs 0.5, 0.55, …, 0.95
FIGURES = [f"{kind}_{name}" for kind in ("box", "mask") for name in _OVERLAPS]


@dataclass(frozen=True)
class DetectionScores(TaskScores):
    """A detector's average precisions, from 0 to 1.

    Those of masks are None unless both the model and the annotations have masks.
    """

    box_ap: float
    box_ap50: float
    box_ap75: float
    mask_ap: float | None
    mask_ap50: float | None
    mask_ap75: float | None
    per_class: dict[str, dict[str, Any]]  # the number of objects, and the same six figures
    unknown_classes: tuple[str, ...] = ()  # their objects count as missed
    skipped: tuple[dict[str, str], ...] = ()  # the file and the reason of each

    def __str__(self) -> str:
        return self.figures()[0][1]

    def all_figures(self) -> list[Figure]:
        masks = "" if self.mask_ap is None else f", mask AP {self.mask_ap:.1%} (AP50 {self.mask_ap50:.1%})"
        text = f"box AP {self.box_ap:.1%} (AP50 {self.box_ap50:.1%}){masks}, on {counted(self.images, 'image')}"
        return [Figure("average precision", text, parts_of_mean(self.per_class, "objects"))]

    def summary(self, split: str = "") -> list[str]:
        return [f"{split.capitalize()}: {self}"] if split and not self.lacking() else super().summary(split)

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        figures = [name for name in FIGURES if getattr(self, name) is not None]
        overall = vars(self) | {"objects": sum(own["objects"] for own in self.per_class.values())}
        return ("class", "objects", *figures), [
            (name, *self.cells(name, own, *figures, size="objects"))
            for name, own in [("all classes", overall), *self.per_class.items()]
        ]


def score(truth: SceneSet, found: Detections, known: Sequence[str], has_masks: bool) -> DetectionScores:
    """Score the detections of a model that has the `known` classes. Classes without objects are left out."""
    classes = classes_in(truth)
    if truth.most_objects > USUAL_DETECTIONS:
        say(f"An image holds {truth.most_objects} objects, so that many detections are scored, not {USUAL_DETECTIONS}.")
    if unknown := tuple(name for name in classes if name not in known):
        warn(f"The model does not know the classes {some(unknown)}. Their objects count as missed.")
    counts = Counter(each.label for scene in truth.scenes for each in scene.targets)
    per_class = {name: {"objects": counts[name]} | dict.fromkeys(FIGURES) for name in classes}
    overall: dict[str, Any] = dict.fromkeys(FIGURES)
    for kind in ("box", "mask") if has_masks and truth.has_masks else ("box",):
        table = precisions(truth, found, kind)
        for figure, overlaps in _OVERLAPS.items():
            overall[f"{kind}_{figure}"] = float(table[overlaps].mean())
            for name, value in zip(classes, table[overlaps].mean(axis=(0, 1)).tolist(), strict=True):
                per_class[name][f"{kind}_{figure}"] = value
    skipped = tuple(skip._asdict() for skip in truth.images.skipped)
    return DetectionScores(len(truth), **overall, per_class=per_class, unknown_classes=unknown, skipped=skipped)


def precisions(truth: SceneSet, found: Detections, kind: str) -> np.ndarray:
    """Return the precision of each `box` or `mask` as (10 overlaps, 101 recalls, classes)."""
    classes = classes_in(truth)
    with redirect_stdout(io.StringIO()):
        annotated = _as_coco(truth, [scene.annotations for scene in truth.scenes], classes)
        scorer = COCOeval(annotated, _as_coco(truth, found, classes), "bbox" if kind == "box" else "segm")
        scorer.params.maxDets = [max(USUAL_DETECTIONS, truth.most_objects)]
        scorer.params.areaRng, scorer.params.areaRngLbl = [[0, np.inf]], ["all"]
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval["precision"][..., 0, 0]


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
