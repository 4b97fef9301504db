"""The search: it tries what the time allows, and always holds the best mix so far. It knows no proposal by name."""

import time
from collections.abc import Iterator

from regraft.base.errors import RegraftError
from regraft.base.progress import say, warn
from regraft.base.text import percent
from regraft.runtime.processes import broadcast
from regraft.search.costs import spare_seconds
from regraft.search.mix import Mix, Proposal
from regraft.search.proposals import QUICK, TIMED
from regraft.search.task import Task, Trial


def search(task: Task, best: Mix) -> tuple[Mix, list[Trial], bool]:
    """The best mix, what was tried, and whether Ctrl-C ended it."""
    trials = [Trial(str(best.sources[0]), "the start", best.sources[0].reader.seconds, best.verdict.accuracy)]

    def proposals() -> Iterator[Proposal]:
        for propose in TIMED if task.budget and best.verdict.images else QUICK:
            if proposal := propose(task, best):
                yield proposal

    try:
        for proposal in proposals():
            if task.budget and broadcast(proposal.seconds > spare_seconds(task, best)):
                trials.append(Trial(proposal.name, f"no time: it needs about {proposal.seconds:.0f} s"))
                continue
            best, trial = _tried(proposal, best)
            trials.append(trial)
            score = "" if trial.accuracy is None else f"{percent(trial.accuracy)} held out, "
            say(f"Tried {trial.name}: {score}{trial.outcome}.")
    except KeyboardInterrupt:
        warn("The search was stopped. The model is the best so far; --resume searches again, from the cache.")
        return best, trials, True
    return best, trials, False


def _tried(proposal: Proposal, best: Mix) -> tuple[Mix, Trial]:
    started = time.monotonic()
    try:
        mix = proposal.run()
    except RegraftError as error:  # such as an encoder that cannot be downloaded
        warn(f"The search goes on without {proposal.name}. {error}")
        return best, Trial(proposal.name, "failed", time.monotonic() - started)
    seconds = time.monotonic() - started
    if mix is None:
        return best, Trial(proposal.name, "dropped", seconds)
    if proposal.least_gain is None:
        return mix, Trial(proposal.name, "kept", seconds)
    is_kept = broadcast(mix.verdict.error < (1 - proposal.least_gain) * best.verdict.error)
    return mix if is_kept else best, Trial(
        proposal.name, "kept" if is_kept else "dropped", seconds, mix.verdict.accuracy
    )
