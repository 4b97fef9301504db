"""What the report of `fit` says of a tagger's answers."""

import numpy as np

from regraft.core.errors import quoted, some
from regraft.core.text import counted
from regraft.report.figures import originals
from regraft.report.page import Section, Table
from regraft.tasks.whole_image.multilabel import TagScores
from regraft.tasks.whole_image.report.results import Findings, FitResults

_LISTED_TAGS = 1000
_SHOWN_MISTAKES = 24


def findings(results: FitResults) -> Findings:
    assert results.evaluation and isinstance(results.evaluation.scores, TagScores)
    scores = results.evaluation.scores
    low, high = scores.interval
    present, truth = (
        results.evaluation.outputs["present"],
        results.task.targets(results.evaluation.labelled).numpy() > 0,
    )
    found, missed, added = (int(each.sum()) for each in (present & truth, ~present & truth, present & ~truth))
    missed += sum(scores.per_class[name]["images"] for name in scores.unknown_classes)
    answer = (
        f"This model finds {found / max(found + missed, 1):.0%} of the tags, and {found / max(found + added, 1):.0%} "
        "of those that it gives are right."
    )
    certainty = results.certainty(
        f"{low:.0%} to {high:.0%} for how well it ranks each tag's images above the others (mean average precision, "
        f"here {scores.mean_average_precision:.1%})"
    )
    sections, worst = [_tags(results, scores), _mistakes(results)], int((present != truth).sum(axis=0).argmax())
    if (present == truth).all():
        return Findings(answer, sections, certainty)
    tag, is_given, is_true = quoted(results.task.classes[worst]), present[:, worst], truth[:, worst]
    weakness = (
        f"Most mistakes are with {tag}. It misses that in {(is_true & ~is_given).sum():,} of "
        f"{counted(int(is_true.sum()), 'image')}, and wrongly gives it to {(is_given & ~is_true).sum():,}."
    )
    return Findings(answer, sections, certainty, weakness, f"with {tag}")


def _tags(results: FitResults, scores: TagScores) -> Section:
    task = results.task
    labelled = dict(zip(task.classes, task.targets(results.train.images).sum(dim=0).tolist(), strict=True))
    worst_first = sorted(scores.per_class.items(), key=lambda item: item[1]["f1"] or 0)[:_LISTED_TAGS]
    figures = ("precision", "recall", "f1", "average_precision")
    rows = [(name, labelled.get(name, 0), *scores.cells(name, own, *figures)) for name, own in worst_first]
    reading = (
        "The weakest tag comes first. Precision is how often the tag is right when the model gives it, and recall is "
        "the share of its images that get it. F1 is 100% only if both are. Average precision says how well the tag's "
        "images are ranked above the others."
    )
    header = ("Tag", "Labelled images", f"{results.scored_kind.capitalize()} images")
    return Section("Tags", reading, table=Table((*header, "Precision", "Recall", "F1", "Average precision"), rows))


def _mistakes(results: FitResults) -> Section:
    assert results.evaluation
    images, outputs = results.evaluation.labelled, results.evaluation.outputs
    truth, tags = results.task.targets(images).numpy() > 0, np.array(results.task.classes, object)
    is_wrong = outputs["present"] != truth
    wrong = np.flatnonzero(is_wrong.any(axis=1))
    if not len(wrong):
        return Section("Worst mistakes", f"The model made none on the {results.scored_kind} images.")
    sizes = (abs(outputs["probabilities"] - truth) * is_wrong).sum(axis=1)
    captions = {}
    for row in wrong[np.argsort(-sizes[wrong], kind="stable")[:_SHOWN_MISTAKES]]:
        parts = {"Missed": tags[is_wrong[row] & truth[row]], "Added": tags[is_wrong[row] & ~truth[row]]}
        captions[row] = [". ".join(f"{verb} {some(names)}" for verb, names in parts.items() if len(names))]
    reading = f"The tags that were missed or wrongly added, for the worst of {counted(len(wrong), 'flawed answer')}."
    return Section("Worst mistakes", reading, pictures=originals(images, captions, results.train.scale))
