"""Measures of features, as plain functions over arrays, memory maps or tensors of (images, channels)."""

from regraft.research.measures.spectrum import logme, rankme
from regraft.research.measures.transfer import (
    discriminative_ratio,
    feature_mixtureness,
    feature_redundancy,
    inter_class_distance,
    intra_class_distance,
    psi,
    semantic_overlap,
    transfer_threshold,
)

__all__ = [
    "discriminative_ratio",
    "feature_mixtureness",
    "feature_redundancy",
    "inter_class_distance",
    "intra_class_distance",
    "logme",
    "psi",
    "rankme",
    "semantic_overlap",
    "transfer_threshold",
]
