"""Measuring which stages transfer to the task."""

from collections.abc import Sequence

import numpy as np

from regraft.data.splits import sample_by_class
from regraft.measure.ridge import LeaveOut
from regraft.models.encoder import PIXELS, POOLED, Encoder
from regraft.models.pooling import Pooling
from regraft.protocols.probe import Verdict, probe
from regraft.search.task import Task

SEARCH_IMAGES = 1000  # choices are made on at most these, as they cost the cube of it


def vector_pooling(stages: Sequence[str]) -> Pooling:
    return "grid" if PIXELS in stages else "mean"  # the mean of the pixels is only a colour


def search_sample(task: Task, rows: np.ndarray) -> tuple[np.ndarray, LeaveOut]:
    labels = task.train.images.labels
    rows = rows[sample_by_class(labels[rows], SEARCH_IMAGES, task.settings.seed)]
    present, own_labels = np.unique(labels[rows], return_inverse=True)
    return rows, LeaveOut(own_labels, task.groups[rows], len(present))


def stage_verdicts(stages: Sequence[str], features: Sequence[np.ndarray], labelled: LeaveOut) -> dict[str, Verdict]:
    return {stage: probe(values, labelled) for stage, values in zip(stages, features, strict=True)}


def best_stage(verdicts: dict[str, Verdict], among: Sequence[str]) -> str:
    """Of equally good stages, the later one."""
    return min(reversed(among), key=lambda stage: round(verdicts[stage].error, 5))


def spatial_stages(encoder: Encoder) -> list[str]:
    return [stage for stage in encoder.stages if stage != POOLED]
