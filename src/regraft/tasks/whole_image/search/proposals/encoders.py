"""Another encoder, or the same one on larger images, beside the best candidate's branches or in their place."""

from collections.abc import Callable, Sequence
from functools import cache

from regraft.core.settings import EncoderSettings
from regraft.data.store import typical_side
from regraft.features.branch import Branch
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.encoders.opening import open_encoder
from regraft.tasks.learner import MARGIN
from regraft.tasks.whole_image.learners.context import FitContext
from regraft.tasks.whole_image.learners.ridge import Candidate
from regraft.tasks.whole_image.search.proposal import (
    Proposal,
    adding_seconds,
    is_worth_its_size,
    require_time,
    reserved_seconds,
    spare_seconds,
)
from regraft.tasks.whole_image.search.proposals.names import with_branches

_OPENING_SECONDS = 2.5  # for an encoder three times as costly as the default one
_LABELS_FOR_A_LARGE_ENCODER = 2000
_ENLARGEMENT = 1.5


def propose(
    name: str, context: FitContext, best: Candidate, *, sizes: Sequence[int], cost: float, width: int
) -> Proposal | None:
    """Propose the encoder at the first of the sizes that the time allows.

    `cost` is its time for an image, as a multiple of the default encoder's at the same size.
    """
    settings = context.settings
    if context.pinned.keys() & {"encoder", "cut"} or settings.scratch or settings.head == "linear":
        return None
    for size in [settings.size] if settings.size else sizes:
        pace = cost * (size / context.branch.size) ** 2 * context.seconds_per_image(context.branch)
        seconds = _OPENING_SECONDS + _replacing_seconds(context, best, pace, [(width,)])
        if any(branch.encoder is not context.encoder for branch in best.branches):  # a third adds less than the second
            seconds += reserved_seconds(context, best, pace)
        if seconds <= spare_seconds(context, best):
            break
    run = adding(context, best, EncoderSettings(encoder=name, size=size))
    return Proposal(f"the network {name} at {size} px", seconds, run)


def propose_large(
    name: str, context: FitContext, best: Candidate, *, sizes: Sequence[int], cost: float, width: int
) -> Proposal | None:
    """A model of over a gigabyte is tried only on a GPU, or where thousands of labels can show that it helps."""
    if context.fabric.device.type == "cpu" and len(context.train) < _LABELS_FOR_A_LARGE_ENCODER:
        return None
    return propose(name, context, best, sizes=sizes, cost=cost, width=width)


def propose_larger(context: FitContext, best: Candidate) -> Proposal | None:
    """Larger images are tried only where the originals hold more detail than the encoder has been shown."""
    settings, leader = context.settings, best.leading_branch
    size = leader.encoder.scaled_size(_ENLARGEMENT)
    if settings.size or settings.scratch or settings.head == "linear" or not leader.encoder.taps:
        return None
    if typical_side(context.train.images) < 0.9 * size:
        return None
    pace = _ENLARGEMENT**2.5 * context.seconds_per_image(leader) / len(leader.views)  # attention outgrows the area
    seconds = (
        _OPENING_SECONDS + adding_seconds(context, best, pace, leader.shapes) + reserved_seconds(context, best, pace)
    )
    run = adding(context, best, EncoderSettings(encoder=leader.encoder.spec.origin, size=size))
    return Proposal(f"looking at finer detail, {size} px", seconds, run)


def adding(context: FitContext, best: Candidate, settings: EncoderSettings) -> Callable[[Candidate], Candidate]:
    """Return a function that tries the encoder beside a candidate's branches, and in their place."""

    @cache
    def opened() -> tuple[Branch, bool]:
        encoder = context.compacted(open_encoder(settings))
        stages = encoder.stages_through(context.settings.cut or encoder.stages[-1])
        if stages[-2:] == ("layer4", POOLED):  # a ResNet's pooled features are the mean of layer4
            stages = stages[:-1]
        branch = context.with_spreads(Branch(encoder, stages))
        # The estimate was made from another encoder, and the download may have been slow.
        pace = context.seconds_per_image(branch)
        require_time(context, best, _replacing_seconds(context, best, pace))
        return branch, adding_seconds(context, best, pace) <= spare_seconds(context, best)

    def run(candidate: Candidate) -> Candidate:
        branch, has_time_for_both = opened()
        alone = with_branches(context, candidate, [branch])
        if not has_time_for_both:
            return alone
        joined = with_branches(context, candidate, [*candidate.branches, branch])
        return joined if is_worth_its_size(joined, alone) and is_worth_its_size(joined, candidate) else alone

    return run


def _replacing_seconds(
    context: FitContext, best: Candidate, pace: float, shapes: Sequence[tuple[int, ...]] = ()
) -> float:
    """Return `adding_seconds` for an encoder that may only replace the branches, so that just one side is scored."""
    spared = MARGIN * context.images_to_score * min(pace, context.seconds_per_image(*best.branches))
    return adding_seconds(context, best, pace, shapes) - spared
