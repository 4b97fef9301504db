"""Watching an encoder while it pretrains: a probe where there are labels, and signs of collapse in any case."""

import math

import numpy as np

from regraft.base.progress import warn
from regraft.data.duplicates import duplicate_groups
from regraft.data.folds import sample_by_class
from regraft.data.image_set import UNLABELLED
from regraft.data.store import PixelStore
from regraft.features.extraction import Extractor
from regraft.learners.probe import probe
from regraft.measure.ridge import GroupedRidgeCV
from regraft.measure.spectrum import rankme
from regraft.measure.transfer import discriminative_ratio, feature_redundancy
from regraft.networks.encoder import POOLED, Encoder
from regraft.runtime.inference import Inference

_SAMPLE = 2000
_COLLAPSED_SPREAD, _COLLAPSED_RANK = 0.02, 2.0


class PretrainingMonitor:
    """A callback for the loop. It looks at a fixed sample, as often as costs the run little, and at its end."""

    def __init__(
        self, encoder: Encoder, store: PixelStore, inference: Inference, epochs: int, epoch_images: int
    ) -> None:
        labelled = store.subset(np.flatnonzero(store.images.labels != UNLABELLED))
        has_classes = len(np.unique(labelled.images.labels)) > 1
        source = labelled if has_classes else store
        self.sample = source.subset(sample_by_class(source.images.labels * has_classes, _SAMPLE))
        images = self.sample.images
        self.labelled = (
            GroupedRidgeCV(images.labels, duplicate_groups(self.sample), len(images.classes)) if has_classes else None
        )
        self.extract = Extractor(encoder, inference, [POOLED], cached=False)
        self.epochs, self.every = epochs, max(1, min(epochs // 10, math.ceil(10 * len(images) / epoch_images)))

    def __call__(self, epoch: int) -> dict[str, float]:
        if epoch % self.every and epoch != self.epochs:
            return {}
        (features,) = self.extract(self.sample)
        figures = {"spread": spread(features), "rankme": rankme(features), "redundancy": feature_redundancy(features)}
        if has_collapsed(figures, len(features)):
            warn(collapse_warning(epoch))
        if self.labelled and (accuracy := probe(features, self.labelled).accuracy) is not None:
            figures["probe_accuracy"] = accuracy
            figures["discriminative_ratio"] = discriminative_ratio(features, self.labelled.labels)
        return figures


def spread(features: np.ndarray) -> float:
    """How far the features' directions scatter: 0 if all point one way, near 1 if they point everywhere."""
    directions = features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
    return float(np.sqrt(directions.var(axis=0).sum()))


def has_collapsed(figures: dict[str, float], images: int) -> bool:
    return figures["spread"] < _COLLAPSED_SPREAD or (images > 20 and figures["rankme"] < _COLLAPSED_RANK)


def collapse_warning(epoch: int) -> str:
    return (
        f"At epoch {epoch} the features look collapsed: all images give nearly the same ones. "
        "If that lasts, lower lr or weight_decay, raise target_momentum, and keep the projector."
    )
