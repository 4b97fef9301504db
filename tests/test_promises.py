"""What has been released keeps working: public names, and files of every format. Add to these; never change them."""

import inspect
import json
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import typer.main

import regraft
from regraft.cli import app

TABLE = "labels image_column label_column"
RUN = f"{TABLE} out recipe resume overwrite"
TRAINING_FLAGS = f"{RUN} encoder scratch size epochs batch_size seed device json"
ARGUMENTS = {
    "fit": f"data test unlabelled group_column task groups class_weight {RUN}",
    "suggest": "images count model random out overwrite seed device",
    "pretrain": f"data {RUN}",
    "diagnose": f"encoders on seen task group_column out overwrite {TABLE}",
    "evaluate": f"model data device group_column {TABLE}",
    "predict": "model images probabilities out draw masks every overwrite device",
    "serve": "model port host wait device",
    "study": "name scale data on encoder out part validate estimate overwrite device",
    "check": f"data task group_column {TABLE}",
    "export": f"model out overwrite portable int8 images {TABLE}",
    "distill": f"model data test unlabelled group_column groups {RUN}",
    "update": f"model data drop test unlabelled group_column groups class_weight normal recall false_alarms {TABLE} "
    "device out resume overwrite",
    "Features": "encoder stages size device",
    "label": "images out classes task model words every port browser wait encoder size device",
    "load": "folder device task",
    "Classifier": "encoder cut head size time class_weight recipe seed device",
    "Regressor": "encoder cut head size time recipe seed device",
    "nn.Projector": "in_features hidden out layout activation count",
    "nn.CosineClassifier": "in_features classes scale",
    "nn.BYOLLoss": "",
    "nn.InfoNCELoss": "temperature",
    "nn.SupConLoss": "temperature",
    "nn.TransformerHead": "name channels side classes image_size",
    "nn.JoinedHead": "widths classes",
    "metrics.inter_class_distance": "features labels",
    "metrics.intra_class_distance": "features labels",
    "metrics.discriminative_ratio": "features labels",
    "metrics.feature_mixtureness": "features labels unseen k",
    "metrics.feature_redundancy": "features centred",
    "metrics.semantic_overlap": "probabilities labels",
    "metrics.psi": "features labels unseen",
    "metrics.transfer_threshold": "psi psi_limit overlap",
    "metrics.logme": "features labels",
    "metrics.rankme": "features",
}
FLAGS = {
    "fit": f"{TRAINING_FLAGS} test cut head unlabelled time group_column task normal recall false_alarms",
    "pretrain": f"{TRAINING_FLAGS} objective projector",
    "diagnose": f"{TABLE} on seen protocol channels size max_images neighbours seed device out overwrite json "
    "task group_column",
    "evaluate": f"{TABLE} group_column device json",
    "predict": "out draw masks every sort_into probabilities overwrite device json",
    "serve": "port host device",
    "check": f"{TABLE} task group_column json",
    "export": f"out overwrite portable int8 images {TABLE}",
    "distill": f"{TRAINING_FLAGS} test cut unlabelled time latency group_column",
    "label": "out classes task model words every port no_browser encoder size device",
    "update": f"{TABLE} drop test unlabelled group_column normal recall false_alarms device out resume overwrite json",
    "cache": "clear",
    "study": "list scale data on encoder out part validate estimate overwrite device json",
    "suggest": "count model random out overwrite seed device json",
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_public_names_keep_their_arguments(name):
    assert set(ARGUMENTS[name].split()) <= inspect.signature(attrgetter(name)(regraft)).parameters.keys()


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    offered = {flag for parameter in typer.main.get_command(app).commands[command].params for flag in parameter.opts}
    assert {"--" + flag.replace("_", "-") for flag in FLAGS[command].split()} <= offered


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Written by release 0.1.0. Most of the encoder's weights are zero, so that the archive is small."""
    for archive in Path(__file__).parent.glob("fixtures/format-1*.zip"):
        shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text()) | json.loads(Path("more-expected.json").read_text())


@pytest.fixture
def stored_fits(stored):
    return json.loads(Path("fits-expected.json").read_text())


@pytest.mark.parametrize("name", ["joined", "hybrid"])
def test_models_of_format_1_predict_as_they_did(stored, name):
    rows = regraft.predict(name, "images")
    assert [row.label for row in rows] == stored[name]["labels"]
    assert [row.confidence for row in rows] == pytest.approx(stored[name]["confidences"], abs=1e-3)


@pytest.mark.parametrize("name", ["joined", "searched", "fine-tuned", "hybrid", "on-pixels"])
def test_models_of_format_1_answer_as_they_did_on_new_images(stored_fits, name):
    for row, before in zip(regraft.predict(name, "small/test"), stored_fits[name], strict=True):
        assert (row.label, row.unfamiliar) == (before["label"], before["unfamiliar"])
        assert row.confidence == pytest.approx(before["confidence"], abs=1e-3)


@pytest.mark.parametrize("name", ["interrupted-fine-tuning", "interrupted-detector"])
def test_fits_of_format_1_resume(stored_fits, name, capsys):
    run = stored_fits[name]
    regraft.fit(run["data"], out=name, resume=True, **run["settings"])
    assert "Resuming at step 3" in capsys.readouterr().err
    losses = [json.loads(line)["loss"] for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(run["losses"], rel=5e-3)


def test_an_encoder_of_format_1_measures_as_it_did(stored):
    assert regraft.diagnose("encoder", "images").encoders[0].measures == pytest.approx(stored["measures"], rel=1e-3)


def test_a_run_and_a_recipe_of_format_1_resume(stored):
    regraft.pretrain("images", recipe="recipe.toml", out="interrupted", resume=True)
    losses = [json.loads(line)["loss"] for line in Path("interrupted/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(stored["losses"], rel=1e-3)


def test_a_detector_of_format_1_finds_what_it_did(stored):
    best = max(regraft.predict("detector", "scenes"), key=lambda row: row["score"])
    assert best["label"] == stored["best"]["label"]
    assert best["score"] == pytest.approx(stored["best"]["score"], abs=1e-3)
    assert best["bbox"] == pytest.approx(stored["best"]["bbox"], abs=0.1)


def test_a_study_of_format_1_is_found_done(stored):
    result = regraft.study("mine.toml", data="small")
    assert (result.estimated_seconds, result.rows) == (0, stored["rows"])


@pytest.mark.parametrize(
    ("version", "name"),
    [(2, "classifier"), (2, "tagger"), (2, "regressor"), (3, "thresholded"), (3, "finder"), (3, "patches")],
)
def test_models_of_later_formats_answer_as_they_did(tmp_path, version, name):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / f"format-{version}.zip", tmp_path)
    model, expected = regraft.load(tmp_path / name), json.loads((tmp_path / "expected.json").read_text())[name]
    # The text of a figure is withheld where it rests on under ten images, so the figure itself is compared.
    assert model.validation.all_figures()[0].text in expected["validation"]
    assert model.validation.images < 10 or str(model.validation) == expected["validation"]
    for row, before in zip(model.predict(tmp_path / "images"), expected["rows"], strict=True):
        for field, value in before.items():
            assert getattr(row, field) == (
                pytest.approx(value, abs=1e-3, rel=1e-4) if isinstance(value, float) else value
            )


def test_a_run_with_learnt_images_of_format_1_is_updated(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "learnt-1.zip", tmp_path)
    updated = regraft.update(tmp_path / "model", tmp_path / "new")
    assert updated.changes.corrections == (("old/down/0.png", "down", "across"),)
    assert (updated.classes, updated.changes.added) == (("across", "checks", "down"), 2)
    assert (updated.changes.before.images, updated.changes.before.accuracy) == (11, 7 / 11)


@pytest.fixture
def format_4(tmp_path, monkeypatch):
    """Each model is one file. The run, of format 2, was stopped before it had a model."""
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-4.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["classifier", "finder", "segmenter", "detector"])
def test_models_of_format_4_answer_as_they_did(format_4, name):
    model = regraft.load(f"{name}.safetensors")
    for row, before in zip(map(model.task_definition.fields, model.predict("images")), format_4[name], strict=True):
        for field, value in before.items():
            assert row[field] == (pytest.approx(value, 1e-3, 2e-3) if isinstance(value, float | list) else value)


def test_a_run_of_format_2_resumes(format_4):
    model = regraft.fit("photos", out="run", resume=True, cut="pixels", size=8, precision="float32")
    assert [row.label for row in model.predict("images")] == [row["label"] for row in format_4["classifier"]]
