"""No figure is stated from too few images."""

import json
import re

import pytest
from helpers import TINY, inspected_set, measured_set, striped_set, tagged_set, write_classes
from typer.testing import CliRunner

import regraft
from regraft.cli import app

PIXELS = {"cut": "pixels", "size": 8}
FIGURE = re.compile(r"\d\.\d%|95% interval")


def texts(scores):
    return " ".join([str(scores), *scores.summary(), *scores.summary("test"), scores._repr_html_()])


def test_one_test_image_gets_no_figure_but_programs_still_read_it(photos, tmp_path):
    test = write_classes(tmp_path / "test", 1, seed=7, classes=("across",))
    model = regraft.fit(photos / "train", test=test, out=tmp_path / "model", **PIXELS)
    assert "No figure is stated from 1 test image. It needs 9 more images." in (
        tmp_path / "model" / "report.html"
    ).read_text("utf-8")
    assert not FIGURE.search(texts(model.test) + model._repr_html_())
    words = ["evaluate", str(tmp_path / "model"), str(test)]
    printed = CliRunner().invoke(app, words).stdout
    assert "It needs 9 more images" in printed and "%" not in printed
    stored = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    assert stored["accuracy"] == model.test.accuracy and stored["images_needed"]["image"] == 9


@pytest.mark.parametrize("labelled", [tagged_set, measured_set])
def test_copies_count_once(labelled):
    model, (images, labels) = regraft.fit(*labelled(16), **PIXELS), labelled(3, seed=1)
    scores = regraft.evaluate(model, [*images] * 4, labels * 4)
    assert scores.summary() == [
        "No figure is stated from 12 images. It needs 7 more images, as copies and groups count once."
    ]
    assert not FIGURE.search(texts(scores))


def test_five_examples_of_two_classes_are_enough():
    scores = regraft.fit(*striped_set(5, classes=2), **PIXELS).validation
    assert "10 images)" in str(scores) and "needs" not in texts(scores)


@pytest.mark.parametrize("settings", [{"task": "anomaly"}, {"false_alarms": 0.2}], ids=["anomaly", "classes"])
def test_one_defect_gets_no_recall(settings):
    model = regraft.fit(inspected_set(6, 3)[0], ["good"] * 6 + ["defect"] * 3, **settings, **TINY)
    scores = regraft.evaluate(model, inspected_set(11, 1, seed=1)[0], ["good"] * 11 + ["defect"])
    text = " ".join(scores.summary()).lower()
    assert "recall: not stated (it needs 4 more defects)" in text and re.search(r"false alarms: \d", text)
    assert re.search(r"(auroc|balanced accuracy): not stated", text)
    assert "needs 4 more" in next(row for row in scores.table()[1] if row[0] == "defect")


def test_a_student_is_not_compared_on_three_images(model_folder, photos, tmp_path):
    test = write_classes(tmp_path / "test", 1, seed=7)
    regraft.distill(model_folder, photos / "test", test=test, out=tmp_path / "small", epochs=1, cached_views=0, **TINY)
    page = (tmp_path / "small" / "report.html").read_text("utf-8")
    assert "It needs 7 more images" in page and not FIGURE.search(page)
