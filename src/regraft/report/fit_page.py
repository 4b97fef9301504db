"""The report of `fit`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from regraft.base.text import counted, percent
from regraft.data.reader import Decoded, read_all
from regraft.measure.scores import Scores
from regraft.models.judging import Judged
from regraft.models.model import Model
from regraft.report import search_sections
from regraft.report.figures import Line, line_chart, picture
from regraft.report.measures import curves
from regraft.report.page import Matrix, Section, Table, left_out, write_page
from regraft.search.review import Review
from regraft.search.task import Graft, Task

_MATRIX_CLASSES, _LISTED_CLASSES, _MISTAKES, _THUMBNAIL = 20, 1000, 24, 160


def write_fit_page(
    path: Path, task: Task, graft: Graft, model: Model, judged: Judged | None, review: Review, warnings: Sequence[str]
) -> None:
    """`judged` are the test images if there are any, and else the held-out ones."""
    scores, kind = (model.test, "test") if model.test else (model.validation, "held-out")
    sections = [*search_sections.trials(task, graft), *_stages(task, graft)]
    if judged and scores:
        answer = (
            f"This model gets {scores.accuracy:.1%} of {counted(scores.images, f'{kind} image')} right "
            f"(95% interval {scores.interval[0]:.1%} to {scores.interval[1]:.1%})."
        )
        sections += [_confusion(judged, kind), _classes(task, scores, kind), _mistakes(task, judged, kind)]
    else:
        answer = "The accuracy of this model is unknown, as no image was held out."
    sections += [*search_sections.doubts(task, review), *search_sections.duplicates(task)]
    sections += [*search_sections.heat_maps(task, graft), *search_sections.label_curve(review)]
    if graft.history:
        sections.append(
            Section("Training", "The model is that of the last epoch.", curves([("", None, graft.history)]))
        )
    sections += [_facts(task, graft, model), *left_out(task.train.images.skipped)]
    write_page(path, f"regraft fit: {task.train.images.origin}", answer, sections, warnings)


def _stages(task: Task, graft: Graft) -> list[Section]:
    results = {stage: (v.accuracy, v.interval) for stage, v in graft.stage_verdicts.items() if v.images}
    if not results:
        return []
    accuracies, intervals = zip(*results.values(), strict=True)
    chart = line_chart("", [Line("", list(results), accuracies, intervals)], "stage", percent=True)
    use = "The head joins several stages." if len(graft.branches[0].stages) > 1 else f"The cut is at {graft.cut}."
    reading = (
        f"A linear head on each stage of {task.encoder.spec.origin} alone, with 95% intervals. "
        f"A drop towards the end means that the last layers have specialised to another task. {use}"
    )
    return [Section("Accuracy by stage", reading, [chart])]


def _confusion(judged: Judged, kind: str) -> Section:
    names = list(dict.fromkeys((*judged.classes, *judged.images.classes)))
    truth, guesses = judged.images.labels_among(names), judged.guesses
    reading = f"Rows are the true classes of the {kind} images, and columns the model's answers."
    shown = list(range(len(names)))
    if len(names) > _MATRIX_CLASSES:
        pairs, counts = np.unique(np.stack([truth, guesses], axis=1)[truth != guesses], axis=0, return_counts=True)
        most_confused = pairs[np.argsort(-counts, kind="stable")].ravel().tolist()
        shown = list(dict.fromkeys(most_confused + shown))[:_MATRIX_CLASSES]
        reading += f" These are the {_MATRIX_CLASSES} most confused of {len(names):,} classes."
    rows = [np.bincount(guesses[truth == label], minlength=len(names)) for label in shown]
    matrix = Matrix([names[i] for i in shown], [row[shown].tolist() for row in rows], [int(row.sum()) for row in rows])
    return Section("Confusion matrix", reading, matrix=matrix)


def _classes(task: Task, scores: Scores, kind: str) -> Section:
    images = task.train.images
    trained = dict(zip(images.classes, np.bincount(images.labels).tolist(), strict=True))
    worst_first = sorted(scores.per_class.items(), key=lambda item: item[1]["accuracy"] or 0)
    rows = [
        (
            name,
            trained.get(name, 0),
            c["images"],
            percent(c["accuracy"]) if c["images"] else "unvalidated",
            percent(c["precision"]),
        )
        for name, c in worst_first[:_LISTED_CLASSES]
    ]
    reading = "Worst first. Accuracy is the share of a class that is found; precision, of an answer that is right."
    if len(worst_first) > len(rows):
        reading += f" config.json lists all {len(worst_first):,}."
    header = ("Class", "Labelled images", f"{kind.capitalize()} images", "Accuracy", "Precision")
    return Section("Classes", reading, table=Table(header, rows))


def _mistakes(task: Task, judged: Judged, kind: str) -> Section:
    images = judged.images
    wrong = np.flatnonzero(images.labels_among(judged.classes) != judged.guesses)
    if not len(wrong):
        return Section("Worst mistakes", f"The model made none on the {kind} images.")
    worst = wrong[np.argsort(-judged.confidences[wrong], kind="stable")[:_MISTAKES]]
    decoded = read_all([images.items[row] for row in worst], _THUMBNAIL, task.train.scale)
    pictures = [
        picture(
            image.pixels,
            f"{images.classes[images.labels[row]]} → {judged.classes[judged.guesses[row]]}",
            f"{judged.confidences[row]:.0%} sure",
            Path(images.items[row].name).name,
            aspect=image.size[0] / image.size[1],
        )
        for row, image in zip(worst, decoded, strict=True)
        if isinstance(image, Decoded)
    ]
    reading = f"Label → answer, surest first, of {counted(len(wrong), 'mistake')} in all."
    return Section("Worst mistakes", reading, pictures=pictures)


def _facts(task: Task, graft: Graft, model: Model) -> Section:
    spec = task.encoder.spec
    if task.validation is not None:
        how = "the validation split"
    else:
        how = "images kept out of training" if graft.history else "every training image, left out in its turn"
    encoders = [f"{name} ({share:.0%})" for name, share in graft.shares.items()]
    alone = f"{spec.origin}{' without weights' if task.settings.scratch else ''}, at {spec.size} px"
    terms = [
        ("Encoders", "; ".join(encoders)) if task.budget and encoders else ("Encoder", alone),
        ("Cut and head", f"{model.cut}, {model.head}"),
        ("Data", f"{counted(len(task.train), 'image')} of {counted(task.classes, 'class')}"),
    ]
    if model.validation:
        terms.append(("Held-out accuracy", f"{model.validation}, on {how}"))
    if model.test:
        terms.append(("Test accuracy", str(model.test)))
    return Section("The model", "Test images steer no choice. run.json holds every setting.", terms=terms)
