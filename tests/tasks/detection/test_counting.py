"""Counts, thresholds, intervals and mistakes, on detections that are written by hand."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import write_scenes

from regraft.data.objects.annotations import Annotation, Scene
from regraft.data.objects.sources import open_objects
from regraft.tasks.detection.average_precision import matches, precisions
from regraft.tasks.detection.counting import best_thresholds, counted_among, counted_by_other_folds
from regraft.tasks.detection.mistakes import misses, omissions
from regraft.tasks.detection.scores import score


def dots(label, scores, top=0):
    return [Annotation(label, (20 * place, top, 10, 10), score=own) for place, own in enumerate(scores)]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    scenes = open_objects(write_scenes(tmp_path_factory.mktemp("scenes"), 12))["train"]

    def with_objects(by_image):
        own = [Scene(row, (400, 400), objects) for row, objects in enumerate(by_image)]
        return replace(scenes.subset(np.arange(len(own))), scenes=own, has_masks=False)

    return with_objects


def test_the_counting_error_is_summed_over_classes_and_unscored_ones_are_named(labelled):
    truth = labelled([dots("a", [1] * count) + dots("b", [1], 50) for count in [1, 3] * 6])
    found = [dots("a", [0.9] * 3) + dots("c", [0.9], 100)] * 12
    scores = score(truth, found, found, ["a", "b", "c"], np.array([2, 1, 0]), np.arange(12), has_masks=False)
    assert (scores.count_error, scores.constant_count_error) == (3, 1)
    assert [scores.per_class[name]["count_error"] for name in "ab"] == [1, 1]
    assert scores.count_error_interval == pytest.approx((3 - 2.201 / 11**0.5, 3 + 2.201 / 11**0.5), abs=1e-3)
    assert scores.unscored_classes == ("c",)
    assert [caveat[:17] for caveat in scores.caveats()] == ["AP leaves out c, ", "The counts are fu"]


def test_beside_a_crowd_only_too_few_are_an_error(labelled):
    truth = labelled([[*dots("a", [1, 1]), Annotation("a", (0, 50, 300, 50), is_crowd=True)]] * 2)
    found = [dots("a", [0.9]), dots("a", [0.9] * 2) + dots("a", [0.9] * 5, 60)]
    assert score(truth, found, found, ["a"], np.array([2]), np.arange(2), has_masks=False).count_error == 0.5
    assert omissions(truth, found) == []


def test_each_class_gets_a_threshold_between_its_right_and_wrong_detections(labelled):
    truth = labelled([dots("a", [1, 1]) + dots("b", [1, 1], 50)] * 10)
    found = [dots("a", [0.9, 0.85, 0.65]) + dots("b", [0.4, 0.35, 0.15], 50)] * 10
    thresholds = best_thresholds(truth, found, ["a", "b"])
    assert [each.score for each in counted_among(found[0], thresholds)] == [0.9, 0.85, 0.4, 0.35]


def test_no_fold_is_counted_with_thresholds_that_were_chosen_on_it(labelled):
    truth, folds = labelled([dots("a", [1])] * 12), np.repeat([0, 1], 6)
    found = [dots("a", [0.3])] * 6 + [dots("a", [0.9, 0.6])] * 6
    objects, guesses = counted_by_other_folds(truth, found, ["a"], folds)
    assert (list(map(len, objects)), guesses.tolist()) == ([0] * 6 + [2] * 6, [[1]] * 12)


def test_a_part_of_the_images_scores_as_it_does_alone(labelled):
    random = np.random.default_rng(0)
    truth = labelled([dots("a", [1] * count) + dots("b", [1], 50) for count in random.integers(0, 5, 12)])
    found = [dots("a", random.random(4), random.integers(4)) + dots("b", random.random(2), 52) for _ in range(12)]
    part = precisions(matches(truth, found, "box"), np.arange(12) < 7)
    assert np.array_equal(part, precisions(matches(truth.subset(np.arange(7)), found[:7], "box"), np.ones(7, bool)))


def test_the_interval_of_ap_holds_that_of_many_more_images(labelled):
    """Six objects in ten are found, and nothing else is, so the AP50 of all images is 61 / 101."""
    random, truth, held = np.random.default_rng(0), labelled([dots("a", [1] * 4)] * 12), []
    for _ in range(40):
        found = [dots("a", random.random(count)) for count in random.binomial(4, 0.6, 12)]
        low, high = score(truth, found, found, ["a"], np.array([4]), np.arange(12), has_masks=False).box_ap50_interval
        held.append(low < 61 / 101 < high and high - low < 0.5)
    assert np.mean(held) >= 0.85


@pytest.mark.parametrize(("cross_validated", "top"), [(False, 51 / 101), (True, 56 / 101)])
def test_the_interval_of_one_head_allows_for_the_gain_of_all(labelled, cross_validated, top):
    """Every image has the same figure, so the images themselves give the interval no width."""
    truth, found = labelled([dots("a", [1] * 4)] * 12), [dots("a", [0.9] * 2)] * 12
    scores = score(
        truth, found, found, ["a"], np.array([4]), np.arange(12), has_masks=False, cross_validated=cross_validated
    )
    assert scores.box_ap_interval == scores.box_ap50_interval == pytest.approx((51 / 101, top))


def test_omissions_and_misses_come_worst_first(labelled):
    truth = labelled([dots("a", [1, 1, 1])])
    candidates = [dots("a", [0.9, 0.3]) + dots("a", [0.6, 0.8, 0.2], 100)]
    objects = [counted_among(candidates[0], {"a": 0.5})]
    assert [each.object.box[:2] for each in omissions(truth, objects)] == [(20, 100), (0, 100)]
    assert [(each.object.box[0], each.score) for each in misses(truth, objects, candidates)] == [(40, 0), (20, 0.3)]
