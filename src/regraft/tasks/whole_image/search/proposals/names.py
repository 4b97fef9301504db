"""The classes' names as a prior, through the text tower of an encoder that has learnt from captions."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from regraft.core.text import printable
from regraft.features.branch import Branch
from regraft.features.extraction import tensors
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.encoders.published import SIGLIP
from regraft.networks.encoders.text_tower import caption_embeddings
from regraft.networks.heads import standardising_head
from regraft.tasks.learner import OPERATIONS_A_SECOND
from regraft.tasks.whole_image.learners.context import FitContext, lowest
from regraft.tasks.whole_image.learners.ridge import Candidate, NamePrior, candidate_of
from regraft.tasks.whole_image.search.proposal import Proposal

_STRENGTHS = (0.05, 0.1, 0.15, 0.2)  # the spread of the prior's scores, beside targets of 0 and 1
_OPENING_SECONDS = 2.0
_OPERATIONS_A_NAME = 1.1e10


def propose(context: FitContext, best: Candidate) -> Proposal | None:
    if not context.task.is_single_label or _place_of_siglip(best) is None:
        return None
    names = [re.sub(r"[_.-]+", " ", printable(name)) for name in context.task.classes]
    captions = cache(lambda: caption_embeddings([f"a photo of {name}" for name in names]))
    seconds = _OPENING_SECONDS + len(names) * _OPERATIONS_A_NAME / OPERATIONS_A_SECOND
    return Proposal("reading the classes' names", seconds, lambda each: _with_names(context, each, captions()))


def with_branches(context: FitContext, candidate: Candidate, branches: Sequence[Branch]) -> Candidate:
    """Return the candidate on other branches. It goes on reading the names if it did, and if SigLIP is among them."""
    plain, prior = candidate_of(context, replace(candidate.probe, offsets=None), branches), candidate.name_prior
    return (prior and _with_names(context, plain, prior.directions)) or plain


def _place_of_siglip(candidate: Candidate) -> int | None:
    """Return the place among all stages of the one that lies in the captions' space."""
    stages = [(branch.encoder.spec.origin, stage) for branch in candidate.branches for stage in branch.stages]
    return stages.index((SIGLIP, POOLED)) if (SIGLIP, POOLED) in stages else None


def _with_names(context: FitContext, best: Candidate, captions: Tensor) -> Candidate | None:
    if (place := _place_of_siglip(best)) is None:
        return None
    features = context.features(best.branches)
    head = standardising_head(tensors([features[place]]), len(captions))
    # The head divides each channel by its spread, and the captions are to meet the channels as they were.
    weight = (captions - captions.mean(dim=0)) * head.get_buffer("standardise.0.spread")
    head.classifier.load_state_dict({"weight": weight, "bias": torch.zeros(len(captions))})
    prior = NamePrior(place, head)
    scores = prior(features)[best.probe.rows]

    kernel = torch.tensordot(best.kernel_weights, best.probe.kernels(features), dims=1)
    factors = [strength / (float(scores.std()) + 1e-6) for strength in _STRENGTHS]
    probes = [replace(best.probe, offsets=factor * scores) for factor in factors]
    out_of_fold, errors = zip(*(probe.ridge.fit_kernel(kernel) for probe in probes), strict=True)
    chosen = lowest(errors)
    head.classifier.weight.mul_(factors[chosen])
    return replace(best, name_prior=prior, probe=probes[chosen], out_of_fold=out_of_fold[chosen])
