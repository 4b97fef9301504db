"""The measures that say why an encoder transfers as it does, and maps of its features."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from regraft.data.image_set import ImageSet
from regraft.research.measures import transfer
from regraft.research.measures.moments import Classes
from regraft.research.measures.spectrum import rankme
from regraft.research.objectives.softmax import Softmax

_MAPPED_A_CLASS = 40  # images of each class in a t-SNE map


class LabelledFeatures(NamedTuple):
    features: np.ndarray  # the pooled ones, (images, channels)
    images: ImageSet


@dataclass(frozen=True)
class FeatureMap:
    """A t-SNE map: points for each class. The first `seen` classes are ones that the encoder was pretrained on."""

    classes: list[tuple[str, np.ndarray]]
    seen: int

    def to_json(self) -> dict[str, Any]:
        classes = [(name, points.astype(float).round(2).tolist()) for name, points in self.classes]
        return {"classes": classes, "seen": self.seen}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "FeatureMap":
        return cls([(name, np.array(points)) for name, points in stored["classes"]], stored["seen"])


def measures(
    target: LabelledFeatures, seen: LabelledFeatures | None, classifier: Softmax | None, k: int | None
) -> dict[str, float]:
    """Return the measures that can be had, by name. Those without `seen_` in front are of the target's features."""
    features, labels = target.features, target.images.labels
    found = {
        "rankme": rankme(features),
        "redundancy": transfer.feature_redundancy(features),
        "discriminative_ratio": transfer.discriminative_ratio(features, labels),
    }
    if classifier is not None:
        with torch.no_grad():
            probabilities = classifier.cpu().logits(torch.from_numpy(np.asarray(features))).softmax(dim=1)
        found["semantic_overlap"] = transfer.semantic_overlap(probabilities, labels)
    if seen is not None:
        # Mixtureness and ψ need only the class centres, so the two sets' features need not be joined.
        target_centres = Classes.of(features, labels).means
        seen_centres = Classes.of(seen.features, seen.images.labels).means
        centres = np.concatenate([target_centres, seen_centres])
        classes = np.arange(len(centres))
        unseen = classes[: len(target_centres)]
        k = k or transfer.default_neighbours(len(centres))
        found |= {
            "seen_discriminative_ratio": transfer.discriminative_ratio(seen.features, seen.images.labels),
            "seen_redundancy": transfer.feature_redundancy(seen.features),
            "mixtureness": transfer.feature_mixtureness(centres, classes, unseen, k),
            "mixtureness_k": k,
            "psi": transfer.psi(centres, classes, unseen),
        }
    return {name: value for name, value in found.items() if np.isfinite(value)}


def threshold(history: list[dict[str, float]]) -> dict[str, float]:
    """Return ψ(0) and t for a run's last encoder, or nothing if its history does not support them."""
    usable = [row for row in history if {"seen_discriminative_ratio", "psi", "semantic_overlap"} <= row.keys()]
    ratios = [row["seen_discriminative_ratio"] for row in usable]
    limit = transfer.extrapolated_psi_limit(ratios, [row["psi"] for row in usable])
    if limit is None or usable[-1]["semantic_overlap"] >= 1:
        return {}
    return {
        "psi_limit": limit,
        "threshold": transfer.transfer_threshold(usable[-1]["psi"], limit, usable[-1]["semantic_overlap"]),
    }


def feature_maps(target: LabelledFeatures, seen: LabelledFeatures | None, seed: int) -> list[FeatureMap]:
    """Return the paper's two maps: ten seen classes, and five seen with five unseen. Without `seen`, one of ten."""
    if seen is None:
        return [_tsne([], _some_classes(target, 10, seed), seed)]
    return [
        _tsne(_some_classes(seen, 10, seed), [], seed),
        _tsne(_some_classes(seen, 5, seed), _some_classes(target, 5, seed), seed),
    ]


def _some_classes(labelled: LabelledFeatures, count: int, seed: int) -> list[tuple[str, np.ndarray]]:
    labels = labelled.images.labels
    chosen = sorted(np.random.default_rng(seed).permutation(np.unique(labels))[:count])
    return [
        (labelled.images.classes[c], labelled.features[np.flatnonzero(labels == c)[:_MAPPED_A_CLASS]]) for c in chosen
    ]


def _tsne(seen: list[tuple[str, np.ndarray]], unseen: list[tuple[str, np.ndarray]], seed: int) -> FeatureMap:
    from sklearn.manifold import TSNE  # slow to import

    names, parts = zip(*seen, *unseen, strict=True)
    features = np.concatenate(parts)
    perplexity = max(1, min(30, (len(features) - 1) / 4))
    points = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=seed).fit_transform(features)
    points_by_class = np.split(points, np.cumsum([len(part) for part in parts[:-1]]))
    return FeatureMap(list(zip(names, points_by_class, strict=True)), len(seen))
