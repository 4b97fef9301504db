"""`fit` without flags beside the probe, on many redrawn splits. No test image is read. It resumes from runs/quick-fit.

The gain over the probe varies by several points between splits, so it takes many to measure it to one point.
"""

from functools import partial

import numpy as np
from baselines import plain_probe
from common import TASKS, accuracy, arguments, over_seeds, pool, record, redrawn_split

from regraft.core.allocator import keep_freed_memory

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
        figures[name] = over_seeds(partial(measure, data / "tasks" / name), SEEDS, f"runs/quick-fit/{name}")
    record("quick-fit", figures)
