"""`linear` and `joined`: ridge heads on frozen, pooled stages. They cost one pass over the images."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from regraft.data.splits import sample_by_class
from regraft.fitted.classifier import Branch
from regraft.fitted.familiarity import MOST_REFERENCES
from regraft.measure.ridge import LeaveOut
from regraft.protocols.features import Extractor
from regraft.protocols.probe import Verdict, fit_probe, standardised_head, tensors
from regraft.search.stages import best_stage, search_sample, stage_verdicts, vector_pooling
from regraft.search.task import Candidate, Embedded, Graft, Task

_GREEDY_STEPS = 6  # with few labels a free search overfits, so the even mix keeps about half of the say

Chooser = Callable[[dict[str, Verdict], Sequence[np.ndarray], LeaveOut], dict[str, float]]


def _fit_linear(task: Task) -> Graft:
    return _fit(task, lambda verdicts, *_: {task.settings.cut or best_stage(verdicts, list(verdicts)): 1.0})


def _fit_joined(task: Task) -> Graft:
    return _fit(task, lambda verdicts, *sample: dict(zip(verdicts, joined_shares(*sample).tolist(), strict=True)))


def joined_shares(features: Sequence[np.ndarray], labelled: LeaveOut) -> Tensor:
    """Start from an even mix of the stages' kernels, and add one more part of a stage while that lowers the error."""
    vectors = standardised_head(features, labelled.classes).unit_vectors(tensors(features))
    kernels = torch.stack([each @ each.T for each in vectors])

    def error_of(parts: Tensor) -> float:
        return labelled.kernel_error(torch.tensordot(parts / parts.sum(), kernels, dims=1))

    parts = torch.ones(len(kernels))
    error = error_of(parts)
    for _ in range(_GREEDY_STEPS if labelled.validated.any() and len(parts) > 1 else 0):
        trials = [(error_of(parts + extra), parts + extra) for extra in torch.eye(len(parts))]
        if (best := min(trials, key=lambda trial: trial[0]))[0] >= error:
            break
        error, parts = best
    return parts / parts.sum()


def _fit(task: Task, choose_shares: Chooser) -> Graft:
    encoder, train = task.encoder, task.train
    stages = encoder.stages_through(task.settings.cut or encoder.stages[-1])
    pooling = vector_pooling(stages)
    features = Extractor(encoder, task.inference, stages, pooling)(train)

    rows, sample = search_sample(task, np.arange(len(train)))
    sampled = [values[rows] for values in features]
    verdicts = stage_verdicts(stages, sampled, sample)
    shares = choose_shares(verdicts, sampled, sample)

    features = [features[stages.index(stage)] for stage in shares]
    labelled = LeaveOut(train.images.labels, task.groups, task.classes)
    head, ridge = fit_probe(features, labelled, torch.tensor(list(shares.values())))

    def embedded(rows: np.ndarray) -> Embedded:
        return Embedded(train.subset(rows), head.embed(tensors([values[rows] for values in features])))

    held_out, logits = None, None
    if task.validation is not None:
        embeddings = head.embed(tensors(Extractor(encoder, task.inference, list(shares), pooling)(task.validation)))
        held_out, logits = Embedded(task.validation, embeddings), head.classifier(embeddings)
    elif labelled.validated.any():
        held_out, logits = embedded(np.flatnonzero(labelled.validated)), ridge.held_out[labelled.validated]
    references = embedded(sample_by_class(train.images.labels, MOST_REFERENCES, least_a_class=1))
    branch = Branch(encoder, list(shares), pooling)
    return Graft(branch, head, branch.stages[-1], references, held_out, logits, verdicts, shares)


LINEAR = Candidate(_fit_linear, {})
JOINED = Candidate(_fit_joined, {})
