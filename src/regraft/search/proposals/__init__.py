"""What the search tries, in order: the cheap and often useful first. Each proposes one change to the best mix."""

from collections.abc import Callable, Sequence
from functools import partial

from regraft.search.mix import Mix, Proposal
from regraft.search.proposals import adaptation, cells, encoders, self_training, views
from regraft.search.task import Task

Propose = Callable[[Task, Mix], Proposal | None]

QUICK: Sequence[Propose] = [self_training.propose]
TIMED: Sequence[Propose] = [
    cells.propose,
    partial(encoders.propose, "resnet50.a1_in1k", size=160, cost=0.35, width=3904),
    partial(encoders.propose, "facebook/dinov2-base", size=224, cost=3.2, width=3840),
    partial(views.propose, "zoomed"),
    partial(views.propose, "mirrored"),
    encoders.propose_larger,
    # These two come last: what they add has seen the labels, so nothing can be judged on top of it.
    adaptation.propose,
    self_training.propose,
]
