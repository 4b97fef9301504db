"""Average precision, from pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from regraft.base.errors import some
from regraft.base.progress import say, warn
from regraft.base.text import counted, natural_order
from regraft.data.annotations import Annotation, SceneSet
from regraft.networks.detector_design import USUAL_DETECTIONS

_OVERLAPS = {"ap": slice(None), "ap50": slice(0, 1), "ap75": slice(5, 6)}  # among 0.5, 0.55, …, 0.95
FIGURES = [f"{kind}_{name}" for kind in ("box", "mask") for name in _OVERLAPS]


@dataclass(frozen=True)
class DetectionScores:
    """Each runs from 0 to 1. Those of masks are None unless both the model and the annotations have masks."""

    images: int
    box_ap: float
    box_ap50: float
    box_ap75: float
    mask_ap: float | None
    mask_ap50: float | None
    mask_ap75: float | None
    per_class: dict[str, dict[str, Any]]  # objects, and the same six figures
    unknown_classes: tuple[str, ...] = ()  # their objects count as missed
    skipped: tuple[dict[str, str], ...] = ()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DetectionScores":
        tuples: dict[str, Any] = {name: tuple(stored[name]) for name in ("unknown_classes", "skipped")}
        return cls(**stored | tuples)

    def __str__(self) -> str:
        masks = "" if self.mask_ap is None else f", mask AP {self.mask_ap:.1%} (AP50 {self.mask_ap50:.1%})"
        return f"box AP {self.box_ap:.1%} (AP50 {self.box_ap50:.1%}){masks}, on {counted(self.images, 'image')}"


class Scored(NamedTuple):
    truth: SceneSet
    found: Sequence[Sequence[Annotation]]
    scores: DetectionScores
    precisions: dict[str, np.ndarray]  # for boxes and masks: the classes' mean at 101 recalls, at an overlap of 0.5


def classes_in(scenes: SceneSet) -> tuple[str, ...]:
    return tuple(sorted({thing.label for scene in scenes.scenes for thing in scene.targets}, key=natural_order))


def score(truth: SceneSet, found: Sequence[Sequence[Annotation]], known: Sequence[str], has_masks: bool) -> Scored:
    """`truth` holds at least one object. Classes without any have no AP, and are left out."""
    classes, most = classes_in(truth), max(USUAL_DETECTIONS, truth.most_objects)
    if most > USUAL_DETECTIONS:
        say(f"An image holds {most} objects, so that many detections are scored, not {USUAL_DETECTIONS}.")
    if unknown := tuple(name for name in classes if name not in known):
        warn(f"The model does not know the classes {some(unknown)}. Their objects count as missed.")
    labels = [thing.label for scene in truth.scenes for thing in scene.targets]
    counts = dict(zip(*np.unique(np.array(labels, object), return_counts=True), strict=True))
    per_class = {name: {"objects": int(counts[name])} | dict.fromkeys(FIGURES) for name in classes}
    overall: dict[str, Any] = dict.fromkeys(FIGURES)
    precisions = {}
    for kind in ("box", "mask") if has_masks and truth.has_masks else ("box",):
        table = _precisions(truth, found, classes, kind, most)  # (overlaps, recalls, classes)
        precisions[kind] = table[0].mean(axis=1)
        for figure, overlaps in _OVERLAPS.items():
            overall[f"{kind}_{figure}"] = float(table[overlaps].mean())
            for name, value in zip(classes, table[overlaps].mean(axis=(0, 1)).tolist(), strict=True):
                per_class[name][f"{kind}_{figure}"] = value
    skipped = tuple(skip._asdict() for skip in truth.images.skipped)
    scores = DetectionScores(len(truth), **overall, per_class=per_class, unknown_classes=unknown, skipped=skipped)
    return Scored(truth, found, scores, precisions)


def _precisions(
    truth: SceneSet, found: Sequence[Sequence[Annotation]], classes: Sequence[str], kind: str, most: int
) -> np.ndarray:
    with redirect_stdout(io.StringIO()):
        sides = (_as_coco(truth, things, classes) for things in ([scene.annotations for scene in truth.scenes], found))
        scorer = COCOeval(*sides, "bbox" if kind == "box" else "segm")
        scorer.params.maxDets, scorer.params.areaRng, scorer.params.areaRngLbl = [most], [[0, np.inf]], ["all"]
        scorer.evaluate()
        scorer.accumulate()
    return scorer.eval["precision"][..., 0, 0]


def _as_coco(truth: SceneSet, things: Sequence[Sequence[Annotation]], classes: Sequence[str]) -> COCO:
    """Objects are numbered from 1: the scorer takes a match with object 0 for no match."""
    numbers, coco = {name: number for number, name in enumerate(classes)}, COCO()
    listed = [(row, thing) for row, own in enumerate(things) for thing in own if thing.label in numbers]
    coco.dataset = {
        "images": [{"id": row, "width": s.size[0], "height": s.size[1]} for row, s in enumerate(truth.scenes)],
        "categories": [{"id": number} for number in numbers.values()],
        "annotations": [
            {
                "id": number,
                "image_id": row,
                "category_id": numbers[thing.label],
                "bbox": list(thing.box),
                "segmentation": thing.mask,
                "area": thing.box[2] * thing.box[3],
                "iscrowd": int(thing.is_crowd),
                "score": thing.score,
            }
            for number, (row, thing) in enumerate(listed, start=1)
        ],
    }
    coco.createIndex()
    return coco
