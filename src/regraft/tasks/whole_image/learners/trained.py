"""What the learners share whose heads go through the training loop: `finetune` and the transformers.

Both hold a share of the labels out, cut at the stage that the probe finds best, and train to the end of the schedule.
No epoch is picked, so the held-out score is not flattered.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from regraft.data.folds import sample_by_class
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor, tensors
from regraft.networks.augment.presets import preset_named
from regraft.networks.augment.views import Viewer
from regraft.networks.heads import Head
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.whole_image.learners.calibration import Embedded, calibrated_model
from regraft.tasks.whole_image.learners.context import SAMPLE_IMAGES, FitContext, FitResult, best_stage
from regraft.tasks.whole_image.learners.costs import finishing_seconds
from regraft.tasks.whole_image.learners.supervised_loss import Supervised
from regraft.tasks.whole_image.model import head_on
from regraft.tasks.whole_image.out_of_distribution import MOST_REFERENCES
from regraft.train.batches import Batches, LiveViews
from regraft.train.loop import Loop

_EMBEDDED_AT_ONCE = 32


class HeadTraining:
    def __init__(self, context: FitContext) -> None:
        self.context = context
        settings = context.settings
        self.rows, self.held_out_rows = context.folds.split(settings.holdout, settings.seed)
        self.store = context.train.subset(self.rows)
        self.extractor = FeatureExtractor(context.inference, cache="none")  # the encoder may be about to change
        self._frozen_features = context.features([context.branch])
        self._stage_scores = context.stage_scores(context.probe.subset(self.rows).sample(SAMPLE_IMAGES, settings.seed))

    def cut(self, among: Sequence[str]) -> str:
        """Return the user's cut, or else the stage that transfers best."""
        return self.context.settings.cut or best_stage(self._stage_scores, among)

    def new_head(self, branch: Branch) -> Head:
        settings = self.context.settings
        with seeded(settings.seed, 1):
            outputs = self.context.task.output_count
            return head_on([branch], settings.head, outputs, settings.drop_path, settings.drop_tokens)

    def objective(self, below: nn.Module, head: Head, lr_factor_below: float = 1.0) -> Supervised:
        task, images = self.context.task, self.store.images
        return Supervised(below, head, task.label_weights(images), lr_factor_below, task.loss(images))

    def live_views(self) -> LiveViews:
        context = self.context
        viewer = Viewer(self.store, context.encoder.spec.size, context.fabric.device, resident=True)
        return LiveViews(viewer, preset_named(context.settings.augment), 1, context.settings.seed)

    def train(self, branch: Branch, head: Head, objective: Supervised, batches: Batches, cut: str) -> FitResult:
        context, budget = self.context, self.context.budget
        if budget:
            pace = 2 * context.seconds_per_image(context.branch)  # twice, as the head runs too
            budget = budget.less(finishing_seconds(context, pace) + pace * min(len(context.train), 2 * MOST_REFERENCES))
        is_pinned = "batch_size" in context.pinned
        loop = Loop(
            objective, batches, context.settings, context.fabric, context.run, pinned_batch=is_pinned, budget=budget
        )
        if context.settings.score_each_epoch:
            loop.after_epoch = lambda epoch: self._current_metrics(branch, head)
        history = loop.train()
        head.eval().requires_grad_(False)

        reference_rows = self.rows[sample_by_class(context.folds.strata[self.rows], MOST_REFERENCES, least_a_class=1)]
        references, held_out = (self._embedded(branch, head, rows) for rows in (reference_rows, self.held_out_rows))
        model, out_of_fold = calibrated_model(
            context,
            branches=[branch],
            head=head,
            cut=cut,
            references=references,
            compared=None,
            held_out=held_out,
            scores=head.cpu().classifier(held_out.embeddings),
            is_cross_validated=False,
        )
        return FitResult(
            model=model,
            out_of_fold=out_of_fold,
            stage_scores=self._stage_scores,
            frozen_features=self._frozen_features,
            history=history,
        )

    @torch.no_grad()
    def _current_metrics(self, branch: Branch, head: Head) -> dict[str, float]:
        """Return the uncalibrated metrics on the plain training and held-out images. They are only recorded."""
        context = self.context
        recorded: dict[str, float] = {}
        head.eval()
        for prefix, rows in (("training", self.rows), ("held_out", self.held_out_rows)):
            if len(rows):
                embeddings = self._embedded(branch, head, rows).embeddings
                scores = head.classifier(embeddings.to(context.fabric.device)).cpu()
                outputs = {name: values.numpy() for name, values in context.task.new_calibration()(scores).items()}
                metrics = context.task.metrics(context.train.images.subset(rows), outputs, context.folds.groups[rows])
                recorded |= {
                    f"{prefix}_{name}": each for name, each in vars(metrics).items() if isinstance(each, float)
                }
        head.train()
        return recorded

    def _embedded(self, branch: Branch, head: Head, rows: np.ndarray) -> Embedded:
        if not len(rows):
            return Embedded(rows, torch.empty(0, head.width))
        (features,) = tensors(self.extractor([branch], self.context.train.subset(rows)))
        device = self.context.fabric.device
        return Embedded(
            rows, torch.cat([head.embed([part.to(device)]).cpu() for part in features.split(_EMBEDDED_AT_ONCE)])
        )
