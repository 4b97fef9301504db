"""The classes' names as a prior, through the text tower of an encoder that has learnt from captions."""

import re
from dataclasses import replace

import torch

from regraft.core.processes import broadcast
from regraft.core.text import printable
from regraft.features.extraction import tensors
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.encoders.published import SIGLIP
from regraft.networks.encoders.text_tower import caption_embeddings
from regraft.networks.heads import standardising_head
from regraft.tasks.learner import OPERATIONS_A_SECOND
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.learners.ridge import Candidate, NamePrior
from regraft.tasks.whole_image.search.proposal import Proposal

_STRENGTHS = (0.05, 0.1, 0.15, 0.2)  # the spread of the prior's scores, beside targets of 0 and 1
_OPENING_SECONDS = 2.0
_OPERATIONS_A_NAME = 1.1e10


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    stages = [(branch.encoder.spec.origin, stage) for branch in best.branches for stage in branch.stages]
    if not context.task.is_single_label or (SIGLIP, POOLED) not in stages:
        return None
    seconds = _OPENING_SECONDS + len(context.task.classes) * _OPERATIONS_A_NAME / OPERATIONS_A_SECOND
    return Proposal("reading the classes' names", seconds, lambda: _run(context, best, stages.index((SIGLIP, POOLED))))


def _run(context: FitContext, best: Candidate, place: int) -> Candidate:
    features, sample = context.features(best.branches), context.sample
    names = [re.sub(r"[_.-]+", " ", printable(name)) for name in context.task.classes]
    captions = caption_embeddings([f"a photo of {name}" for name in names])
    head = standardising_head(tensors([features[place]]), len(names))
    # The head divides each channel by its spread, and the captions are to meet the channels as they were.
    weight = (captions - captions.mean(dim=0)) * head.get_buffer("standardise.0.spread")
    head.classifier.load_state_dict({"weight": weight, "bias": torch.zeros(len(names))})
    prior = NamePrior(place, head)
    scores = prior(features)[sample.rows]

    kernel = torch.tensordot(best.kernel_weights, sample.kernels(features), dims=1)
    factors = [strength / (float(scores.std()) + 1e-6) for strength in _STRENGTHS]
    probes = [replace(sample, offsets=factor * scores) for factor in factors]
    fits = [probe.ridge.fit_kernel(kernel) for probe in probes]
    chosen = broadcast(min(range(len(fits)), key=lambda place: fits[place][1]))
    head.classifier.weight.mul_(factors[chosen])
    out_of_fold, error = fits[chosen]
    return replace(
        best, name_prior=prior, probe=probes[chosen], out_of_fold=out_of_fold, score=sample.score(out_of_fold, error)
    )
