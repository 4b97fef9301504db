"""The report of `fit`, for a detector."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from regraft.core.errors import some
from regraft.core.text import counted, percent
from regraft.data.images.reader import Decoded, read_all
from regraft.data.objects.annotations import SceneSet
from regraft.report.figures import Line, Picture, line_chart, picture
from regraft.report.measures import curves
from regraft.report.page import Report, Section, Table
from regraft.tasks.detection.average_precision import matches, precisions
from regraft.tasks.detection.drawing import drawn
from regraft.tasks.detection.mistakes import Mistake, misses, omissions
from regraft.tasks.detection.model import Detector
from regraft.tasks.detection.scores import FIGURES, DetectionScores
from regraft.tasks.drawing import colour_of
from regraft.tasks.task import Evaluation
from regraft.train.loop import History

_SHOWN_IMAGES, _SHOWN_OBJECTS = 4, 12
_PICTURE_SIDE, _CLOSE_UP_SIDE, _MOST_SIDE = 640, 192, 2048
_LISTED_CLASSES = 1000
_MANY_OMISSIONS = 0.1  # of the labelled objects


def detector_report(
    model: Detector,
    train: SceneSet,
    history: History,
    held_out: Evaluation[SceneSet] | None,
    evaluation: Evaluation[SceneSet] | None,
) -> Report:
    reading = "The loss measures the mistakes during training, and should fall. The model is that of the last step."
    last = [Section("Training", reading, curves([("", None, history)])), _the_model(model, train, len(history))]
    kind, scores = "test" if model.test else "held-out", model.test or model.validation
    if not (evaluation and scores):
        answer = "How well this detector finds objects is unknown, as no image was held out."
        return Report(answer, last, next_step="Label 20 images or more, and fit again.")

    truth, outputs = evaluation.labelled, evaluation.outputs
    missed, objects = misses(truth, outputs["objects"], outputs["candidates"]), _objects_in(truth)
    checked = held_out or evaluation  # the training labels are the ones whose mending improves the model
    unmarked = omissions(checked.labelled, checked.outputs["objects"])
    sections = [] if scores.lacking() else [_classes(model, scores), _precision(scores, evaluation)]
    sections += _close_ups(
        model,
        checked.labelled,
        unmarked,
        "Probable omissions",
        f"The model counts {counted(len(unmarked), 'object')} where these {'training' if held_out else kind} images "
        "have no box. The surest come first. Add a box to each real one: without it, the model learns to pass over "
        "such objects, and its figures look worse than they are.",
    )
    reading = (
        f"{len(missed):,} of the {counted(objects, 'object')} in the {kind} images were not counted, or not as their "
        "class. Check these labels, and label more like them."
    )
    sections += _close_ups(model, truth, missed, "Worst misses", reading)
    sections += [_beside_truth(model, evaluation, kind), *last]
    if scores.lacking():
        return Report("", sections, next_step=f"Label {scores.lacking()}, and fit again.")

    weakest = min(scores.per_class, key=lambda name: scores.per_class[name]["box_ap50"])
    lost = sum(each.object.label == weakest for each in missed)
    certainty = f"Measured on {counted(scores.images, f'{kind} image')}."
    if scores.count_error_interval:
        certainty += " On new images like them, expect counts to be off by {:.1f} to {:.1f}.".format(
            *scores.count_error_interval
        )
    has_omissions = len(unmarked) > _MANY_OMISSIONS * _objects_in(checked.labelled)
    return Report(
        f"This detector finds {1 - len(missed) / objects:.0%} of the objects. Its counts are off by "
        f"{scores.count_error:.1f} objects an image, where always guessing the usual count is off by "
        f"{scores.constant_count_error:.1f}.",
        sections,
        certainty=certainty,
        weakness=f"It does worst on '{weakest}', missing {lost:,} of {scores.per_class[weakest]['objects']:,}.",
        next_step="Look at the probable omissions below, add the boxes that are missing, and fit again."
        if has_omissions
        else f"Label more images that show '{weakest}', and fit again.",
    )


def _objects_in(scenes: SceneSet) -> int:
    return sum(len(scene.targets) for scene in scenes.scenes)


def _classes(model: Detector, scores: DetectionScores) -> Section:
    _, (overall, *rows) = scores.table()
    worst_first = sorted(rows, key=lambda row: scores.per_class[str(row[0])]["box_ap"])[:_LISTED_CLASSES]
    listed = [(*row, percent(model.thresholds.get(str(row[0])))) for row in worst_first]
    reading = (
        "The weakest class comes first. At an average precision (AP) of 100%, every object is found and nothing else "
        "is. AP50 accepts a detection that overlaps its object by half, AP75 by three quarters, and AP averages over "
        "overlaps from 0.5 to 0.95. The count's error is in objects an image, as is that of always guessing the usual "
        "count. A detection is counted if its score reaches the threshold."
    )
    if scores.unscored_classes:
        reading += f" These images hold no {some(scores.unscored_classes, 20)} to score."
    figures = [
        name.replace("_ap", " ").capitalize().replace(" ", " AP")
        for name in FIGURES
        if getattr(scores, name) is not None
    ]
    header = ("Class", "Objects", *figures, "Count's error", "Guess's error", "Threshold")
    return Section("Classes", reading, table=Table(header, [("All classes", *overall[1:], "–"), *listed]))


def _precision(scores: DetectionScores, evaluation: Evaluation[SceneSet]) -> Section:
    truth, lines = evaluation.labelled, []
    for kind in ("box",) if scores.mask_ap is None else ("box", "mask"):
        table = precisions(matches(truth, evaluation.outputs["candidates"], kind), np.ones(len(truth), bool))
        lines.append(Line(kind, range(101), table[0].mean(axis=1).tolist()))
    reading = "The share of detections that are right, as more of the objects are found. The area below is AP50."
    return Section("Precision and recall", reading, [line_chart("", lines, "objects found, %", "", True, (0, 1))])


def _close_ups(
    model: Detector, truth: SceneSet, mistakes: Sequence[Mistake], title: str, reading: str
) -> list[Section]:
    shown = mistakes[:_SHOWN_OBJECTS]
    items = [truth.images.items[each.row] for each in shown]
    side = min(_MOST_SIDE, max(max(scene.size) for scene in truth.scenes))
    images = read_all(items, side, model.scale, keep_aspect=True) if shown else []
    pictures = [
        _close_up(image, mistake, Path(item.name).name, model.classes)
        for mistake, item, image in zip(shown, items, images, strict=True)
        if isinstance(image, Decoded)
    ]
    return [Section(title, reading, pictures=pictures)] if pictures else []


def _close_up(image: Decoded, mistake: Mistake, name: str, classes: Sequence[str]) -> Picture:
    label, (x, y, width, height) = mistake.object.label, mistake.object.box
    side = max(min(2 * max(width, height), max(image.size)), 0.08 * max(image.size))
    window = np.array(
        [x + (width - side) / 2, y + (height - side) / 2, x + (width + side) / 2, y + (height + side) / 2]
    )
    in_pixels = window * image.pixels.shape[1] / image.size[0]
    part = Image.fromarray(image.pixels).crop(tuple(in_pixels.tolist()))
    part = part.resize((_CLOSE_UP_SIDE, _CLOSE_UP_SIDE))
    box = (np.array([x, y, x + width, y + height]) - np.tile(window[:2], 2)) * _CLOSE_UP_SIDE / side
    ImageDraw.Draw(part).rectangle(box.tolist(), outline=colour_of(label, classes), width=2)
    return picture(np.asarray(part), f"{label}, score {mistake.score:.0%}", f"{name} at {x:.0f}, {y:.0f}")


def _beside_truth(model: Detector, evaluation: Evaluation[SceneSet], kind: str) -> Section:
    truth, found = evaluation.labelled, evaluation.outputs["objects"]
    rows = np.unique(np.linspace(0, len(truth) - 1, _SHOWN_IMAGES).round().astype(int))
    items, pictures = truth.images.subset(rows).items, []
    for row, item, image in zip(
        rows, items, read_all(items, _PICTURE_SIDE, model.scale, keep_aspect=True), strict=True
    ):
        if isinstance(image, Decoded):
            for title, objects in (("Annotated", truth.scenes[row].targets), ("Counted", found[row])):
                pixels, aspect = drawn(image, objects, model.classes), image.size[0] / image.size[1]
                caption = f"{title}: {len(objects):,}", Path(item.name).name
                pictures.append(picture(pixels, *caption, aspect=aspect, side=_PICTURE_SIDE))
    reading = f"Some {kind} images, with the objects that the model counts. A class has one colour."
    return Section("Predictions beside the truth", reading, pictures=pictures, in_pairs=True)


def _the_model(model: Detector, train: SceneSet, epochs: int) -> Section:
    learnt = (
        f"{counted(_objects_in(train), 'object')} in {counted(len(train), 'image')}, for {counted(epochs, 'epoch')}"
    )
    terms = [*model.description(), ("Learnt from", learnt)]
    terms += [(name, str(own)) for name, own in (("Held out", model.validation), ("Test", model.test)) if own]
    return Section("The model", "Test images steer no choice. run.json holds every setting.", terms=terms)
