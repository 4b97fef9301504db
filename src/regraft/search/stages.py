"""Measuring which stages transfer to the task."""

from collections.abc import Sequence

from regraft.models.encoder import POOLED, Encoder
from regraft.protocols.probe import Verdict, probe
from regraft.search.task import Sample, Task


def stage_verdicts(task: Task, sample: Sample) -> dict[str, Verdict]:
    features = zip(task.source.stages, task.source(task.train), strict=True)
    return {stage: probe(values[sample.rows], sample.labelled) for stage, values in features}


def best_stage(verdicts: dict[str, Verdict], among: Sequence[str]) -> str:
    """Of equally good stages, the later one."""
    return min(reversed(among), key=lambda stage: round(verdicts[stage].error, 5))


def spatial_stages(encoder: Encoder) -> list[str]:
    return [stage for stage in encoder.stages if stage != POOLED]
