"""The hybrids: a transformer on a frozen stage's map, or on the pixels."""

import numpy as np
from torch import nn

from regraft.augment.presets import PLAIN, preset_named
from regraft.features.extraction import Extractor
from regraft.learners.probe import tensors
from regraft.models.classifier import Branch
from regraft.networks.encoder import PIXELS
from regraft.networks.hybrid import TransformerHead
from regraft.runtime.processes import broadcast
from regraft.search.stages import spatial_stages
from regraft.search.task import Candidate, Graft, Task
from regraft.search.trained import Training
from regraft.train.batches import CachedViews

_LARGEST_MAP = 32  # of a cut that is chosen: attention costs the fourth power of the side
_STATISTICS_IMAGES = 128


def _fit(task: Task) -> Graft:
    training, encoder, settings = Training(task), task.encoder, task.settings
    stages = spatial_stages(encoder)
    cut = training.cut([stage for stage in stages if encoder.shapes[stage][1] <= _LARGEST_MAP] or stages[-1:])
    branch = Branch(encoder.requires_grad_(False), [cut], "map")
    head, store = training.new_head(branch), training.store
    assert isinstance(head, TransformerHead)
    few = store.subset(np.arange(0, len(store), len(store) // _STATISTICS_IMAGES + 1))
    head.standardise.fit(*tensors(Extractor(encoder, task.inference, [cut], "map", cached=False)(few)))

    if cut == PIXELS or not settings.cached_views:
        return training.graft(branch, head, training.objective(branch, head), training.live_views(), cut)
    view = preset_named(settings.augment).first
    count = 1 if view == PLAIN else min(settings.cached_views, settings.epochs)
    if task.budget:  # half of the time is left for training
        count = broadcast(min(count, max(1, int(task.budget.left / 2 / (len(store) * task.reader.pace(store))))))
    # Not kept for later runs: writing such large maps out costs a third as much as extracting them.
    (views,) = Extractor(encoder, task.inference, [cut], "map", view, cached=False).views(store, count, settings.seed)
    batches = CachedViews(views, store.images.labels, np.arange(len(store)), task.fabric.device)
    return training.graft(branch, head, training.objective(nn.Identity(), head), batches, cut)


TRANSFORMER = Candidate(
    _fit,
    {
        "optimiser": "adamw",
        "lr": 5e-4,
        "weight_decay": 0.05,
        "clip_gradients": 1.0,
        "epochs": 50,
        "warmup_epochs": 5,
        "batch_size": 64,
        "augment": "gentle-crop",
    },
)
