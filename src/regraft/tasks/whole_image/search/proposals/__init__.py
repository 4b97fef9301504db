"""What the search tries, in the order of the gain to expect from a second. Each changes the best candidate so far."""

from collections.abc import Sequence
from functools import partial

from regraft.networks.encoders.published import SIGLIP
from regraft.tasks.whole_image.search.proposal import Propose, unless_faultless
from regraft.tasks.whole_image.search.proposals import (
    adaptation,
    encoders,
    names,
    other_heads,
    pooling,
    pruning,
    self_training,
)

QUICK: Sequence[Propose] = [self_training.propose]
TIMED: Sequence[Propose] = [
    pooling.propose_cells,
    partial(encoders.propose, SIGLIP, sizes=(224, 160), cost=2.9, width=3840),
    names.propose,  # before any rival network, which must beat SigLIP with the names
    partial(encoders.propose, "facebook/dinov2-base", sizes=(224, 154), cost=3.2, width=3840),
    partial(encoders.propose, "resnet50.a1_in1k", sizes=(160,), cost=0.7, width=3904),
    partial(encoders.propose_large, "facebook/dinov2-large", sizes=(224,), cost=11, width=5120),
    *(unless_faultless(partial(pooling.propose_view, view)) for view in ("turned", "zoomed", "mirrored")),
    unless_faultless(encoders.propose_larger),
    pruning.propose,
    pruning.propose_cut,
    # From here on the branches are settled, and the rest must beat the result.
    other_heads.propose_patches,
    other_heads.propose_fine_tuning,
    # These two come last. What they add has seen every label, so nothing can be cross-validated on top of it.
    adaptation.propose,
    self_training.propose,
]
