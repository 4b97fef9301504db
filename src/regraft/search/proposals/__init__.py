"""What the search tries, in order: the cheap and often useful first. Each proposes one change to the best candidate."""

from collections.abc import Sequence
from functools import partial

from regraft.search.proposal import Propose
from regraft.search.proposals import adaptation, encoders, patches, pooling, self_training

QUICK: Sequence[Propose] = [self_training.propose]
TIMED: Sequence[Propose] = [
    pooling.propose_cells,
    partial(encoders.propose, "resnet50.a1_in1k", size=160, cost=0.35, width=3904),
    partial(encoders.propose, "facebook/dinov2-base", size=224, cost=3.2, width=3840),
    partial(pooling.propose_view, "zoomed"),
    partial(pooling.propose_view, "mirrored"),
    encoders.propose_larger,
    patches.propose,
    # These two come last. What they add has seen every label, so nothing can be cross-validated on top of it.
    adaptation.propose,
    self_training.propose,
]
