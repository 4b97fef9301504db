"""From the training images to a task: as many as the time allows, with those that repeat each other grouped."""

from dataclasses import replace

import numpy as np

from regraft.base.errors import some
from regraft.base.progress import warn
from regraft.data.duplicates import linked
from regraft.data.folds import sample_by_class
from regraft.learners.probe import tensors
from regraft.measure.coverage import near_duplicates
from regraft.measure.ridge import can_be_validated
from regraft.models.out_of_distribution import joint_embedding
from regraft.runtime.processes import broadcast
from regraft.search.costs import MARGIN, finishing_seconds, solving_seconds
from regraft.search.task import Task

_MOST_COMPARED = 5000  # images, as every pair is
_FIRST_PASS_SHARE = 0.7  # of the time; the rest is for choosing and solving


def prepared(task: Task) -> Task:
    task = _with_near_duplicates(_within_budget(task))
    images = task.train.images
    if len(lone := np.unique(images.labels[~can_be_validated(images.labels, task.groups)])):
        names = some(images.classes[label] for label in lone)
        warn(f"Only one distinct image or group shows each of: {names}. They are trained on, but unvalidated.")
    return task


def _within_budget(task: Task) -> Task:
    if task.budget is None:
        return task
    pace, width = task.reader.pace(task.train), sum(shape[0] for shape in task.source.branch.shapes)
    count, left = len(task.train), broadcast(task.budget.left) - finishing_seconds(task, pace, 0)
    least = min(count, 5 * task.classes)
    while count > least and MARGIN * pace * count + solving_seconds(count, width) > _FIRST_PASS_SHARE * left:
        count = max(least, int(0.9 * count))
    if pace * count > left:
        warn("--time is too short for one pass over the fewest images that will do, so this run takes longer.")
    if count == len(task.train):
        return task
    warn(f"--time allows for only {count:,} of the {len(task.train):,} labelled images. Give more time to use all.")
    rows = sample_by_class(task.train.images.labels, count, task.settings.seed, least_a_class=1)
    return replace(task, train=task.train.subset(rows), groups=task.groups[rows])


def _with_near_duplicates(task: Task) -> Task:
    if len(task.train) > _MOST_COMPARED:
        return task
    labels, groups = task.train.images.labels, task.groups
    rows, others = near_duplicates(joint_embedding(tensors(task.source(task.train))), labels)
    # Where such links would leave a class nothing to hold out, they show a uniform class rather than duplicates.
    uniform = labels[can_be_validated(labels, groups) & ~can_be_validated(labels, linked(groups, rows, others))]
    kept = ~np.isin(labels[rows], uniform) & ~np.isin(labels[others], uniform)
    return replace(task, groups=broadcast(linked(groups, rows[kept], others[kept])))
