"""The search tries what the time allows, and always holds the best candidate so far. It knows no proposal by name.

The best of many candidates looks better on the images that chose it than it is. So the cross-validation is nested:
every choice is also made without each of a few outer folds, and an image is scored by the choices that did not see it.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from regraft.core.errors import RegraftError
from regraft.core.progress import say, warn
from regraft.tasks.learner import MARGIN, Attempt
from regraft.tasks.whole_image.learners.context import FitContext, FitResult, lowest
from regraft.tasks.whole_image.learners.ridge import Candidate, finish, first_candidate
from regraft.tasks.whole_image.search.proposal import OutOfTimeError, Proposal, outer_folds, require_time, spare_seconds
from regraft.tasks.whole_image.search.proposals import QUICK, TIMED

_FAILED = "failed"
_SPARE_SHARE = 0.1  # of the limit. With less left, the clock may have cut the last step short.


def search(context: FitContext) -> FitResult:
    """Fit the best ridge head that the proposals lead to. After Ctrl-C, it is the best one so far."""
    task, sample = context.task, context.sample
    best = chosen = first_candidate(context, sample)
    is_timed = context.budget is not None and sample.folds.validated.any()
    folds = outer_folds(sample) if is_timed else []
    nested = [first_candidate(context, sample.without(rows)) for rows in folds]
    attempts, outlook, was_interrupted = [Attempt("the quick model", "the start", None, best.value)], "", False
    try:
        for propose in TIMED if is_timed else QUICK:
            if best.finished or (proposal := propose(context, best)) is None:
                continue
            started = time.monotonic()
            try:
                require_time(context, best, proposal.seconds)
                kept, tried = _better(proposal, best)
                if proposal.is_nested:
                    nested, chosen = [_better(proposal, each)[0] for each in nested], kept
            except OutOfTimeError as error:
                attempts.append(Attempt(proposal.name, f"no time: it needs about {error.seconds:.0f} s"))
                minutes = math.ceil(((context.settings.time or 0) + MARGIN * error.lacking) / 60)
                outlook = outlook or f"With about --time {minutes}m, the search could also try {proposal.name}."
                continue
            except RegraftError as error:  # such as an encoder that cannot be downloaded
                warn(f"The search goes on without {proposal.name}. {error}")
                attempts.append(Attempt(proposal.name, _FAILED, time.monotonic() - started))
                continue
            best, outcome, value = kept, "kept" if kept is tried else "did not help", tried.value if tried else None
            attempts.append(Attempt(proposal.name, outcome, time.monotonic() - started, value))
            score = "" if value is None else f" ({task.metric_name} {task.metric_text(value)})"
            say(f"Tried {proposal.name}: {outcome}{score}.")
        if is_timed and (outlook := outlook or _ended_early(context, best, attempts)):
            say(outlook)
    except KeyboardInterrupt:
        warn("The search was stopped. The model is the best so far; --resume searches again, from the cache.")
        was_interrupted = True
    result = best.finished or finish(context, best, _optimism(context, chosen, folds, nested) if folds else None)
    return replace(result, attempts=attempts, outlook=outlook, was_interrupted=was_interrupted)


def _ended_early(context: FitContext, best: Candidate, attempts: Sequence[Attempt]) -> str:
    """Return a sentence for a search that has tried everything with time to spare, and otherwise none."""
    has_failed = any(attempt.outcome == _FAILED for attempt in attempts)
    if has_failed or spare_seconds(context, best) < _SPARE_SHARE * (context.settings.time or 0):
        return ""
    return "The search has tried every change that suits these images, so more time is unlikely to help."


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
