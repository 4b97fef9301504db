import csv
import io
import json
import os
import subprocess
import sys
import typing

import pytest
from helpers import REGRAFT, TINY_FLAGS, write_classes

from regraft.cli import main
from regraft.core.settings import PretrainSettings
from regraft.networks.projector import LAYOUTS
from regraft.research.objectives.table import OBJECTIVES


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["regraft", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("command", [[], ["fit"], ["diagnose"]])
def test_help_imports_nothing_heavy(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *REGRAFT[1:], *command, "--help"], capture_output=True, text=True
    )
    assert "Usage: regraft" in result.stdout
    assert not {"torch", "numpy"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_check_and_every_mistake_in_flags_or_paths_answer_without_torch(photos, model_folder):
    data, model = str(photos / "train"), str(model_folder)
    mistakes = {
        "'nowhere' does not exist": ["fit", data, "--test", "nowhere"],
        "with its unit": ["fit", data, "--time", "10"],
        "Did you mean 'finetune'": ["fit", data, "--head", "finetun"],
        "Did you mean 'anomaly'": ["fit", data, "--task", "anomalies"],
        "no device 'gpu'": ["fit", data, "--device", "gpu"],
        "such as 0.95": ["fit", data, "--recall", "95"],
        "already holds a run": ["fit", data, "--out", model],
        "Did you mean 'byol'": ["pretrain", data, "--objective", "boyl"],
        "no protocol 'x'": ["diagnose", model, "--on", data, "--protocol", "x"],
        "is not a folder": ["predict", "nowhere", data],
        "Name a file that ends in": ["predict", model, data, "--out", "rows.txt"],
        "has no config.json": ["evaluate", data, data],
        "'gone' does not exist": ["suggest", "gone"],
        "setting latency": ["distill", model, data, "--latency", "quick"],
        "none is not a folder": ["export", "none", "--out", "model.onnx"],
    }
    script = f"""
import sys
from typer.testing import CliRunner
from regraft.cli import app
assert CliRunner().invoke(app, ["check", {data!r}]).exit_code == 0
for message, words in {mistakes!r}.items():
    assert message in str(CliRunner().invoke(app, words).exception), words
    assert "torch" not in sys.modules, words
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_settings_name_every_objective_and_projector():
    hints = typing.get_type_hints(PretrainSettings)
    assert set(typing.get_args(hints["objective"])) == set(OBJECTIVES)
    assert set(typing.get_args(hints["projector"])) == set(LAYOUTS)


@pytest.mark.usefixtures("without_charts")
def test_pretrain_diagnose_fit_evaluate_predict(run, photos, tmp_path):
    assert run("pretrain", photos, "--projector", "none", "--epochs", 1, *TINY_FLAGS)[0] == 0
    code, out, _ = run("diagnose", "encoder", "--on", photos / "train")
    assert (code, out.splitlines()[-1].split()[:2]) == (0, ["regraft", "fit"])
    assert json.loads(run("diagnose", "encoder", "--on", photos / "train", "--json")[1])["report"].startswith(
        "diagnosis-2"
    )
    code, out, _ = run("fit", photos / "train", "--encoder", "encoder", "--test", photos / "test")
    assert (code, "Test accuracy: 100.0%" in out) == (0, True)
    scores = json.loads(run("evaluate", "model", photos / "test", "--json")[1])
    assert (scores["accuracy"], scores["balanced_accuracy"], scores["images"]) == (1, 1, 18)
    assert "checks" in run("evaluate", "model", photos)[1]

    rows = list(csv.DictReader(io.StringIO(run("predict", "model", photos / "test")[1])))
    assert list(rows[0]) == ["file", "label", "confidence", "unfamiliar", "error"]
    assert [row["label"] for row in rows] == [row["file"].split(os.sep)[-2] for row in rows]
    assert run("predict", "model", photos / "test", "--out", "rows.jsonl")[:2] == (0, "")
    assert [json.loads(line)["file"] for line in (tmp_path / "rows.jsonl").open()] == [row["file"] for row in rows]
    assert "already exists" in run("predict", "model", photos / "test", "--out", "rows.jsonl")[2]
    assert "has no head" in run("predict", "encoder", photos / "test")[2]


def test_a_model_predicts_offline_with_empty_caches(model_folder, photos, tmp_path):
    elsewhere = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(
        [*REGRAFT, "predict", model_folder, photos / "test" / "down"], env=elsewhere, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr, result.stdout.count(",down,")) == (0, "", 6)


def test_names_stay_text_and_predictions_are_a_label_table(run, tmp_path):
    write_classes(tmp_path / "photos", 4, classes=("=1+1", "\x1b[31m[red]", "-1"))
    run("fit", "photos", *TINY_FLAGS)
    assert "\\x1b[31m[red]" in run("evaluate", "model", "photos")[1]
    run("predict", "model", "photos", "--out", "rows.csv")
    assert ",'=1+1," in (tmp_path / "rows.csv").read_text()
    assert json.loads(run("evaluate", "model", "photos", "--labels", "rows.csv", "--json")[1])["accuracy"] == 1


def test_predict_fails_only_if_nothing_is_readable(run, model_folder, photos, tmp_path):
    (tmp_path / "empty.jpg").touch()
    code, out, _ = run("predict", model_folder, "empty.jpg", photos / "test" / "down")
    assert (code, out.splitlines()[1]) == (0, "empty.jpg,,,,the file is empty")
    assert run("predict", model_folder, "empty.jpg", "--out", "rows.csv")[0] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["empty.jpg"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "nowhere"], "'nowhere' does not exist"),
        (["fit", "x", "--head", "joint"], "Did you mean 'joined'"),
        (["fit", "x", "--epochs", "0"], "epochs is 0. Make it at least 1"),
        (["fit", ".", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["fit", "x", "--recipe", "nonsense"], "no recipe 'nonsense'"),
        (["fit", "x", "--resume", "--overwrite"], "only one of them"),
        (["pretrain", "x", "--objective", "simclr"], "Choose from: softmax, cosine, supcon, moco, byol"),
        (["pretrain", "x", "--projector", "big"], "no projector 'big'"),
        (["predict", "nowhere", "."], "nowhere is not a folder"),
        (["suggest", ".", "--out", "rows.xlsx"], "ends in .csv"),
        (["fit", "x", "--time", "10"], "with its unit"),
    ],
)
def test_bad_input_gets_one_plain_message(run, tmp_path, arguments, message):
    code, out, error = run(*arguments)
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert message in error
    assert not list(tmp_path.iterdir())
