"""What the search's LoRA gains with its projector, without it, and on pseudo-labels too. No test image is read.

The adapted network is always kept here, without the search's trial runs. It resumes from runs/adaptation.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from common import arguments, let_write_cache, over_seeds, pool, record, redrawn_split

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.data.sources import open_splits
from regraft.data.store import build_store
from regraft.features.branch import Branch
from regraft.networks.projector import Projector
from regraft.tasks.whole_image.search import loop
from regraft.tasks.whole_image.search.proposal import Proposal
from regraft.tasks.whole_image.search.proposals import adaptation

TASKS, SEEDS = ("aerial", "characters"), range(3)
SIZE = 98  # that of the search's brief plan
WEIGHTS = (0.2, 0.5, 0.8)  # of the adapted branch in the head


def adapting(files, labels, layout):
    """A step of the search that adapts to these images the first time, and joins that branch in at any weight."""
    branches = []

    def propose(weight, context, best):
        if not branches:
            store = build_store(open_splits(list(files), list(labels))["train"].labelled(), context.train.side)
            with mock.patch.object(adaptation, "Projector", partial(Projector, layout=layout)):
                own, rows = replace(context, train=store), np.arange(len(store))
                adapted = adaptation.adapted_branch(own, best, rows, adaptation.BRIEF)
            # Without `is_adapted`, the branch's features are cached from one weight to the next.
            branches.append(Branch(adapted.encoder, adapted.stages))
        return Proposal("adapting", 0, partial(adaptation.joined, branch=branches[0], weight=weight), None, False)

    return propose


def measure(task, arm, seed):
    """`others` is every image but the labelled ones, and `unseen` those of them that never get a pseudo-label."""
    files, labels = pool(task)
    train, unlabelled, unseen = redrawn_split(task, labels, np.random.default_rng(seed))
    fit = partial(regraft.fit, files[train].tolist(), labels[train], size=SIZE, seed=seed)
    taught, scored = (files[train], labels[train]), {"unseen": unseen}
    if arm == "pseudo-labels":
        more = files[unlabelled].tolist()
        taught = [*files[train], *more], [*labels[train], *(row.label for row in fit(unlabelled=more).predict(more))]
    else:
        scored["others"] = np.append(unlabelled, unseen)

    def scores(model):
        let_write_cache(model)
        found = {name: regraft.evaluate(model, files[rows].tolist(), labels[rows]) for name, rows in scored.items()}
        return {f"{name} {key}": getattr(own, key) for name, own in found.items() for key in ("accuracy", "loss")}

    if arm == "frozen":
        return scores(fit())
    figures, propose = {}, adapting(*taught, layout="none" if arm == "none" else "mlp")
    for weight in WEIGHTS:
        with mock.patch.object(loop, "TIMED", [partial(propose, weight)]):
            figures |= {f"{key} at {weight}": value for key, value in scores(fit(time="1h")).items()}
    return figures


if __name__ == "__main__":
    data, figures = arguments(__doc__).parse_args().data, {}
    keep_freed_memory()
    for arm in ("frozen", "mlp", "none", "pseudo-labels"):
        figures[arm] = {}
        for name in TASKS:
            run = partial(measure, data / "tasks" / name, arm)
            figures[arm][name] = over_seeds(run, SEEDS, f"runs/adaptation/{name} {arm}")
    record("adaptation", figures)
