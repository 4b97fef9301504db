"""The ridge probe, scores and the paper's linear protocols."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from regraft.diagnosis.linear_evaluation import PROTOCOLS
from regraft.learners.probe import probe
from regraft.measure.ridge import USUAL_PENALTY, GroupedRidgeCV
from regraft.measure.scores import calibrating_factor, score, wilson_interval
from regraft.runtime.processes import launch
from regraft.search.mix import joined_shares, kernels_of


def blobs(images, channels, noise=1.0):
    random, labels = np.random.default_rng(0), np.arange(images) % 3
    return (random.normal(size=(3, channels))[labels] + noise * random.normal(size=(images, channels))).astype(
        "f"
    ), labels


@pytest.mark.parametrize("channels", [5, 60])
def test_held_out_predictions_are_those_of_refitting(channels):
    (features, labels), groups = blobs(30, channels), np.r_[0:20, 0, 0, 1, 2, 30, 30, 30, 31, 32, 33]
    labelled, reference = GroupedRidgeCV(labels, groups, 3), Ridge(0.3)
    ridge, targets = labelled.fit(torch.from_numpy(features), [0.3]), np.eye(3)[labels]
    refitted = cross_val_predict(reference, features.astype("d"), targets, groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(ridge.held_out, refitted, atol=1e-5)
    np.testing.assert_allclose(ridge.weight, reference.fit(features, targets).coef_, atol=1e-5)
    np.testing.assert_allclose(ridge.bias, reference.intercept_, atol=1e-5)
    as_tensor = torch.from_numpy(features).double()
    (held_out, error), usual = labelled.kernel_fit(as_tensor @ as_tensor.T), labelled.fit(as_tensor, [USUAL_PENALTY])
    torch.testing.assert_close(held_out, usual.held_out)
    assert error == pytest.approx(usual.error)


@pytest.mark.parametrize("channels", [5, 60])
def test_weights_and_soft_labels_agree_with_scikit_learn(channels):
    (features, labels), weights, soft = blobs(30, channels), torch.rand(30) + 0.1, torch.rand(10, 3)
    labelled = GroupedRidgeCV(labels[:20], np.arange(20) // 2, 3, weights[:20]).with_pseudo_labels(soft, weights[20:])
    targets, features = np.r_[np.eye(3)[labels[:20]], soft.numpy()], torch.from_numpy(features).double()
    ridge, reference = labelled.fit(features, [USUAL_PENALTY]), Ridge(USUAL_PENALTY)
    expected = cross_val_predict(
        reference,
        features.numpy(),
        targets,
        groups=labelled.folds,
        cv=LeaveOneGroupOut(),
        params={"sample_weight": weights.numpy()},
    )
    np.testing.assert_allclose(ridge.held_out, expected, atol=1e-4)
    np.testing.assert_allclose(labelled.kernel_fit(features @ features.T)[0], expected, atol=1e-4)
    np.testing.assert_allclose(ridge.weight, reference.fit(features.numpy(), targets, weights.numpy()).coef_, atol=1e-4)
    assert labelled.error_of(ridge.held_out) == pytest.approx(ridge.error, rel=1e-4)


def test_copies_do_not_vouch_for_each_other():
    features, labels = (np.repeat(each, 2, axis=0) for each in blobs(45, 200, noise=1000))
    assert probe(features, GroupedRidgeCV(labels, np.arange(90), 3)).accuracy == 1
    assert probe(features, GroupedRidgeCV(labels, np.arange(90) // 2, 3)).accuracy < 0.55


def test_constant_features_and_lone_images_do_no_harm():
    verdict = probe(np.ones((5, 4), "f"), GroupedRidgeCV(np.array([0, 0, 1, 1, 2]), np.arange(5), 3))
    assert verdict.images == 4
    assert np.isfinite(verdict.error)


def test_joining_favours_the_stage_that_knows_the_classes():
    (useful, labels), (useless, _) = blobs(60, 200), blobs(60, 200, noise=1000)
    shares = joined_shares(kernels_of([useless, useful], np.arange(60)), GroupedRidgeCV(labels, np.arange(60), 3))
    assert shares[1] >= 2 * shares[0] > 0


def test_scores_agree_with_scikit_learn():
    truth, guesses = ["a", "a", "a", "b", "b", "new"], np.array([0, 0, 1, 1, 2, 0])
    named = np.array(["a", "b", "c"])[guesses]
    scores = score(truth, guesses, np.array([1, 1, 1, 2, 5, np.nan]), ("a", "b", "c"))
    assert scores.accuracy == metrics.accuracy_score(truth, named)
    assert scores.balanced_accuracy == pytest.approx(
        metrics.recall_score(truth, named, labels=["a", "b", "new"], average="macro")
    )
    assert (scores.loss, scores.unknown_classes) == (2, ("new",))
    assert scores.per_class["b"] == {"images": 2, "accuracy": 0.5, "precision": 0.5}
    assert scores.per_class["c"] == {"images": 0, "accuracy": None, "precision": 0}


@pytest.mark.parametrize(("right", "total"), [(0, 5), (43, 50), (7, 7)])
def test_the_interval_is_wilsons(right, total):
    assert wilson_interval(right, total) == pytest.approx(binomtest(right, total).proportion_ci(method="wilson"))


def test_calibration_recovers_a_known_temperature():
    logits = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    assert calibrating_factor(logits / 10, labels) == pytest.approx(10, rel=0.06)


@pytest.mark.parametrize("name", ["linear", "twelve-domain"])
def test_a_grid_trains_each_classifier_as_it_would_train_alone(name):
    protocol, (features, labels) = PROTOCOLS[name], blobs(64, 10)
    protocol = replace(protocol, training=replace(protocol.training, epochs=4))
    grid = [(0.01, 0.0), (0.1, 0.05), (0.5, 0.0)]

    def weights(grid):
        return list(protocol.train([features], labels, np.arange(64), grid, 16, launch("cpu")).weights)

    torch.testing.assert_close(weights(grid), [weights([each])[0] for each in grid])


def test_the_setting_is_picked_on_held_out_images():
    protocol, (features, labels) = replace(PROTOCOLS["linear"], rates=(0.0, 48.0)), blobs(90, 10)
    setting, verdict = protocol.choose([features], features, labels, np.arange(90), launch("cpu"))
    assert (setting.lr, verdict.images) == (48, 27)
    assert verdict.accuracy > 0.8
