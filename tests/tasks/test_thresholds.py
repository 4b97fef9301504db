"""--recall and --false-alarms: the threshold gives what was asked, and its bounds hold as often as they claim."""

import json

import numpy as np
import pytest
from helpers import TINY, TINY_FLAGS, measured_set, striped_set
from PIL import Image
from scipy.stats import binomtest, lognorm, norm, uniform
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.tasks.alarm import Alarm, operating_point


def point_of(alarm, normal, defects, copies=1):
    scores, is_defect = np.append(normal, defects), np.arange(len(normal) + len(defects)) >= len(normal)
    known = [np.repeat(each, copies) for each in (scores, is_defect, np.arange(len(scores)))]
    return operating_point(alarm.threshold(*known), *known)


@pytest.mark.parametrize(("count", "copies"), [(20, 1), (33, 1), (20, 3)])
def test_on_average_the_threshold_gives_what_was_asked(count, copies):
    random = np.random.default_rng(0)
    recalls, alarms = [], []
    for normal, defects in random.normal([[0], [2]], 1, (600, 2, count)):
        point = point_of(Alarm(normal="", recall=0.9), normal, defects, copies)
        recalls.append((norm.sf(point.threshold - 2), point.least_recall))
        point = point_of(Alarm(normal="", false_alarms=0.05), normal, defects, copies)
        alarms.append((norm.sf(point.threshold), point.most_false_alarms))
    (recall, least), (false_alarms, most) = np.transpose(recalls), np.transpose(alarms)
    assert (recall.mean(), false_alarms.mean()) == pytest.approx((0.9, 0.05), abs=0.012)
    assert min(np.mean(recall >= least), np.mean(false_alarms <= most)) >= 0.87


def test_ten_defects_cannot_show_95_percent():
    alarm = Alarm(normal="", recall=0.95)
    point = point_of(alarm, np.arange(30.0), np.arange(25.0, 35.0))
    assert point.threshold < 25
    assert (point.recall, point.least_recall) == pytest.approx((10 / 11, 0.1**0.1))
    flagged = int((np.arange(30) > point.threshold).sum())
    assert point.most_false_alarms == pytest.approx(binomtest(flagged, 30, alternative="less").proportion_ci(0.9).high)
    assert "10 defects cannot show a recall of 95%: that takes 45" in alarm.shortfalls(point)[0]
    assert alarm.shortfalls(point_of(alarm, np.arange(30.0), np.arange(45.0))) == []


def test_a_margin_below_scattered_defects_does_not_reject_most_good_parts():
    alarm, normal = Alarm(normal="", recall=0.95), norm.ppf(np.arange(1, 100) / 100)
    point = point_of(alarm, normal, norm.ppf(0.89) + 1.2 * np.arange(10))
    assert (point.false_alarms_without_margin, point.false_alarms) == pytest.approx((0.11, 0.2), abs=0.001)
    assert all(words in alarm.shortfalls(point)[0] for words in ("about 20% of normal", "reject 11%", "9 more defects"))


@pytest.mark.parametrize("defects", [norm(5, 2), lognorm(0.7, scale=6), uniform(1, 12)])
def test_with_that_margin_ten_defects_give_about_the_recall_that_was_asked(defects):
    random, alarm = np.random.default_rng(0), Alarm(normal="", recall=0.95)
    points = [point_of(alarm, random.normal(size=40), own) for own in defects.rvs((400, 10), random)]
    thresholds = np.array([point.threshold for point in points])
    assert defects.sf(thresholds).mean() == pytest.approx(0.95, abs=0.015)
    assert np.mean(defects.sf(thresholds) >= points[0].least_recall) >= 0.9
    assert norm.sf(thresholds).mean() < 0.23


def test_a_classifier_trades_false_alarms_for_recall(tmp_path):
    images, labels = striped_set(40)
    names = np.array(["good", "bent", "cut"])[np.where(np.arange(120) % 4, labels, np.roll(labels, 40))]
    eager = regraft.fit(images, names, recall=0.97, out=tmp_path, **TINY)
    careful = regraft.fit(images, names, false_alarms=0.03, **TINY)
    assert eager.validation.recall > 0.9 > careful.validation.recall
    assert eager.validation.false_alarms > 0.2 > careful.validation.false_alarms
    loaded = regraft.load(tmp_path)
    assert (loaded.operating_point, loaded.validation) == (eager.operating_point, eager.validation)
    for row, probabilities in zip(loaded.predict(images), loaded.probabilities(images), strict=True):
        bent, cut, good = probabilities
        is_flagged = np.log((1 - good) / good) > loaded.operating_point.threshold
        assert row.label == (("bent" if bent > cut else "cut") if is_flagged else "good")
    assert "What a higher recall costs" in (tmp_path / "report.html").read_text()


def test_the_command_line_states_the_promise(photos, tmp_path, caplog):
    words = ["fit", str(photos), *TINY_FLAGS, "--normal", "down", "--recall", "0.95", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, words)
    assert "Expected recall: 95.0% of defects, and with 90% confidence at least" in result.stdout
    assert "24 defects cannot show a recall of 95%" in caplog.text
    facts = json.loads(CliRunner().invoke(app, [*words, "--overwrite", "--json"]).stdout)
    assert facts["operating_point"]["normal_images"] == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recall": 95}, "such as 0.95"),
        ({"false_alarms": 0}, "above 0 and below 1"),
        ({"recall": 0.9, "false_alarms": 0.1}, "Give one"),
        ({"recall": 0.9}, "Name it with --normal"),
        ({"normal": "down"}, "--normal alone changes nothing"),
        ({"normal": "down", "recall": 0.9, "head": "finetune", "epochs": 1, "holdout": 0}, "keep holdout above 0"),
    ],
)
def test_a_threshold_that_cannot_be_set_is_refused(photos, settings, message):
    with pytest.raises(RegraftError, match=message):
        regraft.fit(photos / "train", **TINY, **settings)


def test_a_number_has_no_threshold():
    with pytest.raises(RegraftError, match="A regressor has no threshold"):
        regraft.fit(*measured_set(12), task="regression", recall=0.9, **TINY)


def test_a_classifier_draws_where_it_looks(model_folder, photos, tmp_path):
    image = next((photos / "test" / "down").iterdir())
    (row,) = regraft.predict(model_folder, image, draw=tmp_path, probabilities=True)
    red, _, blue = np.array(Image.open(tmp_path / f"{image.stem}.jpg"), int).transpose(2, 0, 1)
    assert row["label"] == "down"
    assert 0 < np.mean(red - blue > 100) < 1
