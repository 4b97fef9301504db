"""The leading source's features, averaged over one more view. One that changes the label loses when it is judged."""

from dataclasses import replace

from regraft.search.costs import adding_seconds
from regraft.search.mix import Mix, Proposal, mix_of
from regraft.search.proposals.self_training import reserved_seconds
from regraft.search.task import Task

_LEAST_GAIN = 0.02  # a view makes every prediction slower


def propose(view: str, task: Task, best: Mix) -> Proposal:
    leader, pace = best.leader, best.leader.reader.pace(task.train)
    sources = [replace(leader, views=(*leader.views, view)) if each is leader else each for each in best.sources]
    seconds = adding_seconds(task, best, pace) + reserved_seconds(task, best.pace(task) + pace)
    name = f"a {view} view for {leader.reader.encoder.spec.origin}"
    return Proposal(name, seconds, lambda: mix_of(task, sources), _LEAST_GAIN)
