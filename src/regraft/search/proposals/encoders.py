"""Another encoder, or the same one on larger images, joined to the mix or in its place."""

from regraft.base.settings import EncoderSettings
from regraft.data.store import typical_side
from regraft.models.encoders import open_encoder
from regraft.networks.encoder import POOLED
from regraft.runtime.processes import broadcast
from regraft.search.costs import adding_seconds, spare_seconds
from regraft.search.mix import Mix, Proposal, mix_of
from regraft.search.proposals.self_training import reserved_seconds
from regraft.search.sources import Reader, Source
from regraft.search.task import Task

_OPENING_SECONDS = 2.5  # for an encoder three times as costly as the default one
_LARGER = 1.5


def propose(name: str, task: Task, best: Mix, size: int, cost: float, width: int) -> Proposal | None:
    """`cost` is its time an image over that of the default encoder, at the sizes that each has unless one is pinned."""
    if task.pinned.keys() & {"encoder", "cut"} or task.settings.scratch or task.settings.head == "linear":
        return None
    if task.settings.size:
        size, cost = task.settings.size, cost * (224 / size) ** 2
    seconds = _OPENING_SECONDS + adding_seconds(task, best, cost * task.reader.pace(task.train), [(width,)])
    return Proposal(f"{name} at {size} px", seconds, lambda: _joined(task, best, name, size, None))


def propose_larger(task: Task, best: Mix) -> Proposal | None:
    """Only where the originals hold more detail than the encoder has been shown."""
    leader = best.leader
    spec = leader.reader.encoder.spec
    size = leader.reader.encoder.scaled_size(_LARGER)
    if task.settings.size or task.settings.scratch or task.settings.head == "linear" or not leader.reader.encoder.taps:
        return None
    if typical_side(task.train.images) < 0.9 * size:
        return None
    pace = _LARGER**2.5 * leader.reader.pace(task.train)  # attention grows faster than the area
    seconds = _OPENING_SECONDS + adding_seconds(task, best, pace, leader.branch.shapes)
    seconds += reserved_seconds(task, best.pace(task) + pace)
    return Proposal(
        f"{spec.origin} at {size} px", seconds, lambda: _joined(task, best, spec.origin, size, task.settings.cut)
    )


def _joined(task: Task, best: Mix, name: str, size: int, cut: str | None) -> Mix | None:
    encoder = open_encoder(EncoderSettings(encoder=name, size=size))
    stages = encoder.stages_through(cut or encoder.stages[-1])
    if stages[-2:] == ("layer4", POOLED):  # a ResNet's are one and the same
        stages = stages[:-1]
    source = Source(Reader(encoder, stages, task.inference), stages)
    # The estimate was made from another encoder, and the download may have been slow.
    if broadcast(adding_seconds(task, best, source.reader.pace(task.train)) > spare_seconds(task, best)):
        return None
    alone, joined = mix_of(task, [source]), mix_of(task, [*best.sources, source])
    return alone if broadcast(alone.verdict.error < 0.9 * joined.verdict.error) else joined
