"""`update` beside one `fit` on all the images: in accuracy on the six tasks, and in cost on a model of 2,000 images."""

import resource
from pathlib import Path

import numpy as np
from common import TASKS, arguments, as_files, cache_in, command, empty_cache, record

import regraft
from regraft.core.allocator import keep_freed_memory

SEEDS = range(2)
UPDATES = 10
OLD_IMAGES, NEW_IMAGES = 2000, 10


def in_steps(files, labels, steps, test):
    """The test accuracy after a fit on the first step's rows, and an update for each further step."""
    first, *middle, last = ((list(files[rows]), list(labels[rows])) for rows in steps)
    model = regraft.fit(*first)
    for step in middle:
        model = regraft.update(model, *step)
    return regraft.update(model, *last, test=test).test.accuracy


def accuracy(data):
    """A seed draws the classes that come first, and the order of the images. Half of those come with the updates."""
    figures = {}
    for name in TASKS:
        train, test = sorted((data / "tasks" / name).glob("train/*/*")), data / "tasks" / name / "test"
        files, labels = np.array(list(map(str, train))), np.array([file.parent.name for file in train])
        figures[name] = {"one fit": regraft.fit(list(files), list(labels), test=test).test.accuracy}
        for seed in SEEDS:
            random = np.random.default_rng(seed)
            classes, order = random.permutation(np.unique(labels)), random.permutation(len(files))
            is_first, half = np.isin(labels, classes[: len(classes) // 2]), len(files) // 2
            arms = {
                "half the classes, then the rest": [is_first, ~is_first],
                "ten updates": [order[:half], *np.array_split(order[half:], UPDATES)],
            }
            for arm, steps in arms.items():
                figures[name].setdefault(arm, []).append(in_steps(files, labels, steps, test))
    return figures


def cpu_seconds(*words):
    """What a command takes, with its start and its report."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command(*words)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def cost(data):
    """Both commands start with an empty cache. The fit that is timed is the old model's, so it has ten images fewer."""
    with empty_cache() as folder:
        as_files(data / "imagenette96" / "train.parquet", OLD_IMAGES // 10, folder / "old")
        as_files(data / "imagenette96" / "test.parquet", NEW_IMAGES // 10, folder / "new")
        fit = cpu_seconds("fit", folder / "old", "--out", folder / "model")
        with cache_in(folder / "other"):
            update = cpu_seconds("update", folder / "model", folder / "new", "--out", folder / "updated")
        kept = Path(folder, "model", "learnt.npz").stat().st_size
    return {"fit CPU seconds": fit, "update CPU seconds": update, "ratio": update / fit, "kept MB": kept / 1e6}


if __name__ == "__main__":
    parser, parts = arguments(__doc__), {"accuracy": accuracy, "cost": cost}
    parser.add_argument("part", choices=parts)
    given = parser.parse_args()
    keep_freed_memory()
    record(f"update-{given.part}", parts[given.part](given.data))
