"""What the search's LoRA gains with its projector, without it, and on pseudo-labels too. No test image is read.

The adapted network is always kept here, without the search's trial runs. It resumes from runs/adaptation.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from common import accuracy, arguments, pool, record, redrawn_split, remembered

import regraft
from regraft.base.allocator import keep_freed_memory
from regraft.data.sources import open_splits
from regraft.data.store import build_store
from regraft.networks.projector import Projector
from regraft.search import loop
from regraft.search.proposal import Proposal
from regraft.search.proposals import adaptation

TASKS, SEEDS = ("aerial", "characters"), range(3)
SIZE, STEPS = 98, 45  # the search's own 168 px and 90 steps take six times as long
WEIGHTS = {"joined": adaptation._KERNEL_WEIGHT, "alone": 0.999}


def adapted(score, files, labels, layout):
    """Adapt once to these images, and score the branch at each of its weights in the head."""
    branches = []

    def propose(weight, context, best):
        if not branches:
            store = build_store(open_splits(list(files), list(labels))["train"].labelled(), context.train.side)
            with mock.patch.object(adaptation, "Projector", partial(Projector, layout=layout)):
                rows = np.arange(len(store))
                branches.append(adaptation._adapted_branch(replace(context, train=store), best, rows, STEPS))
        return Proposal("adapting", 0, partial(adaptation._joined, best, branches[0], weight), None)

    figures = {}
    for name, weight in WEIGHTS.items():
        with mock.patch.object(loop, "TIMED", [partial(propose, weight)]):
            figures[name] = score(time="1h")
    return figures


def measure(task, seed, arm):
    files, labels = pool(task)
    train, unlabelled, scored = redrawn_split(task, labels, np.random.default_rng(seed))
    score = partial(accuracy, files, labels, train, scored, size=SIZE, seed=seed)
    if arm == "frozen":
        return {"alone": score()}
    if arm == "pseudo-labels":
        more = files[unlabelled].tolist()
        guesses = regraft.fit(files[train].tolist(), labels[train], size=SIZE, unlabelled=more).predict(more)
        return adapted(score, [*files[train], *more], [*labels[train], *(row.label for row in guesses)], "mlp")
    return adapted(score, files[train], labels[train], layout=arm)


if __name__ == "__main__":
    data, figures = arguments(__doc__).parse_args().data, {}
    keep_freed_memory()
    for arm in ("frozen", "mlp", "none", "pseudo-labels"):
        figures[arm] = {}
        for name in TASKS:
            runs = (Path(f"runs/adaptation/{name} {arm} {seed}.json") for seed in SEEDS)
            rows = [
                remembered(run, partial(measure, data / "tasks" / name, seed, arm)) for seed, run in enumerate(runs)
            ]
            figures[arm][name] = {key: [row[key] for row in rows] for key in rows[0]}
    record("adaptation", figures)
