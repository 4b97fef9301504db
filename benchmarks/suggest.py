"""`suggest` against random picks, on splits redrawn from each task's train/ and unlabelled/. It resumes from runs/."""

from pathlib import Path

import numpy as np
from common import TASKS, accuracy, arguments, pool, record, redrawn_split, remembered

import regraft

SEEDS, RANDOM_DRAWS = range(3), 8  # one draw of five labels a class is off by several points


def measure(task, seed):
    (files, labels), random = pool(task), np.random.default_rng(seed)
    train, unlabelled, scored = redrawn_split(task, labels, random)
    candidates, count = np.concatenate([train, unlabelled]), 5 * len(np.unique(labels))
    suggested = np.flatnonzero(np.isin(files, regraft.suggest(list(files[candidates]), count)))
    figures = {"suggested": accuracy(files, labels, suggested, scored)}
    draws = [random.permutation(candidates)[:count] for _ in range(RANDOM_DRAWS)]
    return figures | {"random picks": np.mean([accuracy(files, labels, rows, scored) for rows in draws])}


def measure_task(data, name):
    task = data / "tasks" / name
    rows = [remembered(Path(f"runs/suggest/{name} {seed}.json"), lambda s=seed: measure(task, s)) for seed in SEEDS]
    return {key: [row[key] for row in rows] for key in rows[0]}


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    record("suggest", {name: measure_task(data, name) for name in TASKS})
