"""Each stage's mean in nine cells beside its mean over all, for tasks where position matters."""

from dataclasses import replace

from regraft.networks.encoder import PIXELS, Encoder
from regraft.networks.pooling import CELLS
from regraft.search.costs import adding_seconds
from regraft.search.mix import Mix, Proposal, mix_of
from regraft.search.task import Task

MOST_IMAGES = 1000  # the cells are nine times as wide, and more images than this would make the head slow to solve
_MOST_CHANNELS = 768


def with_cells(encoder: Encoder, stages: tuple[str, ...]) -> tuple[str, ...]:
    shapes = {stage: encoder.shapes[stage] for stage in stages if stage != PIXELS}
    return *stages, *(name + CELLS for name, shape in shapes.items() if shape[0] <= _MOST_CHANNELS and shape[1] >= 3)


def propose(task: Task, best: Mix) -> Proposal | None:
    source = replace(best.sources[0], stages=task.reader.stages)
    if not any(stage.endswith(CELLS) for stage in source.stages):
        return None
    seconds = adding_seconds(task, best, 0, source.branch.shapes)
    return Proposal("3×3 cells of each stage", seconds, lambda: mix_of(task, [source]))
