"""Measuring which stages transfer to the task."""

from collections.abc import Sequence

from regraft.learners.probe import CVScore, probe
from regraft.networks.encoder import POOLED, Encoder
from regraft.search.task import Sample, Task


def stage_verdicts(task: Task, sample: Sample) -> dict[str, CVScore]:
    features = zip(task.source.stages, task.source(task.train), strict=True)
    return {stage: probe(values[sample.rows], sample.labelled) for stage, values in features}


def best_stage(verdicts: dict[str, CVScore], among: Sequence[str]) -> str:
    """Of equally good stages, the later one."""
    return min(reversed(among), key=lambda stage: round(verdicts[stage].error, 5))


def spatial_stages(encoder: Encoder) -> list[str]:
    return [stage for stage in encoder.stages if stage != POOLED]
