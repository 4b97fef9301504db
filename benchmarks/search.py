"""`fit` with and without the search, on splits redrawn from each task's train/ and unlabelled/. No test image is read.

The search gets all the time that it wants, but only the steps that it takes first: SigLIP, dropping a branch,
the classes' names and self-training. It resumes from runs/search.
"""

from functools import cache, partial
from unittest import mock

import numpy as np
from baselines import plain_probe
from common import TASKS, accuracy, arguments, over_seeds, pool, record, redrawn_split

from regraft.core.allocator import keep_freed_memory
from regraft.features.extraction import FeatureExtractor
from regraft.tasks.whole_image.search import loop
from regraft.tasks.whole_image.search.proposals import TIMED, encoders, names, pruning, self_training

SEEDS = range(3)
FIRST_STEPS = [*TIMED[:2], pruning.propose, names.propose, self_training.propose]


def measure(task, seed):
    files, labels = pool(task)
    train, unlabelled, scored = redrawn_split(task, labels, np.random.default_rng(seed))
    half = np.concatenate([(own := train[labels[train] == name])[: -(-len(own) // 2)] for name in np.unique(labels)])
    more = {"time": "1h", "unlabelled": files[unlabelled].tolist()}
    return {
        "probe": plain_probe(*([list(files[rows]), list(labels[rows])] for rows in (train, scored))),
        "no flags": accuracy(files, labels, train, scored),
        "search": accuracy(files, labels, train, scored, **more),
        "half the labels": accuracy(files, labels, half, scored, **more),
    }


def timed_once(seconds_per_image):
    """Each encoder's pace is measured in the first fit, and not again in every later one."""
    paces = {}

    def pace(extractor, branch, store):
        if (name := branch.encoder.spec.origin) not in paces:
            paces[name] = seconds_per_image(extractor, branch, store)
        return paces[name]

    return pace


if __name__ == "__main__":
    data, figures = arguments(__doc__).parse_args().data, {}
    keep_freed_memory()
    with (
        mock.patch.object(loop, "TIMED", FIRST_STEPS),
        mock.patch.object(encoders, "open_encoder", cache(encoders.open_encoder)),
        mock.patch.object(FeatureExtractor, "seconds_per_image", timed_once(FeatureExtractor.seconds_per_image)),
    ):
        for name in TASKS:
            figures[name] = over_seeds(partial(measure, data / "tasks" / name), SEEDS, f"runs/search/{name}")
    record("search", figures)
