"""`linear` and `joined`: ridge heads on frozen, pooled stages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from regraft.data.folds import sample_by_class
from regraft.learners.probe import CVScore, fit_probe, tensors
from regraft.measure.ridge import GroupedRidgeCV
from regraft.models.out_of_distribution import MOST_REFERENCES, joint_embedding
from regraft.networks.heads import JoinedHead
from regraft.networks.pooling import CELLS
from regraft.search.automatic import search
from regraft.search.mix import Guesses, Mix, mix_of
from regraft.search.stages import best_stage, stage_verdicts
from regraft.search.task import Candidate, Embedded, Graft, Task, labelled_set


def _fit(task: Task) -> Graft:
    verdicts, source = stage_verdicts(task, task.sample), task.source
    if task.settings.head == "linear":
        source = replace(source, stages=(task.settings.cut or best_stage(verdicts, source.stages),))
    mix, trials, was_interrupted = search(task, mix_of(task, [source]))
    return replace(_graft(task, mix, verdicts), trials=trials, was_interrupted=was_interrupted)


def _graft(task: Task, mix: Mix, verdicts: dict[str, CVScore]) -> Graft:
    train, features = task.train, mix.features(task.train)
    labelled = labelled_set(train.images.labels, task.groups, task.classes)
    head, ridge = fit_probe(features, labelled, mix.shares)
    # The stated accuracy is from before the guesses: they have seen every label, and would flatter it.
    logits = mix.held_out if any(source.reader.adapted for source in mix.sources) else ridge.held_out
    if mix.guesses:
        _learn_guesses(head, features, labelled, mix.guesses, ridge.penalty)

    readings = [(source, stage) for source in mix.sources for stage in source.stages]
    compared = [i for i, (source, stage) in enumerate(readings) if not (source.reader.adapted or stage.endswith(CELLS))]

    def embedded(rows: np.ndarray) -> Embedded:
        return Embedded(train.subset(rows), joint_embedding(tensors([features[place][rows] for place in compared])))

    held_out = None
    if task.validation is not None:
        own = tensors(mix.features(task.validation))
        held_out, logits = Embedded(task.validation, joint_embedding([own[place] for place in compared])), head(own)
    elif labelled.validated.any():
        held_out, logits = embedded(np.flatnonzero(labelled.validated)), logits[labelled.validated]
    return Graft(
        [source.branch for source in mix.sources],
        head,
        next(stage for stage in reversed(mix.leader.stages) if not stage.endswith(CELLS)),
        embedded(sample_by_class(train.images.labels, MOST_REFERENCES, least_a_class=1)),
        held_out,
        logits if held_out else None,
        verdicts,
        [source for source in mix.sources if not source.reader.adapted],
        compared,
        dict(zip(map(str, mix.sources), mix.source_shares, strict=True)),
        ridge.held_out,
    )


def _learn_guesses(
    head: JoinedHead, features: Sequence[np.ndarray], labelled: GroupedRidgeCV, guesses: Guesses, penalty: float
) -> None:
    embeddings = torch.cat([head.embed(tensors(each)) for each in (features, guesses.features)])
    ridge = labelled.with_pseudo_labels(guesses.targets, guesses.weights).fit(embeddings, [penalty])
    head.classifier.load_state_dict({"weight": ridge.weight, "bias": ridge.bias})


JOINED = Candidate(_fit, {})
