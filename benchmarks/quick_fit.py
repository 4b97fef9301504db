"""`fit` without flags beside the probe, on many redrawn splits. No test image is read. It resumes from runs/quick-fit.

One split's difference is off by up to four points, so it takes many to resolve one point.
"""

from functools import partial
from pathlib import Path

import numpy as np
from baselines import plain_probe
from common import TASKS, accuracy, arguments, pool, record, redrawn_split, remembered

from regraft.base.allocator import keep_freed_memory

SEEDS = range(20)


def measure(task, seed):
    files, labels = pool(task)
    train, *others = redrawn_split(task, labels, np.random.default_rng(seed))
    scored = np.concatenate(others)
    return {
        "probe": plain_probe(*([list(files[rows]), list(labels[rows])] for rows in (train, scored))),
        "no flags": accuracy(files, labels, train, scored),
    }


if __name__ == "__main__":
    data, figures = arguments(__doc__).parse_args().data, {}
    keep_freed_memory()
    for name in TASKS:
        runs = {seed: Path(f"runs/quick-fit/{name} {seed}.json") for seed in SEEDS}
        rows = [remembered(run, partial(measure, data / "tasks" / name, seed)) for seed, run in runs.items()]
        figures[name] = {key: [row[key] for row in rows] for key in rows[0]}
    record("quick-fit", figures)
