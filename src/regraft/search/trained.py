"""What the heads that go through the training loop share: held-out images, the choice of a cut, and the training."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from regraft.augment.presets import preset_named
from regraft.augment.views import Viewer
from regraft.data.folds import hold_out, sample_by_class
from regraft.data.store import PixelStore
from regraft.features.extraction import Extractor
from regraft.learners.probe import tensors
from regraft.measure.ridge import class_weights
from regraft.models.classifier import Branch, head_on
from regraft.models.out_of_distribution import MOST_REFERENCES
from regraft.networks.heads import Head
from regraft.objectives.supervised import Supervised
from regraft.runtime.seeds import seeded
from regraft.search.costs import finishing_seconds
from regraft.search.stages import best_stage, stage_verdicts
from regraft.search.task import Embedded, Graft, Task
from regraft.train.batches import Batches, LiveViews
from regraft.train.loop import Loop

_EMBEDDED_AT_ONCE = 32


class Training:
    def __init__(self, task: Task) -> None:
        self.task = task
        share = task.settings.holdout if task.validation is None else 0
        rows, held = hold_out(task.train.images.labels, task.groups, share, task.settings.seed)
        self.store = task.train.subset(rows)
        self.held_out = task.train.subset(held) if len(held) else task.validation
        self.verdicts = stage_verdicts(task, task.sample_of(rows))

    def cut(self, among: Sequence[str]) -> str:
        """The user's cut, or else the stage that transfers best."""
        return self.task.settings.cut or best_stage(self.verdicts, among)

    def new_head(self, branch: Branch) -> Head:
        with seeded(self.task.settings.seed, 1):
            return head_on([branch], self.task.settings.head, self.task.classes)

    def objective(self, below: nn.Module, head: Head, lr_factor_below: float = 1.0) -> Supervised:
        return Supervised(below, head, class_weights(self.store.images.labels, self.task.classes), lr_factor_below)

    def live_views(self) -> LiveViews:
        task = self.task
        viewer = Viewer(self.store, task.encoder.spec.size, task.fabric.device, resident=True)
        return LiveViews(viewer, preset_named(task.settings.augment), 1, task.settings.seed)

    def graft(self, branch: Branch, head: Head, objective: Supervised, batches: Batches, cut: str) -> Graft:
        """Train to the end of the schedule. No epoch is picked, so the held-out score is not flattered."""
        task, budget = self.task, self.task.budget
        if budget:
            pace, embedded_images = task.reader.pace(task.train), min(len(task.train), 2 * MOST_REFERENCES)
            budget = budget.less(
                finishing_seconds(task, 2 * pace, 0) + 2 * pace * embedded_images
            )  # twice: the head runs too
        is_pinned = "batch_size" in task.pinned
        loop = Loop(objective, batches, task.settings, task.fabric, task.run, pinned_batch=is_pinned, budget=budget)
        history = loop.train()
        head.eval().requires_grad_(False)
        extract = Extractor(branch.encoder, task.inference, branch.stages, branch.pooling, cached=False)

        def embedded(store: PixelStore) -> Embedded:
            (features,) = tensors(extract(store))
            parts = features.split(_EMBEDDED_AT_ONCE)
            return Embedded(store, torch.cat([head.embed([part.to(task.fabric.device)]).cpu() for part in parts]))

        rows: np.ndarray = sample_by_class(self.store.images.labels, MOST_REFERENCES, least_a_class=1)
        references = embedded(self.store.subset(rows))
        held_out = None if self.held_out is None else embedded(self.held_out)
        logits = None if held_out is None else head.cpu().classifier(held_out.embeddings)
        return Graft([branch], head, cut, references, held_out, logits, self.verdicts, [task.source], history=history)
