"""regraft beside scikit-learn, pandas, polars and notebooks."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import CLASSES, ROOT, TINY, measured_set, striped_set, write_classes
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, cross_val_score

import regraft
from regraft import RegraftError


@pytest.fixture(scope="module")
def files(photos):
    return sorted(map(str, photos.glob("train/*/*")))


def classes_of(files):
    return [Path(file).parent.name for file in files]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_data_frame_fits_as_its_folder_does(files, model_folder, frame):
    model = regraft.fit(frame({"path": files, "label": classes_of(files)}), **TINY)
    np.testing.assert_allclose(model.probabilities(files), regraft.load(model_folder).probabilities(files), atol=1e-4)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_a_missing_label_is_no_class(files, missing):
    frame = pd.DataFrame({"path": files, "label": pd.Series([missing, *classes_of(files[1:])], dtype=object)})
    assert regraft.check(frame).splits["train"].classes.keys() == set(CLASSES)


def test_probabilities_agree_with_the_rows(files, model_folder):
    model = regraft.load(model_folder)
    rows, probabilities = pd.DataFrame(model.predict(files)), model.probabilities(files)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities.max(axis=1), rows.confidence, atol=1e-6)
    assert [model.classes[place] for place in probabilities.argmax(axis=1)] == rows.label.tolist()


def test_out_of_fold_answers_give_the_stated_accuracy():
    images, labels = striped_set(10)
    labels[::7] = (labels[::7] + 1) % 3
    model = regraft.fit(images, labels, **TINY)
    answers = pd.DataFrame(model.out_of_fold)
    assert (answers.truth == answers.label).mean() == pytest.approx(model.validation.accuracy)
    assert model.validation.accuracy < 1


def test_the_classifier_works_in_cross_validation_and_keeps_its_labels(model_folder):
    images, labels = striped_set(8)
    estimator, labels = regraft.Classifier(str(model_folder)), 10 * labels - 1
    groups = np.arange(len(labels)) // 2
    assert cross_val_score(estimator, images, labels, groups=groups, cv=GroupKFold(2)).min() > 0.8
    fitted = pickle.loads(pickle.dumps(clone(estimator).fit(images, labels)))
    assert fitted.classes_.tolist() == [-1, 9, 19]
    np.testing.assert_array_equal(fitted.predict(images), labels)


def test_the_regressor_works_in_cross_validation(model_folder):
    assert cross_val_score(regraft.Regressor(str(model_folder)), *measured_set(40), cv=2).min() > 0.7


def test_a_class_weight_tips_doubtful_images():
    images, labels = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), np.uint8), ["a", "b"] * 20
    for heavy in "ab":
        model = regraft.fit(images[:40], labels, class_weight={heavy: 20}, **TINY)
        assert np.mean([row.label == heavy for row in model.predict(images[40:])]) > 0.7
    with pytest.raises(RegraftError, match="'c'"):
        regraft.fit(images[:40], labels, class_weight={"c": 2}, **TINY)


def test_results_show_as_tables_in_a_notebook_and_names_stay_text(tmp_path):
    model = regraft.fit(write_classes(tmp_path, 4, classes=("<b>", "c")), **TINY)
    for shown in (model, model.validation):
        assert "<table" in shown._repr_html_()
        assert "&lt;b&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()


def test_the_example_notebook_runs(photos, model_folder, monkeypatch):
    notebook = json.loads((ROOT / "examples" / "notebook.ipynb").read_text())
    first, *others = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    names = {}
    exec(first, names)
    names |= {"PHOTOS": photos / "train", "ENCODER": str(model_folder)}  # the first cell is for the reader to edit
    for cell in others:
        exec(cell, names)
    assert names["scores"].min() > 0.8
    assert len(names["answers"]) == 36
