"""The ridge probe, scores and the paper's linear protocols."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from regraft.data.folds import Folds
from regraft.data.image_set import ImageSet
from regraft.features.ridge import USUAL_PENALTY, GroupedRidgeCV
from regraft.research.diagnosis.linear_evaluation import PROTOCOLS
from regraft.tasks.statistics.intervals import wilson_interval
from regraft.tasks.whole_image.class_calibration import TemperatureScaling
from regraft.tasks.whole_image.classification import Classification
from regraft.tasks.whole_image.learners.probe import Probe
from regraft.tasks.whole_image.learners.ridge import kernel_weights
from regraft.train.launching import launch


def labelled(names):
    return ImageSet.of("here", range(len(names)), map(str, names))


def probe_of(labels, groups):
    images = labelled(labels)
    return Probe.of(Classification(images.classes), images, Folds(labels, groups))


def one_hot(labels):
    return torch.eye(3)[labels]


def blobs(images, channels, noise=1.0):
    random, labels = np.random.default_rng(0), np.arange(images) % 3
    return (random.normal(size=(3, channels))[labels] + noise * random.normal(size=(images, channels))).astype(
        "f"
    ), labels


@pytest.mark.parametrize("channels", [5, 60])
def test_held_out_predictions_are_those_of_refitting(channels):
    (features, labels), groups = blobs(30, channels), np.r_[0:20, 0, 0, 1, 2, 30, 30, 30, 31, 32, 33]
    cv, reference = GroupedRidgeCV(one_hot(labels), groups), Ridge(0.3)
    ridge, targets = cv.fit(torch.from_numpy(features), [0.3]), np.eye(3)[labels]
    refitted = cross_val_predict(reference, features.astype("d"), targets, groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(ridge.out_of_fold, refitted, atol=1e-5)
    np.testing.assert_allclose(ridge.weight, reference.fit(features, targets).coef_, atol=1e-5)
    np.testing.assert_allclose(ridge.bias, reference.intercept_, atol=1e-5)
    as_tensor = torch.from_numpy(features).double()
    (held_out, error), usual = cv.fit_kernel(as_tensor @ as_tensor.T), cv.fit(as_tensor, [USUAL_PENALTY])
    torch.testing.assert_close(held_out, usual.out_of_fold)
    assert error == pytest.approx(usual.error)


@pytest.mark.parametrize("channels", [5, 60])
def test_weights_and_soft_labels_agree_with_scikit_learn(channels):
    (features, labels), weights, soft = blobs(30, channels), torch.rand(30) + 0.1, torch.rand(10, 3)
    cv = GroupedRidgeCV(one_hot(labels[:20]), np.arange(20) // 2, weights[:20]).with_pseudo_labels(soft, weights[20:])
    targets, features = np.r_[np.eye(3)[labels[:20]], soft.numpy()], torch.from_numpy(features).double()
    ridge, reference = cv.fit(features, [USUAL_PENALTY]), Ridge(USUAL_PENALTY)
    expected = cross_val_predict(
        reference,
        features.numpy(),
        targets,
        groups=cv.folds,
        cv=LeaveOneGroupOut(),
        params={"sample_weight": weights.numpy()},
    )
    np.testing.assert_allclose(ridge.out_of_fold, expected, atol=1e-4)
    np.testing.assert_allclose(cv.fit_kernel(features @ features.T)[0], expected, atol=1e-4)
    np.testing.assert_allclose(ridge.weight, reference.fit(features.numpy(), targets, weights.numpy()).coef_, atol=1e-4)
    assert cv.error_of(ridge.out_of_fold) == pytest.approx(ridge.error, rel=1e-4)


@pytest.mark.parametrize("channels", [5, 60])
def test_large_groups_and_many_outputs_give_what_refitting_gives(channels):
    (features, _), targets, groups = blobs(48, channels), torch.rand(48, 150), np.arange(48) % 2
    fit, reference = GroupedRidgeCV(targets, groups).fit(torch.from_numpy(features), [0.3], at_once=3000), Ridge(0.3)
    refitted = cross_val_predict(reference, features.astype("d"), targets.numpy(), groups=groups, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(fit.out_of_fold, refitted, atol=1e-4)
    np.testing.assert_allclose(fit.weight, reference.fit(features, targets.numpy()).coef_, atol=1e-4)
    assert fit.error == pytest.approx(((refitted - targets.numpy()) ** 2).sum(axis=1).mean(), rel=1e-4)


def test_copies_do_not_vouch_for_each_other():
    features, labels = (np.repeat(each, 2, axis=0) for each in blobs(45, 200, noise=1000))
    assert probe_of(labels, np.arange(90)).score_stage(features).value == 1
    assert probe_of(labels, np.arange(90) // 2).score_stage(features).value < 0.55


def test_constant_features_and_lone_images_do_no_harm():
    score = probe_of(np.array([0, 0, 1, 1, 2]), np.arange(5)).score_stage(np.ones((5, 4), "f"))
    assert score.images == 4
    assert np.isfinite(score.error)


def test_joining_favours_the_stage_that_knows_the_classes():
    (useful, labels), (useless, _) = blobs(60, 200), blobs(60, 200, noise=1000)
    probe = probe_of(labels, np.arange(60))
    weights = kernel_weights(probe.kernels([useless, useful]), probe.ridge)
    assert weights[1] >= 2 * weights[0] > 0


def test_scores_agree_with_scikit_learn():
    truth, answers = ["a", "a", "a", "b", "b", "new"], np.array([0, 0, 1, 1, 2, 0])
    named, probabilities = np.array(["a", "b", "c"])[answers], 0.1 + 0.7 * np.eye(3)[answers]
    scores = Classification(("a", "b", "c")).metrics(labelled(truth), {"probabilities": probabilities}, np.arange(6))
    assert scores.accuracy == metrics.accuracy_score(truth, named)
    assert scores.balanced_accuracy == pytest.approx(
        metrics.recall_score(truth, named, labels=["a", "b", "new"], average="macro")
    )
    assert scores.loss == pytest.approx(metrics.log_loss(truth[:5], probabilities[:5], labels=["a", "b", "c"]))
    assert scores.unknown_classes == ("new",)
    assert scores.per_class["b"] == {"images": 2, "accuracy": 0.5, "precision": 0.5}
    assert scores.per_class["c"] == {"images": 0, "accuracy": None, "precision": 0}


@pytest.mark.parametrize(("right", "total"), [(0, 5), (43, 50), (7, 7)])
def test_the_interval_is_wilsons(right, total):
    assert wilson_interval(right / total, total) == pytest.approx(
        binomtest(right, total).proportion_ci(method="wilson")
    )


def test_calibration_recovers_a_known_temperature():
    logits = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    (calibration := TemperatureScaling()).fit(logits / 10, torch.eye(5)[labels])
    assert calibration.logit_factor == pytest.approx(10, rel=0.06)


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
    setting, score = protocol.choose([features], features, labels, Folds(labels, np.arange(90)), launch("cpu"))
    assert (setting.lr, score.images) == (48, 27)
    assert score.value > 0.8
