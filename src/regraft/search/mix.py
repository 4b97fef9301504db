"""A mix of sources for the joined head, and how it does on held-out images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.data.store import PixelStore
from regraft.learners.probe import CVScore, standardised_head, tensors, verdict_of
from regraft.measure.ridge import GroupedRidgeCV
from regraft.search.sources import Source
from regraft.search.task import Task

_GREEDY_STEPS = 6  # with few labels a free search overfits, so the even mix keeps about half of the say
_STEP = 0.2  # of the even mix
_TRIED_A_STEP = 6


class Guesses(NamedTuple):
    """Unlabelled images that the head also learns from."""

    features: Sequence[np.ndarray]
    targets: Tensor
    weights: Tensor


@dataclass(frozen=True, eq=False)
class Mix:
    sources: Sequence[Source]
    shares: Tensor  # of each stage of each source
    held_out: Tensor  # scores for the task's sample
    verdict: CVScore
    guesses: Guesses | None = None

    def features(self, store: PixelStore) -> list[np.ndarray]:
        return features_of(self.sources, store)

    def pace(self, task: Task) -> float:
        """Seconds an image."""
        return sum(source.reader.pace(task.train) * len(source.views) for source in self.sources)

    @property
    def source_shares(self) -> list[float]:
        return [float(part.sum()) for part in self.shares.split([len(source.stages) for source in self.sources])]

    @property
    def leader(self) -> Source:
        return self.sources[int(np.argmax(self.source_shares))]


class Proposal(NamedTuple):
    """One thing for the search to try."""

    name: str
    seconds: float  # that it is likely to take, with what it adds to the work that follows
    run: Callable[[], Mix | None]  # None if it turns out to have nothing to offer
    # The prior for the simpler model: the share by which the held-out error must fall.
    # None for a proposal that has made sure itself that it does no harm.
    least_gain: float | None = 0.005


def features_of(sources: Sequence[Source], store: PixelStore) -> list[np.ndarray]:
    return [values for source in sources for values in source(store)]


def kernels_of(features: Sequence[np.ndarray], rows: np.ndarray) -> Tensor:
    """(stages, rows, rows): the cosines that the joined head sees."""
    sampled = [values[rows] for values in features]
    return torch.stack([each @ each.T for each in standardised_head(sampled, 1).unit_vectors(tensors(sampled))])


def mix_of(task: Task, sources: Sequence[Source]) -> Mix:
    rows, labelled = task.sample
    kernels = kernels_of(features_of(sources, task.train), rows)
    shares = joined_shares(kernels, labelled)
    held_out, error = labelled.kernel_fit(torch.tensordot(shares, kernels, dims=1))
    return Mix(sources, shares, held_out, verdict_of(held_out, error, labelled))


def joined_shares(kernels: Tensor, labelled: GroupedRidgeCV) -> Tensor:
    """Start from an even mix of the kernels, and add one more part of one of them while that lowers the error."""

    def error_of(parts: Tensor) -> float:
        return labelled.kernel_fit(torch.tensordot(parts / parts.sum(), kernels, dims=1))[1]

    parts, extras = torch.full((len(kernels),), 1 / len(kernels)), list(_STEP * torch.eye(len(kernels)))
    error = error_of(parts)
    for _ in range(_GREEDY_STEPS if labelled.validated.any() and len(parts) > 1 else 0):
        trials = sorted(((error_of(parts + extra), extra) for extra in extras), key=lambda trial: trial[0])
        if trials[0][0] >= error:
            break
        error, parts, extras = trials[0][0], parts + trials[0][1], [extra for _, extra in trials[:_TRIED_A_STEP]]
    return parts / parts.sum()
