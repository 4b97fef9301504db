"""`fit` and `suggest` on splits redrawn from each task's train/ and unlabelled/. No test image is read.

The search gets all the time that it wants, but only its encoders, cells and self-training: views and adaptation would
have to be computed again for each split. It resumes from runs/splits.
"""

import csv
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from baselines import plain_probe
from common import TASKS, arguments, record, remembered, revealed

import regraft
from regraft.search import loop
from regraft.search.proposals import TIMED, encoders

SEEDS, RANDOM_DRAWS = range(3), 8  # one draw of five labels a class is off by several points
ENCODERS_AND_SELF_TRAINING = [*TIMED[:3], TIMED[-1]]


def pool(task):
    labelled, (files, labels) = sorted(task.glob("train/*/*")), revealed(task)
    return np.array([*map(str, labelled), *files]), np.array([*(file.parent.name for file in labelled), *labels])


def accuracy(files, labels, train, scored, out=None, **settings):
    """The scored images go in as a validation split, which steers nothing and whose features are cached."""
    with tempfile.TemporaryDirectory() as folder:
        for split, rows in (("train", train), ("val", scored)):
            for row in rows:
                link = Path(folder, split, labels[row], f"{row}{Path(files[row]).suffix}")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(files[row]).resolve())
        return regraft.fit(folder, out=out, **settings).validation.accuracy


def swapped_labels(files, labels, train, random):
    swapped, noisy = random.permutation(train)[: len(train) // 10], labels.copy()
    noisy[swapped] = [random.choice(np.setdiff1d(labels, [labels[row]])) for row in swapped]
    with tempfile.TemporaryDirectory() as out:
        regraft.fit(list(files[train]), list(noisy[train]), out=out)
        with Path(out, "doubts.csv").open() as table:
            flagged = [row["file"] for row in csv.DictReader(table)]
    return {"swaps flagged": np.isin(files[swapped], flagged).mean(), "flagged": len(flagged) / len(train)}


def measure(task, other, seed):
    (files, labels), random = pool(task), np.random.default_rng(seed)
    by_class = [random.permutation(np.flatnonzero(labels == name)) for name in np.unique(labels)]
    shots = len(list(task.glob("train/*/*"))) // len(by_class)
    parts = [np.split(rows, [shots, shots + int(0.6 * (len(rows) - shots))]) for rows in by_class]
    train, unlabelled, scored = (np.concatenate(each) for each in zip(*parts, strict=True))
    shares = random.permutation(np.geomspace(1, 0.1, len(parts)))
    skewed = np.concatenate(
        [rows[: round(share * len(rows))] for (_, rows, _), share in zip(parts, shares, strict=True)]
    )
    strangers = random.permutation(revealed(other)[0][:100])[: len(unlabelled) // 2]
    arms = {
        "labels only": None,
        "unlabelled": list(files[unlabelled]),
        "skewed": list(files[skewed]),
        "strangers": [*files[unlabelled], *strangers],
    }
    figures = {"probe": plain_probe(*([list(files[rows]), list(labels[rows])] for rows in (train, scored)))}
    figures["no flags"] = accuracy(files, labels, train, scored)
    figures |= {arm: accuracy(files, labels, train, scored, time="1h", unlabelled=own) for arm, own in arms.items()}

    candidates, count = np.concatenate([train, unlabelled]), 5 * len(by_class)
    suggested = np.flatnonzero(np.isin(files, regraft.suggest(list(files[candidates]), count)))
    figures["suggested"] = accuracy(files, labels, suggested, scored)
    draws = [random.permutation(candidates)[:count]]
    figures |= swapped_labels(files, labels, train, random)
    draws += [random.permutation(candidates)[:count] for _ in range(RANDOM_DRAWS - 1)]
    return figures | {"random picks": np.mean([accuracy(files, labels, rows, scored) for rows in draws])}


def measure_task(data, name):
    task, other = (data / "tasks" / each for each in (name, TASKS[TASKS.index(name) - 1]))
    rows = [
        remembered(Path(f"runs/splits/{name} {seed}.json"), lambda s=seed: measure(task, other, s)) for seed in SEEDS
    ]
    return {key: [row[key] for row in rows] for key in rows[0]}


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    with (
        mock.patch.object(loop, "TIMED", ENCODERS_AND_SELF_TRAINING),
        mock.patch.object(encoders, "open_encoder", cache(encoders.open_encoder)),
    ):
        record("splits", {name: measure_task(data, name) for name in TASKS})
