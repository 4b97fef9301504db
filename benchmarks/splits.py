"""`fit` and `suggest` on splits redrawn from each task's train/ and unlabelled/. No test image is read.

The search gets all the time that it wants, but only its cells and encoders: views and adaptation would
have to be computed again for each split. It resumes from runs/splits.
"""

import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from baselines import plain_probe
from common import TASKS, arguments, pool, record, remembered

import regraft
from regraft.search import loop
from regraft.search.proposals import TIMED, encoders

SEEDS, RANDOM_DRAWS = range(3), 8  # one draw of five labels a class is off by several points
CELLS_AND_ENCODERS = TIMED[:3]


def accuracy(files, labels, train, scored, out=None, **settings):
    """The scored images go in as a validation split, which steers nothing and whose features are cached."""
    with tempfile.TemporaryDirectory() as folder:
        for split, rows in (("train", train), ("val", scored)):
            for row in rows:
                link = Path(folder, split, labels[row], f"{row}{Path(files[row]).suffix}")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(Path(files[row]).resolve())
        return regraft.fit(folder, out=out, **settings).validation.accuracy


def measure(task, seed):
    (files, labels), random = pool(task), np.random.default_rng(seed)
    by_class = [random.permutation(np.flatnonzero(labels == name)) for name in np.unique(labels)]
    shots = len(list(task.glob("train/*/*"))) // len(by_class)
    parts = [np.split(rows, [shots, shots + int(0.6 * (len(rows) - shots))]) for rows in by_class]
    train, unlabelled, scored = (np.concatenate(each) for each in zip(*parts, strict=True))
    figures = {"probe": plain_probe(*([list(files[rows]), list(labels[rows])] for rows in (train, scored)))}
    figures["no flags"] = accuracy(files, labels, train, scored)
    figures["labels only"] = accuracy(files, labels, train, scored, time="1h")

    candidates, count = np.concatenate([train, unlabelled]), 5 * len(by_class)
    suggested = np.flatnonzero(np.isin(files, regraft.suggest(list(files[candidates]), count)))
    figures["suggested"] = accuracy(files, labels, suggested, scored)
    draws = [random.permutation(candidates)[:count] for _ in range(RANDOM_DRAWS)]
    return figures | {"random picks": np.mean([accuracy(files, labels, rows, scored) for rows in draws])}


def measure_task(data, name):
    task = data / "tasks" / name
    rows = [remembered(Path(f"runs/splits/{name} {seed}.json"), lambda s=seed: measure(task, s)) for seed in SEEDS]
    return {key: [row[key] for row in rows] for key in rows[0]}


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    with (
        mock.patch.object(loop, "TIMED", CELLS_AND_ENCODERS),
        mock.patch.object(encoders, "open_encoder", cache(encoders.open_encoder)),
    ):
        record("splits", {name: measure_task(data, name) for name in TASKS})
