"""The search tries what the time allows, and always holds the best candidate so far. It knows no proposal by name."""

import time
from dataclasses import replace

from regraft.core.errors import RegraftError
from regraft.core.processes import broadcast
from regraft.core.progress import say, warn
from regraft.tasks.learner import Attempt
from regraft.tasks.whole_image.learners.context import FitContext, FitResult
from regraft.tasks.whole_image.learners.ridge import Candidate, finish, first_candidate
from regraft.tasks.whole_image.search.proposal import Proposal, spare_seconds
from regraft.tasks.whole_image.search.proposals import QUICK, TIMED


def search(context: FitContext) -> FitResult:
    """Fit the best ridge head that the proposals lead to. After Ctrl-C, it is the best one so far."""
    best = first_candidate(context)
    attempts = [Attempt("the quick model", "the start", None, best.score.value)]
    was_interrupted = False
    try:
        for propose in TIMED if context.budget and best.score.images else QUICK:
            if (proposal := propose(context, best)) is None:
                continue
            if context.budget and broadcast(proposal.seconds > spare_seconds(context, best)):
                attempts.append(Attempt(proposal.name, f"no time: it needs about {proposal.seconds:.0f} s"))
                continue
            best, attempt = _attempt(proposal, best)
            attempts.append(attempt)
            task = context.task
            score = "" if attempt.score is None else f" ({task.metric_name} {task.metric_text(attempt.score)})"
            say(f"Tried {attempt.name}: {attempt.outcome}{score}.")
            if best.finished:
                break
    except KeyboardInterrupt:
        warn("The search was stopped. The model is the best so far; --resume searches again, from the cache.")
        was_interrupted = True
    return replace(best.finished or finish(context, best), attempts=attempts, was_interrupted=was_interrupted)


def _attempt(proposal: Proposal, best: Candidate) -> tuple[Candidate, Attempt]:
    """Run a proposal, and return the better of the two candidates with a record of what happened."""
    started = time.monotonic()
    try:
        candidate = proposal.run()
    except RegraftError as error:  # such as an encoder that cannot be downloaded
        warn(f"The search goes on without {proposal.name}. {error}")
        return best, Attempt(proposal.name, "failed", time.monotonic() - started)
    seconds = time.monotonic() - started
    if candidate is None:
        return best, Attempt(proposal.name, "did not help", seconds)
    if proposal.least_gain is None or broadcast(candidate.score.error < (1 - proposal.least_gain) * best.score.error):
        return candidate, Attempt(proposal.name, "kept", seconds, candidate.score.value)
    return best, Attempt(proposal.name, "did not help", seconds, candidate.score.value)
