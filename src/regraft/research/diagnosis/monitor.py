"""Watching an encoder while it pretrains: a probe where there are labels, and signs of collapse in any case."""

import math

import numpy as np

from regraft.core.progress import warn
from regraft.data.folds import make_folds, sample_by_class
from regraft.data.image_set import UNLABELLED
from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.networks.encoders.encoder import POOLED, Encoder
from regraft.networks.runtime.inference import Inference
from regraft.research.measures.spectrum import rankme
from regraft.research.measures.transfer import discriminative_ratio, feature_redundancy
from regraft.tasks.whole_image.classification import Classification
from regraft.tasks.whole_image.learners.probe import Probe

_SAMPLE_IMAGES = 2000
_COLLAPSED_SPREAD = 0.02
_COLLAPSED_RANK = 2.0


class PretrainingMonitor:
    """A callback for the loop. It measures a fixed sample as often as that costs the run little, and at the end."""

    def __init__(
        self, encoder: Encoder, store: PixelStore, inference: Inference, epochs: int, epoch_images: int
    ) -> None:
        labelled = store.subset(np.flatnonzero(store.images.labels != UNLABELLED))
        has_classes = len(np.unique(labelled.images.labels)) > 1
        source = labelled if has_classes else store
        self.sample = source.subset(sample_by_class(source.images.labels * has_classes, _SAMPLE_IMAGES))
        images, self.probe = self.sample.images, None
        if has_classes:
            self.probe = Probe.of(Classification(images.classes), images, make_folds(self.sample, images.labels))
        self.branch = Branch(encoder, [POOLED])
        self.extractor = FeatureExtractor(inference, cache="none")
        self.epochs = epochs
        self.epochs_between = max(1, min(epochs // 10, math.ceil(10 * len(images) / epoch_images)))

    def is_due(self, epoch: int) -> bool:
        return epoch % self.epochs_between == 0 or epoch == self.epochs

    def __call__(self, epoch: int) -> dict[str, float]:
        (features,) = self.extractor([self.branch], self.sample)
        figures = {"spread": spread(features), "rankme": rankme(features), "redundancy": feature_redundancy(features)}
        if has_collapsed(figures, len(features)):
            warn(
                f"At epoch {epoch} the features look collapsed: all images give nearly the same ones. "
                "If that lasts, lower lr or weight_decay, raise target_momentum, and keep the projector."
            )
        if self.probe and (accuracy := self.probe.score_stage(features).value) is not None:
            figures["probe_accuracy"] = accuracy
            figures["discriminative_ratio"] = discriminative_ratio(features, self.sample.images.labels)
        return figures


def spread(features: np.ndarray) -> float:
    """Return how far the features' directions scatter: 0 if all point one way, near 1 if they point everywhere."""
    directions = features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
    return float(np.sqrt(directions.var(axis=0).sum()))


def has_collapsed(figures: dict[str, float], images: int) -> bool:
    return figures["spread"] < _COLLAPSED_SPREAD or (images > 20 and figures["rankme"] < _COLLAPSED_RANK)
