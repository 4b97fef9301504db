"""What the report of `fit` says of a classifier's answers."""

from collections import Counter
from typing import cast

import numpy as np

from regraft.core.errors import quoted
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.report.figures import originals
from regraft.report.page import Matrix, Section, Table
from regraft.tasks.alarm_report import threshold_section
from regraft.tasks.whole_image.class_scores import Scores
from regraft.tasks.whole_image.classification import Classification
from regraft.tasks.whole_image.report.results import Findings, FitResults

_MATRIX_CLASSES = 20
_LISTED_CLASSES = 1000
_SHOWN_MISTAKES = 24


def findings(results: FitResults) -> Findings:
    assert results.evaluation and isinstance(results.evaluation.scores, Scores)
    scores, images = results.evaluation.scores, results.evaluation.labelled
    probabilities = results.evaluation.outputs["probabilities"]
    answers = cast(Classification, results.task).answer_of(results.evaluation.outputs)
    confidences = probabilities[np.arange(len(answers)), answers]
    sections = [
        *_threshold(results),
        _classes(results, scores),
        _confusion(results, images, answers),
        _mistakes(results, images, answers, confidences),
    ]
    answer, (low, high) = f"This model gets {scores.accuracy:.1%} of the images right.", scores.interval
    if scores.has_unequal_classes and scores.balanced_interval:
        answer = f"This model gets {scores.balanced_accuracy:.1%} of each class right on average."
        low, high = scores.balanced_interval
    return Findings(
        answer, sections, results.certainty(f"{low:.0%} to {high:.0%}"), *_confused(results, images, answers)
    )


def _confused(results: FitResults, images: ImageSet, answers: np.ndarray) -> tuple[str, str]:
    """Return a sentence on the commonest mistakes, and the two classes of the first."""
    truth = images.class_names()
    given = (results.task.classes[answer] for answer in answers)
    mistakes = Counter(pair for pair in zip(truth, given, strict=True) if pair[0] != pair[1]).most_common(2)
    if not mistakes:
        return "", ""
    sizes = Counter(truth)
    parts = [
        f"{quoted(true)} for {quoted(wrong)} in {count:,} of {counted(sizes[true], 'image')}"
        for (true, wrong), count in mistakes
    ]
    return f"It takes {', and '.join(parts)}.", "of " + " and ".join(map(quoted, mistakes[0][0]))


def _threshold(results: FitResults) -> list[Section]:
    if not (results.operating_point and results.evaluation):
        return []
    is_defect = cast(Classification, results.task).is_defect(results.evaluation.labelled)
    odds = results.evaluation.outputs["log_odds"]
    return [threshold_section(results.operating_point, odds, is_defect, results.scored_kind)]


def _classes(results: FitResults, scores: Scores) -> Section:
    train = results.train.images
    labelled = dict(zip(train.classes, np.bincount(train.labels).tolist(), strict=True))
    worst_first = sorted(scores.per_class.items(), key=lambda item: item[1]["accuracy"] or 0)
    rows = [
        (name, labelled.get(name, 0), *scores.cells(name, own, "accuracy", "precision"))
        for name, own in worst_first[:_LISTED_CLASSES]
    ]
    reading = (
        "The weakest class comes first. Accuracy is the share of a class's images that the model finds. Precision is "
        "how often it is right when it gives that answer."
    )
    if len(worst_first) > len(rows):
        reading += f" config.json lists all {len(worst_first):,}."
    header = ("Class", "Labelled images", f"{results.scored_kind.capitalize()} images", "Accuracy", "Precision")
    return Section("Classes", reading, table=Table(header, rows))


def _confusion(results: FitResults, images: ImageSet, answers: np.ndarray) -> Section:
    names = list(dict.fromkeys((*results.task.classes, *images.classes)))
    truth = images.labels_among(names)
    reading = (
        f"Each row is a true class of the {results.scored_kind} images, and each column an answer of the model. "
        "Orange cells are the classes that it mixes up."
    )
    shown = list(range(len(names)))
    if len(names) > _MATRIX_CLASSES:
        pairs, counts = np.unique(np.stack([truth, answers], axis=1)[truth != answers], axis=0, return_counts=True)
        most_confused = pairs[np.argsort(-counts, kind="stable")].ravel().tolist()
        shown = list(dict.fromkeys(most_confused + shown))[:_MATRIX_CLASSES]
        reading += f" These are the {_MATRIX_CLASSES} most confused of {len(names):,} classes."
    rows = [np.bincount(answers[truth == label], minlength=len(names)) for label in shown]
    matrix = Matrix([names[i] for i in shown], [row[shown].tolist() for row in rows], [int(row.sum()) for row in rows])
    return Section("Confusion matrix", reading, matrix=matrix)


def _mistakes(results: FitResults, images: ImageSet, answers: np.ndarray, confidences: np.ndarray) -> Section:
    classes = results.task.classes
    wrong = np.flatnonzero(images.labels_among(classes) != answers)
    if not len(wrong):
        return Section("Worst mistakes", f"The model made none on the {results.scored_kind} images.")
    captions = {
        row: (f"{images.classes[images.labels[row]]} → {classes[answers[row]]}", f"{confidences[row]:.0%} sure")
        for row in wrong[np.argsort(-confidences[wrong], kind="stable")[:_SHOWN_MISTAKES]]
    }
    reading = f"Your label → the model's answer, for the surest of its {counted(len(wrong), 'mistake')}."
    return Section("Worst mistakes", reading, pictures=originals(images, captions, results.train.scale))
