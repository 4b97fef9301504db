"""The search tries what the time allows, and always holds the best candidate so far. It knows no proposal by name.

The best of many candidates looks better on the images that chose it than it is. So the cross-validation is nested:
every choice is also made without each of a few outer folds, and an image is scored by the choices that did not see it.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import RegraftError
from regraft.core.progress import say, warn
from regraft.tasks.learner import Attempt
from regraft.tasks.whole_image.learners.context import FitContext, FitResult, lowest
from regraft.tasks.whole_image.learners.ridge import Candidate, finish, first_candidate
from regraft.tasks.whole_image.search.proposal import Proposal, outer_folds, spare_seconds
from regraft.tasks.whole_image.search.proposals import QUICK, TIMED


def search(context: FitContext) -> FitResult:
    """Fit the best ridge head that the proposals lead to. After Ctrl-C, it is the best one so far."""
    task, sample = context.task, context.sample
    best = chosen = first_candidate(context, sample)
    is_timed = context.budget is not None and sample.folds.validated.any()
    folds = outer_folds(sample) if is_timed else []
    nested = [first_candidate(context, sample.without(rows)) for rows in folds]
    attempts, was_interrupted = [Attempt("the quick model", "the start", None, best.value)], False
    try:
        for propose in TIMED if is_timed else QUICK:
            if best.finished or (proposal := propose(context, best)) is None:
                continue
            if context.budget and proposal.seconds > spare_seconds(context, best):
                attempts.append(Attempt(proposal.name, f"no time: it needs about {proposal.seconds:.0f} s"))
                continue
            started = time.monotonic()
            try:
                kept, tried = _better(proposal, best)
                if proposal.is_nested:
                    nested, chosen = [_better(proposal, each)[0] for each in nested], kept
            except RegraftError as error:  # such as an encoder that cannot be downloaded
                warn(f"The search goes on without {proposal.name}. {error}")
                attempts.append(Attempt(proposal.name, "failed", time.monotonic() - started))
                continue
            best, outcome, value = kept, "kept" if kept is tried else "did not help", tried.value if tried else None
            attempts.append(Attempt(proposal.name, outcome, time.monotonic() - started, value))
            score = "" if value is None else f" ({task.metric_name} {task.metric_text(value)})"
            say(f"Tried {proposal.name}: {outcome}{score}.")
    except KeyboardInterrupt:
        warn("The search was stopped. The model is the best so far; --resume searches again, from the cache.")
        was_interrupted = True
    result = best.finished or finish(context, best, _optimism(context, chosen, folds, nested) if folds else None)
    return replace(result, attempts=attempts, was_interrupted=was_interrupted)


def _better(proposal: Proposal, best: Candidate) -> tuple[Candidate, Candidate | None]:
    """Run a proposal, and return the candidate to go on with and the one that was tried."""
    tried = proposal.run(best)
    if tried is None or proposal.least_gain is None:
        return tried or best, tried
    return (best, tried)[lowest([(1 - proposal.least_gain) * best.error, tried.error])], tried


def _optimism(
    context: FitContext, chosen: Candidate, folds: Sequence[np.ndarray], nested: Sequence[Candidate]
) -> Tensor:
    """Return what the images' out-of-fold scores owe to their own say in the choices, as (images, outputs)."""
    optimism = torch.zeros(context.probe.targets.shape)
    for rows, candidate in zip(folds, nested, strict=True):
        probe, features = candidate.with_prior(context, context.sample), context.features(candidate.branches)
        kernel = torch.tensordot(candidate.kernel_weights, probe.kernels(features), dims=1)
        optimism[probe.rows[rows]] = (chosen.out_of_fold - probe.ridge.fit_kernel(kernel)[0])[rows]
    return optimism
