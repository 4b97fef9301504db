"""Another encoder, or the same one on larger images, beside the best candidate's branches or in their place."""

from collections.abc import Callable
from functools import cache

from regraft.core.settings import EncoderSettings
from regraft.data.store import typical_side
from regraft.features.branch import Branch
from regraft.networks.encoders.encoder import POOLED
from regraft.networks.encoders.opening import open_encoder
from regraft.tasks.whole_image.learners.context import FitContext, lowest
from regraft.tasks.whole_image.learners.ridge import Candidate, candidate_of
from regraft.tasks.whole_image.search.proposal import Proposal, adding_seconds, reserved_seconds, spare_seconds

_OPENING_SECONDS = 2.5  # for an encoder three times as costly as the default one
_LABELS_FOR_A_LARGE_ENCODER = 2000
_ENLARGEMENT = 1.5
_GAIN_TO_STAND_ALONE = 0.1  # the share of the error by which a new branch must beat the joined ones to replace them


def propose(name: str, context: FitContext, best: Candidate, *, size: int, cost: float, width: int) -> Proposal | None:
    """`cost` is its time for an image of `size`, as a multiple of the default encoder's at 224 px."""
    settings = context.settings
    if context.pinned.keys() & {"encoder", "cut"} or settings.scratch or settings.head == "linear":
        return None
    if settings.size:
        size, cost = settings.size, cost * (224 / size) ** 2
    pace = cost * context.seconds_per_image(context.branch)
    seconds = _OPENING_SECONDS + adding_seconds(context, best, pace, [(width,)])
    if any(branch.encoder is not context.encoder for branch in best.branches):  # a third adds less than the second
        seconds += reserved_seconds(context, best, pace)
    return Proposal(
        f"adding the network {name}", seconds, adding(context, best, EncoderSettings(encoder=name, size=size))
    )


def propose_large(
    name: str, context: FitContext, best: Candidate, *, size: int, cost: float, width: int
) -> Proposal | None:
    """A model of over a gigabyte is tried only on a GPU, or where thousands of labels can show that it helps."""
    if context.fabric.device.type == "cpu" and len(context.train) < _LABELS_FOR_A_LARGE_ENCODER:
        return None
    return propose(name, context, best, size=size, cost=cost, width=width)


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


def adding(context: FitContext, best: Candidate, settings: EncoderSettings) -> Callable[[Candidate], Candidate | None]:
    """Return a function that tries the encoder beside a candidate's branches, and in their place."""

    @cache
    def opened() -> Branch | None:
        encoder = open_encoder(settings)
        stages = encoder.stages_through(context.settings.cut or encoder.stages[-1])
        if stages[-2:] == ("layer4", POOLED):  # a ResNet's pooled features are the mean of layer4
            stages = stages[:-1]
        branch = context.with_spreads(Branch(encoder, stages))
        # The estimate was made from another encoder, and the download may have been slow.
        is_late = adding_seconds(context, best, context.seconds_per_image(branch)) > spare_seconds(context, best)
        return None if is_late else branch

    def run(candidate: Candidate) -> Candidate | None:
        if (branch := opened()) is None:
            return None
        joined, alone = (candidate_of(context, candidate.probe, [*own, branch]) for own in (candidate.branches, ()))
        return (joined, alone)[lowest([(1 - _GAIN_TO_STAND_ALONE) * joined.error, alone.error])]

    return run
