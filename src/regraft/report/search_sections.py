"""The parts of `fit`'s report on the search, the labels and the evidence."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from regraft.augment.views import as_images
from regraft.base.text import counted, percent
from regraft.data.duplicates import stated_groups
from regraft.data.folds import sample_by_class
from regraft.models.saliency import evidence
from regraft.report.figures import Line, line_chart, picture, thumbnail
from regraft.report.page import Section, Table
from regraft.search.costs import DRAWN_IMAGES
from regraft.search.proposals import adaptation
from regraft.search.review import Review
from regraft.search.task import Graft, Task

_SHOWN, _LISTED = 12, 500


def trials(task: Task, graft: Graft) -> list[Section]:
    if not graft.trials:
        return []
    rows = [
        (t.name, t.outcome, "–" if t.seconds is None else f"{t.seconds:.0f}", percent(t.accuracy)) for t in graft.trials
    ]
    reading = (
        "Each row changes the best model before it, and is kept if it lowers the squared error on held-out images, "
        "which is steadier than their accuracy. Self-training has no figure, as its guesses have seen every label."
        if task.budget
        else "This is the quick default. With --time, fit also tries other encoders, views and an adaptation."
    )
    table = Table(("Tried", "Outcome", "Seconds", "Held-out accuracy"), rows, 2)
    return [Section("What was tried", reading, table=table, terms=_papers_methods(task, graft))]


def _papers_methods(task: Task, graft: Graft) -> list[tuple[str, str]]:
    terms, (last, verdict) = [], list(graft.stage_verdicts.items())[-1]
    if verdict.images and len(graft.stage_verdicts) > 1:
        start = percent(graft.trials[0].accuracy)
        terms.append(("Reading earlier stages", f"{start}, against {percent(verdict.accuracy)} from {last} alone."))
    if task.budget:
        outcome = next((trial.outcome for trial in graft.trials if trial.name == adaptation.NAME), "")
        told = {"kept": "It helped here.", "dropped": "It did not help here.", "": "It was not tried here."}
        terms.append(("Adapting through the projector", told.get(outcome, f"It was not tried ({outcome}).")))
    return terms


def label_curve(review: Review) -> list[Section]:
    if len(review.curve) < 2:
        return []
    labels, accuracies, spreads = (np.array(each) for each in zip(*review.curve, strict=True))
    earlier = int(np.abs(labels[:-1] - labels[-1] / 2).argmin())
    gain = 100 * (accuracies[-1] - accuracies[earlier])
    reading = (
        "A linear head on random parts of the labels, scored on the rest; the bars span one standard deviation. "
        f"From {labels[earlier]:,} to {labels[-1]:,} labels it moved by {gain:+.1f} points. "
        "While the line still rises, more labels will help: regraft suggest picks them."
    )
    bars = list(zip((accuracies - spreads).clip(0, 1), (accuracies + spreads).clip(0, 1), strict=True))
    line = Line("", labels.tolist(), accuracies.tolist(), bars)
    return [Section("Would more labels help?", reading, [line_chart("", [line], "labels", percent=True)])]


def doubts(task: Task, review: Review) -> list[Section]:
    if not review.doubts:
        return []
    images = task.train.images
    rows = [(images.items[row].name, images.classes[images.labels[row]], images.classes[c]) for row, c in review.doubts]
    pictures = [
        thumbnail(task.train, doubt.row, f"{label} → {likelier}?")
        for doubt, (_, label, likelier) in zip(review.doubts[:_SHOWN], rows, strict=False)
    ]
    reading = (
        f"{counted(len(rows), 'training image')} that the other labels put in another class, most doubtful first. "
        "Some are only hard. doubts.csv lists them all."
    )
    table = Table(("File", "Label", "Looks like"), rows[:_LISTED], 3, shown=5)
    return [Section("Probable label mistakes", reading, table=table, pictures=pictures)]


def duplicates(task: Task) -> list[Section]:
    if not len(repeated := np.flatnonzero(np.bincount(task.groups) > 1)):
        return []
    items, sets = task.train.images.items, [np.flatnonzero(task.groups == group) for group in repeated[:_LISTED]]
    rows = [(", ".join(items[row].name for row in own[:6]) + (" …" if len(own) > 6 else ""), len(own)) for own in sets]
    pictures = [
        thumbnail(task.train, row, f"Set {n}") for n, own in enumerate(sets[: _SHOWN // 2], 1) for row in own[:2]
    ]
    kinds = "identical, nearly so, or of one group" if any(stated_groups(task.train)) else "identical or nearly so"
    reading = f"{counted(len(repeated), 'set')} of training images that are {kinds}. Each set is held out together."
    return [Section("Duplicates", reading, table=Table(("Files", "Images"), rows, shown=5), pictures=pictures)]


def heat_maps(task: Task, graft: Graft) -> list[Section]:
    store = task.validation or task.train
    store = store.subset(sample_by_class(store.images.labels, DRAWN_IMAGES, least_a_class=1))
    readings = [(branch.encoder, branch.stages, branch.pooling) for branch in graft.branches]

    def compute(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.enable_grad():
            return evidence(readings, graft.head, as_images(torch.from_numpy(store.take(rows)).to(inference.device)))

    inference, network = task.inference, torch.nn.ModuleList([*graft.branches, graft.head]).eval()
    parts = list(inference.run(network, compute, inference.batches(np.arange(len(store)), store.side)))
    answers, heats = (torch.cat(each).numpy() for each in zip(*parts, strict=True))
    pictures = [
        picture(_lit(pixels, heat), task.train.images.classes[answer], Path(item.name).name, aspect=float(aspect))
        for pixels, heat, answer, item, aspect in zip(
            store.take(np.arange(len(store))), heats, answers, store.images.items, store.aspects, strict=True
        )
    ]
    reading = "Orange marks the places that speak most for the model's answer. It should lie on the subject."
    return [Section("Evidence", reading, pictures=pictures)]


def _lit(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(pixels).convert("L").resize((192, 192)).convert("RGB")
    strength = Image.fromarray((170 * heat).astype(np.uint8)).resize(grey.size, Image.Resampling.BICUBIC)
    return np.asarray(Image.composite(Image.new("RGB", grey.size, "#ff6a00"), grey, strength))
