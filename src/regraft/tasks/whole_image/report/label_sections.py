"""The sections of `fit`'s report that show the training images, and are alike for every task."""

from pathlib import Path

import numpy as np
from PIL import Image

from regraft.core.text import counted
from regraft.data.copies.duplicates import stated_groups
from regraft.report.figures import Line, line_chart, picture, thumbnail
from regraft.report.page import Section, Table
from regraft.tasks.heat_maps import highlighted
from regraft.tasks.whole_image.report.results import FitResults

_SHOWN_PICTURES = 12
_LISTED_ROWS = 500
_SALIENCY_SIDE = 192


def doubts(results: FitResults) -> list[Section]:
    if not results.doubts:
        return []
    images = results.train.images
    label_text = results.task.label_text
    rows = [
        (images.items[row].name, label_text(images.classes[images.labels[row]]), likelier)
        for row, likelier in results.doubts
    ]
    pictures = [
        thumbnail(results.train, doubt.row, f"{label} → {likelier}?")
        for doubt, (_, label, likelier) in zip(results.doubts[:_SHOWN_PICTURES], rows, strict=False)
    ]
    reading = (
        f"Check the labels of {counted(len(rows), 'training image')}, which your other labels clearly contradict. "
        "Some may only be hard. The most doubtful come first, and doubts.csv lists them all."
    )
    table = Table(("File", "Label", "Looks like"), rows[:_LISTED_ROWS], 3, shown=5)
    return [Section("Probable label mistakes", reading, table=table, pictures=pictures)]


def duplicates(results: FitResults) -> list[Section]:
    repeated = np.flatnonzero(np.bincount(results.groups) > 1)
    if not len(repeated):
        return []
    items = results.train.images.items
    sets = [np.flatnonzero(results.groups == group) for group in repeated[:_LISTED_ROWS]]
    rows = [(", ".join(items[row].name for row in own[:6]) + (" …" if len(own) > 6 else ""), len(own)) for own in sets]
    pictures = [
        thumbnail(results.train, row, f"Set {number}")
        for number, own in enumerate(sets[: _SHOWN_PICTURES // 2], start=1)
        for row in own[:2]
    ]
    kind = "copies of one photo, or of one group" if any(stated_groups(results.train)) else "copies of one photo"
    reading = (
        f"{counted(len(repeated), 'set')} of training images that are {kind}. You need do nothing: each set is held "
        "out together and counts once, so it cannot flatter the figures."
    )
    return [Section("Duplicates", reading, table=Table(("Files", "Images"), rows, shown=5), pictures=pictures)]


def learning_curve(results: FitResults) -> list[Section]:
    if len(results.learning_curve) < 2 or not results.can_cross_validate:
        return []
    task = results.task
    labels, scores, spreads = map(np.array, zip(*results.learning_curve, strict=True))
    halfway = int(np.abs(labels[:-1] - labels[-1] / 2).argmin())
    reading = (
        "If the line has not levelled off, more labels will help: regraft suggest picks the images to label. "
        f"The {task.metric_name} went from {task.metric_text(scores[halfway])} with {labels[halfway]:,} of your "
        f"labels to {task.metric_text(scores[-1])} with {labels[-1]:,}. The bars show how much it varies with the "
        "labels that are drawn."
    )
    bars = np.stack([scores - spreads, scores + spreads], axis=1).clip(0, 1 if task.metric_is_share else None)
    chart = line_chart(
        "", [Line("", labels.tolist(), scores.tolist(), bars.tolist())], "labels", percent=task.metric_is_share
    )
    return [Section("Would more labels help?", reading, [chart])]


def saliency(results: FitResults) -> list[Section]:
    if results.saliency is None:
        return []
    store, answers, maps = results.saliency
    pictures = [
        picture(
            _highlighted(store.take(np.array([row]))[0], maps[row]),
            results.task.output_labels[answers[row]],
            Path(store.images.items[row].name).name,
            aspect=float(store.aspects[row]),
        )
        for row in range(len(store))
    ]
    reading = (
        "The more orange a region, the more it counted for the answer. It should lie on the subject. If it lies on the "
        "background or a watermark, the model may have learnt the wrong thing."
    )
    return [Section("Where the model looks", reading, pictures=pictures)]


def _highlighted(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    return np.asarray(highlighted(Image.fromarray(pixels).resize((_SALIENCY_SIDE,) * 2), heat))
