import math
import tracemalloc
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

from regraft import RegraftError, metrics
from regraft.research.measures import moments
from regraft.research.measures.transfer import extrapolated_psi_limit

# Class means (1, 0), (4, 4) and (1, 8); a lone image; a constant third channel.
FEATURES = np.array([[0, 0, 5], [2, 0, 5], [4, 2, 5], [4, 6, 5], [1, 8, 5]], float)
LABELS = ["a", "a", "b", "b", "c"]
quickly = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def test_distances_by_hand():
    assert metrics.inter_class_distance(FEATURES, LABELS) == pytest.approx((25 + 64 + 25) / 3)
    assert metrics.intra_class_distance(FEATURES, LABELS) == pytest.approx((1 + 4 + 0) / 3)
    assert metrics.discriminative_ratio(FEATURES, LABELS) == pytest.approx(114 / 5)
    assert metrics.discriminative_ratio(FEATURES, range(5)) == math.inf
    assert metrics.discriminative_ratio(np.ones((4, 2)), [0, 0, 1, 1]) == 0


def test_mixtureness_by_hand():
    apart = np.array([0, 1, 2, 3, 4, 5, 6, 100, 101, 102.0])[:, None]
    assert metrics.feature_mixtureness(apart, range(10), [7, 8, 9], k=2) == pytest.approx(1 - 2 * 0.3 * 0.7)
    angles = np.arange(8) * np.pi / 4  # on a ring, each centre's two neighbours are one of either kind
    assert metrics.feature_mixtureness(np.c_[np.cos(angles), np.sin(angles)], range(8), {0, 1, 4, 5}, k=2) == 1


def test_redundancy_by_hand():
    assert metrics.feature_redundancy([[1, -2, 0.1], [2, -4, 0.1], [3, -6, 0.1]]) == pytest.approx(5 / 9)
    assert metrics.feature_redundancy([[1, 1], [0, 1]], centred=False) == pytest.approx((2 + 2 / math.sqrt(2)) / 4)
    features = np.random.default_rng(0).normal(1e6, 1, (5, 9))
    assert metrics.feature_redundancy(features) == pytest.approx(np.abs(np.corrcoef(features.T)).mean())


def test_overlap_psi_and_threshold_by_hand():
    assert metrics.semantic_overlap(np.full((6, 4), 0.25), [0, 0, 1, 1, 2, 2]) == pytest.approx(1 / 4)
    assert metrics.semantic_overlap([[0.9, 0.1], [0.7, 0.3], [0, 1]], [0, 0, 1]) == pytest.approx((0.68 + 1) / 2)
    assert metrics.psi([[0], [2], [4], [9], [10]], list("abcde"), ["d", "e"]) == pytest.approx(1 / 8)
    assert metrics.transfer_threshold(0.6, 0.4, 0.2) == pytest.approx(1 / (0.5 * 4))


def test_psi_is_extrapolated_only_from_a_history_that_supports_it():
    ratios = np.array([0.5, 1, 1.5, 2])
    assert extrapolated_psi_limit(ratios, 0.2 + 0.3 / ratios) == pytest.approx(0.2)
    assert extrapolated_psi_limit(ratios[:3], 0.2 + 0.3 / ratios[:3]) is None
    assert extrapolated_psi_limit(ratios, [0.5, 0.8, 0.4, 0.6]) is None
    assert extrapolated_psi_limit(ratios, 0.9 - 0.3 / ratios) is None
    assert extrapolated_psi_limit(ratios, 0.3 / ratios - 0.1) is None


def test_rankme_by_hand():
    shares = np.array([0.75, 0.25])
    assert metrics.rankme([[3, 0, 0, 0], [0, 1, 0, 0]]) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()))
    assert metrics.rankme(np.ones((9, 4))) == pytest.approx(1)
    assert metrics.rankme(np.zeros((9, 4))) == 0


def test_logme_by_hand():
    """With one feature of ones, a class of half the images has variances 2 along it and 1/3 across it."""
    expected = -(4 * math.log(2 * math.pi) + math.log(1) + 3 * math.log(1 / 3) + 4) / 8
    assert metrics.logme(np.ones((4, 1)), [0, 0, 1, 1]) == pytest.approx(expected)


@pytest.mark.parametrize(("images", "channels"), [(30, 5), (12, 40)])
def test_logme_is_the_largest_gaussian_evidence(images, channels):
    random, labels = np.random.default_rng(0), np.arange(images) % 3
    features = random.normal(size=(3, channels))[labels] + random.normal(size=(images, channels))

    def cost(logs, target):
        covariance = np.exp(logs[0]) * features @ features.T + np.exp(logs[1]) * np.eye(images)
        return -multivariate_normal(cov=covariance).logpdf(target) / images

    best = [minimize(cost, [-3, -3], ((labels == c) * 1.0,), bounds=[(-14, 5)] * 2).fun for c in range(3)]
    assert metrics.logme(features, labels) == pytest.approx(-np.mean(best), abs=2e-3)


@st.composite
def labelled_sets(draw):
    """Among them constant channels, classes of one image and fewer images than channels."""
    images, channels = draw(st.integers(4, 10)), draw(st.integers(1, 12))
    features = np.random.default_rng(draw(st.integers(0, 999))).normal(size=(images, channels))
    features[:, 1:][:, draw(arrays(bool, channels - 1))] = 0.3
    return features, np.r_[0:4, draw(arrays(int, images - 4, elements=st.integers(0, 3)))]


def scale_free(features, labels):
    return {
        "ratio": metrics.discriminative_ratio(features, labels),
        "mixtureness": metrics.feature_mixtureness(features, labels, [0, 1], k=2),
        "redundancy": metrics.feature_redundancy(features),
        "uncentred": metrics.feature_redundancy(features, centred=False),
        "psi": metrics.psi(features, labels, [0, 1]),
        "rankme": metrics.rankme(features),
        "logme": metrics.logme(features, labels),
    }


@quickly
@given(labelled_sets(), st.sampled_from([1e-3, 7.0]))
def test_bounds_and_invariance_to_order_and_scale(labelled, scale):
    features, labels = labelled
    found, order = scale_free(features, labels), np.random.default_rng(0).permutation(len(labels))
    assert found["ratio"] >= 0
    assert found["psi"] >= 0
    assert 0 <= found["mixtureness"] <= 1
    assert 1 / features.shape[1] - 1e-9 <= found["redundancy"] <= 1
    assert 1 - 1e-9 <= found["rankme"] <= min(features.shape) + 1e-9
    assert math.isfinite(found["logme"])
    assert scale_free(scale * features[order, ::-1], labels[order]) == pytest.approx(found, rel=1e-3, abs=1e-3)


@quickly
@given(labelled_sets())
def test_distances_and_overlap_against_their_definitions(labelled):
    features, labels = labelled
    means = [features[labels == c].mean(0) for c in range(4)]
    between = np.mean([((a - b) ** 2).sum() for a, b in combinations(means, 2)])
    within = np.mean([((features[labels == c] - means[c]) ** 2).sum(1).mean() for c in range(4)])
    assert metrics.inter_class_distance(2 * features[::-1] + 9, labels[::-1]) == pytest.approx(4 * between)
    assert metrics.intra_class_distance(2 * features[::-1] + 9, labels[::-1]) == pytest.approx(4 * within)
    chances = torch.from_numpy(features).softmax(dim=1)
    overlap = metrics.semantic_overlap(chances, labels)
    assert 1 / features.shape[1] - 1e-9 <= overlap <= 1 + 1e-9
    assert metrics.semantic_overlap(chances.flip(0, 1), labels[::-1]) == pytest.approx(overlap)


def test_a_mapped_file_is_read_a_batch_at_a_time(tmp_path, monkeypatch):
    features, labels = np.random.default_rng(0).normal(size=(20_000, 128)).astype(np.float32), np.arange(20_000) % 5
    whole = scale_free(torch.from_numpy(features).requires_grad_(), torch.from_numpy(labels))
    np.save(tmp_path / "features.npy", features)
    monkeypatch.setattr(moments, "BATCH_VALUES", 30_000)
    tracemalloc.start()
    in_batches = scale_free(np.load(tmp_path / "features.npy", mmap_mode="r"), labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert in_batches == pytest.approx(whole)
    assert peak < features.nbytes / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.rankme(np.ones(3)), "shape"),
        (lambda: metrics.rankme([[np.nan]]), "NaN"),
        (lambda: metrics.logme(FEATURES, [0, 1]), "Pass one each"),
        (lambda: metrics.discriminative_ratio(FEATURES, [0] * 5), "at least two"),
        (lambda: metrics.feature_mixtureness(FEATURES, LABELS, ["z"]), "lists z"),
        (lambda: metrics.feature_mixtureness(FEATURES, LABELS, ["a"], k=3), "between 1 and 2"),
        (lambda: metrics.semantic_overlap(FEATURES, LABELS), "softmax"),
        (lambda: metrics.transfer_threshold(0.3, 0.4, 0.5), "t needs"),
    ],
)
def test_faulty_input(call, message):
    with pytest.raises(RegraftError, match=message):
        call()
