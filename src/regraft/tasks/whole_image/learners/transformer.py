"""The hybrids: a ViT, CVT or CCT head, trained on a frozen stage's feature map or on the pixels."""

import numpy as np
from torch import nn

from regraft.features.branch import Branch
from regraft.features.extraction import tensors
from regraft.networks.augment.presets import PLAIN, preset_named
from regraft.networks.encoders.encoder import PIXELS, POOLED
from regraft.networks.hybrid import TransformerHead, check_patch_fits
from regraft.tasks.whole_image.learners.context import FitContext, FitResult
from regraft.tasks.whole_image.learners.trained import HeadTraining
from regraft.train.batches import CachedViews

DEFAULTS = {
    "optimiser": "adamw",
    "lr": 5e-4,
    "weight_decay": 0.05,
    "clip_gradients": 1.0,
    "epochs": 50,
    "warmup_epochs": 5,
    "batch_size": 64,
    "augment": "gentle-crop",
}
_LARGEST_MAP = 32  # no larger map is chosen as the cut, as attention's cost grows with the fourth power of its side
_STATISTICS_IMAGES = 128  # how many images the channels' means and spreads are estimated from


def fit_transformer(context: FitContext) -> FitResult:
    """Return a model whose transformer head has been trained on the frozen feature map at the cut."""
    training, encoder, settings = HeadTraining(context), context.encoder, context.settings
    stages = [stage for stage in encoder.stages if stage != POOLED]
    cut = training.cut([stage for stage in stages if encoder.shapes[stage][1] <= _LARGEST_MAP] or stages[-1:])
    check_patch_fits(settings.head, encoder.shapes[cut][1])
    branch = Branch(encoder.requires_grad_(False), [cut], "map")
    head, store = training.new_head(branch), training.store
    assert isinstance(head, TransformerHead)
    if settings.standardise:
        sample = store.subset(np.arange(0, len(store), len(store) // _STATISTICS_IMAGES + 1))
        head.standardise.fit(*tensors(training.extractor([branch], sample)))

    if cut == PIXELS or not settings.cached_views:
        return training.train(branch, head, training.objective(branch, head), training.live_views(), cut)

    # The features of a few augmented views are computed once and reused, so the encoder need not run in every epoch.
    view = preset_named(settings.augment).first
    count = 1 if view == PLAIN else min(settings.cached_views, settings.epochs)
    if context.budget:  # half of the time is left for training
        affordable = int(context.seconds_left() / 2 / (len(store) * context.seconds_per_image(context.branch)))
        count = min(count, max(1, affordable))
    (views,) = training.extractor.draws(branch, store, view, count, settings.seed)
    batches = CachedViews(views, store.images.labels, np.arange(len(store)), context.fabric.device)
    return training.train(branch, head, training.objective(nn.Identity(), head), batches, cut)
