"""The report of `fit`, for a detector."""

from pathlib import Path

import numpy as np

from regraft.core.text import counted, percent
from regraft.data.images.reader import Decoded, read_all
from regraft.data.objects.annotations import SceneSet
from regraft.report.figures import Line, line_chart, picture
from regraft.report.measures import curves
from regraft.report.page import Report, Section, Table
from regraft.tasks.detection.average_precision import FIGURES, Detections, DetectionScores, precisions
from regraft.tasks.detection.drawing import LEAST_SCORE, drawn
from regraft.tasks.detection.model import Detector
from regraft.tasks.task import Evaluation
from regraft.train.loop import History

_SHOWN_IMAGES = 8
_PICTURE_SIDE = 640
_LISTED_CLASSES = 1000


def detector_report(
    model: Detector, train: SceneSet, history: History, evaluation: Evaluation[SceneSet] | None
) -> Report:
    kind, scores, sections = "test" if model.test else "held-out", model.test or model.validation, []
    answer = "The precision of this detector is unknown, as no image was held out."
    if evaluation and scores:
        masks = "" if scores.mask_ap is None else f" and of {scores.mask_ap:.1%} for outlines"
        images = counted(scores.images, f"{kind} image")
        answer = f"This detector has an average precision (AP) of {scores.box_ap:.1%} for boxes{masks}, on {images}."
        truth, found = evaluation.labelled, evaluation.outputs["objects"]
        sections += [] if scores.lacking() else [_classes(scores), _precision(scores, truth, found)]
        sections.append(_beside_truth(model, truth, found, kind))
    reading = "The loss measures the mistakes during training, and should fall. The model is that of the last step."
    sections.append(Section("Training", reading, curves([("", None, history)])))
    return Report(answer, [*sections, _the_model(model, train, len(history))])


def _classes(scores: DetectionScores) -> Section:
    figures = [name for name in FIGURES if getattr(scores, name) is not None]
    objects = sum(own["objects"] for own in scores.per_class.values())
    worst_first = sorted(scores.per_class.items(), key=lambda item: item[1]["box_ap"])[:_LISTED_CLASSES]
    rows = [("All classes", objects, *(percent(getattr(scores, name)) for name in figures))]
    rows += [(name, *scores.cells(name, own, *figures, size="objects")) for name, own in worst_first]
    reading = (
        "The weakest class comes first. At 100%, every object is found and nothing else is. "
        "AP50 counts a detection that overlaps its object by half, AP75 by three quarters, "
        "and AP averages over overlaps from 0.5 to 0.95."
    )
    header = ("Class", "Objects", *(name.replace("_ap", " AP").capitalize().replace("ap", "AP") for name in figures))
    return Section("Classes", reading, table=Table(header, rows))


def _precision(scores: DetectionScores, truth: SceneSet, found: Detections) -> Section:
    kinds = ("box",) if scores.mask_ap is None else ("box", "mask")
    lines = [Line(kind, range(101), precisions(truth, found, kind)[0].mean(axis=1).tolist()) for kind in kinds]
    reading = "The share of detections that are right, as more of the objects are found. The area below is AP50."
    return Section("Precision and recall", reading, [line_chart("", lines, "objects found, %", "", True, (0, 1))])


def _beside_truth(model: Detector, truth: SceneSet, found: Detections, kind: str) -> Section:
    rows = np.unique(np.linspace(0, len(truth) - 1, _SHOWN_IMAGES).round().astype(int))
    items, pictures = truth.images.subset(rows).items, []
    for row, item, image in zip(
        rows, items, read_all(items, _PICTURE_SIDE, model.scale, keep_aspect=True), strict=True
    ):
        if isinstance(image, Decoded):
            for title, objects in (("Annotated", truth.scenes[row].targets), ("Predicted", found[row])):
                pixels, aspect = drawn(image, objects, model.classes), image.size[0] / image.size[1]
                pictures.append(picture(pixels, title, Path(item.name).name, aspect=aspect, side=_PICTURE_SIDE))
    reading = f"Some {kind} images, with the detections that score at least {LEAST_SCORE:.0%}. A class has one colour."
    return Section("Predictions beside the truth", reading, pictures=pictures, in_pairs=True)


def _the_model(model: Detector, train: SceneSet, epochs: int) -> Section:
    design = model.design
    objects = counted(sum(len(scene.targets) for scene in train.scenes), "object")
    terms = [
        (
            "What it is",
            f"{design.head}, on a feature pyramid {design.pyramid_width} wide over {', '.join(design.stages)}",
        ),
        ("Left as pretrained", f"the layers up to {model.cut}"),
        ("Images", f"up to {design.size} px, with anchor boxes from {design.anchor_sizes[0][0]:.0f} px"),
        ("Learnt from", f"{objects} in {counted(len(train), 'image')}, for {counted(epochs, 'epoch')}"),
    ]
    terms += [(name, str(own)) for name, own in (("Held out", model.validation), ("Test", model.test)) if own]
    return Section("The model", "Test images steer no choice. run.json holds every setting.", terms=terms)
