"""The report of `fit`, for a detector."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from regraft.base.text import counted, percent
from regraft.data.annotations import SceneSet
from regraft.data.reader import Decoded, read_all
from regraft.models.detector import Detector
from regraft.report.figures import Line, line_chart, picture
from regraft.report.measures import curves
from regraft.report.page import Section, Table, left_out, write_page
from regraft.tasks.average_precision import FIGURES, Scored
from regraft.tasks.drawing import SURE, drawn
from regraft.train.loop import History

_SHOWN_IMAGES, _PICTURE_SIDE, _LISTED_CLASSES = 8, 640, 1000


def write_detect_page(
    path: Path, train: SceneSet, detector: Detector, scored: Scored | None, history: History, warnings: Sequence[str]
) -> None:
    """`scored` are the test images if there are any, and else the held-out ones."""
    kind, sections = "test" if detector.test else "held-out", []
    answer = "The precision of this detector is unknown, as no image was held out."
    if scored:
        scores = scored.scores
        masks = "" if scores.mask_ap is None else f" and a mask AP of {scores.mask_ap:.1%}"
        images = counted(scores.images, f"{kind} image")
        answer = f"This detector reaches a box AP of {scores.box_ap:.1%}{masks} on {images}."
        sections += [_classes(scored), _precision(scored), _beside_truth(detector, scored, kind)]
    sections.append(Section("Training", "The model is that of the last step.", curves([("", None, history)])))
    sections += [_facts(train, detector, history), *left_out(train.images.skipped)]
    write_page(path, f"regraft fit: {train.images.origin}", answer, sections, warnings)


def _classes(scored: Scored) -> Section:
    scores = scored.scores
    figures = [name for name in FIGURES if getattr(scores, name) is not None]
    objects = sum(own["objects"] for own in scores.per_class.values())
    worst_first = sorted(scores.per_class.items(), key=lambda item: item[1]["box_ap"])[:_LISTED_CLASSES]
    rows = [("All classes", objects, *(percent(getattr(scores, name)) for name in figures))]
    rows += [(name, own["objects"], *(percent(own[figure]) for figure in figures)) for name, own in worst_first]
    reading = (
        "Worst first. AP50 counts a detection that overlaps its object by half, AP75 by three quarters, "
        "and AP averages over overlaps from 0.5 to 0.95."
    )
    header = ("Class", "Objects", *(name.replace("_ap", " AP").capitalize().replace("ap", "AP") for name in figures))
    return Section("Classes", reading, table=Table(header, rows))


def _precision(scored: Scored) -> Section:
    lines = [Line(kind, range(101), values.tolist()) for kind, values in scored.precisions.items()]
    reading = "The share of detections that are right, as more of the objects are found. The area below is AP50."
    return Section("Precision and recall", reading, [line_chart("", lines, "objects found, %", "", True, (0, 1))])


def _beside_truth(detector: Detector, scored: Scored, kind: str) -> Section:
    truth, pictures = scored.truth, []
    rows = np.unique(np.linspace(0, len(truth) - 1, _SHOWN_IMAGES).round().astype(int))
    images = truth.images.subset(rows).items
    decoded = read_all(images, _PICTURE_SIDE, detector._scale, keep_aspect=True)
    for row, item, image in zip(rows, images, decoded, strict=True):
        if isinstance(image, Decoded):
            for title, things in (("Annotated", truth.scenes[row].targets), ("Predicted", scored.found[row])):
                pixels, aspect = drawn(image, things, detector.classes), image.size[0] / image.size[1]
                pictures.append(picture(pixels, title, Path(item.name).name, aspect=aspect, side=_PICTURE_SIDE))
    reading = (
        f"Evenly spaced {kind} images, with the detections that score at least {SURE:.0%}. A class has one colour."
    )
    return Section("Predictions beside the truth", reading, pictures=pictures, in_pairs=True)


def _facts(train: SceneSet, detector: Detector, history: History) -> Section:
    design, objects = detector._design, sum(len(scene.targets) for scene in train.scenes)
    terms = [
        ("Head", f"{design.head}, on a pyramid {design.pyramid_width} wide over {', '.join(design.stages)}"),
        ("Frozen through", detector.cut),
        ("Images", f"up to {design.size} px, with anchors from {design.anchor_sizes[0][0]:.0f} px"),
        (
            "Data",
            f"{counted(objects, 'object')} in {counted(len(train), 'image')}, for {counted(len(history), 'epoch')}",
        ),
    ]
    terms += [(name, str(own)) for name, own in (("Held out", detector.validation), ("Test", detector.test)) if own]
    return Section("The model", "Test images steer no choice. run.json holds every setting.", terms=terms)
