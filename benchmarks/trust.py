"""Whether the figures that `fit` states can be trusted, over splits that are redrawn from each task's train/ and
unlabelled/, with as many labels a class as train/ has. No test image of the six tasks is read.

It resumes from runs/trust. Nothing is timed, and with a warm cache a split takes a few seconds.
"""

import csv
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
from common import TASKS, arguments, pool, record, remembered
from PIL import Image

import regraft
from regraft.core.settings import EncoderSettings
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.opening import open_encoder
from regraft.report.page import Report
from regraft.tasks.whole_image import learner
from regraft.tasks.whole_image.report import gathering

RUNS = Path("runs/trust")
SEEDS = range(3)
SURE = 0.99


def drawn(labels, shots, random):
    """For each class: the rows to label, those to leave unlabelled, and those to score."""
    by_class = [random.permutation(np.flatnonzero(labels == name)) for name in np.unique(labels)]
    return [
        np.split(rows, [own, own + int(0.6 * (len(rows) - own))]) for rows, own in zip(by_class, shots, strict=True)
    ]


def answers(model, files, labels):
    return [(row.confidence, row.label == label) for row, label in zip(model.predict(list(files)), labels, strict=True)]


def accuracy(model, files, labels):
    return float(np.mean([is_right for _, is_right in answers(model, files, labels)]))


@cache
def smaller_copy(file):
    """At three quarters of the size, and saved again."""
    path, image = RUNS / "copies" / f"{Path(file).stem}.jpg", Image.open(file).convert("RGB")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(path, quality=70)
    return str(path)


def flagged(files, labels):
    with tempfile.TemporaryDirectory() as out:
        regraft.fit(list(files), list(labels), out=out)
        with Path(out, "doubts.csv").open() as table:
            return np.isin(files, [row["file"] for row in csv.DictReader(table)])


def redrawn(data, name, seed):
    """A task's files and labels, what `drawn` gives for them, and the generator that drew it."""
    (files, labels), random = pool(data / "tasks" / name), np.random.default_rng([seed, 13])
    classes = np.unique(labels)
    shots = len(list((data / "tasks" / name).glob("train/*/*"))) // len(classes)
    return files, labels, drawn(labels, [shots] * len(classes), random), random


def intervals(data, name, seed):
    files, labels, parts, _ = redrawn(data, name, seed)
    train = np.concatenate([part[0] for part in parts])
    rest = np.setdiff1d(np.arange(len(files)), train)
    # Each original is followed by three copies: a smaller one twice, and itself again.
    copied = [each for file in files[train] for each in (file, smaller_copy(file), file, smaller_copy(file))]
    models = {
        "interval holds": regraft.fit(list(files[train]), list(labels[train])),
        "interval holds with copies": regraft.fit(copied, list(labels[train].repeat(4))),
    }
    figures = {}
    for key, model in models.items():
        low, high = model.validation.interval
        figures[key] = float(low <= accuracy(model, files[rest], labels[rest]) <= high)
    return figures


def measure(data, name, seed):
    files, labels, parts, random = redrawn(data, name, seed)
    classes = np.unique(labels)
    train, unlabelled, scored = (np.concatenate(each) for each in zip(*parts, strict=True))
    rest = np.concatenate([unlabelled, scored])
    others = [random.permutation(pool(data / "tasks" / other)[0]) for other in TASKS if other != name]
    fit = partial(regraft.fit, list(files[train]), list(labels[train]))

    plain, figures = fit(), {}
    figures["labels alone"] = accuracy(plain, files[scored], labels[scored])
    figures["false alarms"] = np.mean([row.unfamiliar for row in plain.predict(list(files[rest]))])
    strangers = [file for own in others for file in own[:20]]
    figures["other tasks caught"] = np.mean([row.unfamiliar for row in plain.predict(strangers)])

    left_out = classes[seed % len(classes)]
    kept = train[labels[train] != left_out]
    rows = regraft.fit(list(files[kept]), list(labels[kept])).predict(list(files[labels == left_out]))
    figures["a left-out class caught"] = np.mean([row.unfamiliar for row in rows])

    shares = random.permutation(np.geomspace(1, 1 / 20, len(classes)))
    skewed = [rows[: max(1, round(share * len(rows)))] for (_, rows, _), share in zip(parts, shares, strict=True)]
    pools = {
        "unlabelled": list(files[unlabelled]),
        "90% foreign": [*random.permutation(files[unlabelled])[:20], *others[seed % len(others)][:180]],
        "skewed 20:1": list(files[np.concatenate(skewed)]),
        "noise": np.random.default_rng(0).integers(0, 256, (60, 224, 224, 3), np.uint8),
    }
    for kind, images in pools.items():
        model = fit(unlabelled=images)
        figures[kind] = accuracy(model, files[scored], labels[scored])
        if kind == "unlabelled":
            figures["answers"] = answers(model, files[scored], labels[scored])

    noisy, swapped = labels[train].copy(), random.permutation(len(train))[: len(train) // 10]
    noisy[swapped] = [random.choice(np.setdiff1d(classes, [label])) for label in noisy[swapped]]
    is_flagged = flagged(files[train], noisy)
    figures["swapped labels flagged"] = is_flagged[swapped].mean()
    figures["clean labels flagged beside swaps"] = np.delete(is_flagged, swapped).mean()
    figures["clean labels flagged"] = flagged(files[train], labels[train]).mean()
    return {key: value if key == "answers" else float(value) for key, value in figures.items()}


def measure_defects(data, seed):
    """The commutators have no unlabelled images, so all are redrawn: 60 good ones and 10 defects are labelled."""
    files = np.array(sorted(map(str, (data / "defects" / "commutators").glob("t*/*/*"))))
    labels = np.array([Path(file).parent.name for file in files])
    parts = drawn(labels, [10, 60], np.random.default_rng([seed, 13]))
    train, unlabelled, scored = (np.concatenate(each) for each in zip(*parts, strict=True))
    model = regraft.fit(list(files[train]), list(labels[train]), unlabelled=list(files[unlabelled]))
    return {"answers": answers(model, files[scored], labels[scored])}


def summary(runs):
    figures = {key: [np.mean(own := [run[key] for run in runs]), np.std(own)] for key in runs[0] if key != "answers"}
    confidence, is_right = np.array([answer for run in runs for answer in run["answers"]], float).T
    sure = confidence >= SURE
    figures["confidence less accuracy"] = confidence.mean() - is_right.mean()
    return figures | {
        "sure answers": int(sure.sum()),
        "sure answers right": is_right[sure].mean() if sure.any() else None,
    }


def without_repeated_work():
    """The encoder is opened and hashed once, features are kept, and no page is drawn. That changes no figure."""
    stack, encoder = ExitStack(), open_encoder(EncoderSettings())
    stack.enter_context(mock.patch.object(learner, "open_encoder", lambda *_: encoder))
    stack.enter_context(mock.patch.object(Encoder, "fingerprint", cache(Encoder.fingerprint)))
    stack.enter_context(mock.patch.object(gathering, "fit_page", lambda _: Report("", [])))
    stack.enter_context(mock.patch.object(gathering, "learning_curve"))
    stack.enter_context(mock.patch.object(gathering, "saliency_of_store", lambda *_: (None, None)))
    stack.enter_context(mock.patch.object(regraft.Model, "write"))
    stack.enter_context(mock.patch.object(regraft.Model, "cache", "read-write"))
    return stack


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    work = {name: partial(measure, data, name) for name in TASKS} | {"commutators": partial(measure_defects, data)}
    with without_repeated_work():
        runs = {name: [] for name in work}
        for seed, name in product(SEEDS, work):
            runs[name].append(remembered(RUNS / f"{name} {seed}.json", partial(work[name], seed)))
            if name in TASKS:
                runs[name][-1] |= remembered(
                    RUNS / f"{name} {seed} intervals.json", partial(intervals, data, name, seed)
                )
    everything = [run for name in TASKS for run in runs[name]]
    record("trust", {name: summary(own) for name, own in runs.items()} | {"six tasks": summary(everything)})
