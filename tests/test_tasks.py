"""The contract that every task keeps: each goes through every command in the same way."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass

import pytest
from helpers import TINY, write_classes, write_scenes
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.tasks.table import TASKS, task_named
from regraft.tasks.task import LabelledData


@dataclass
class Example:
    write: Callable  # given a folder and a seed, it writes one split
    settings: dict
    leading_scores: list


EXAMPLES = {
    "classification": Example(
        lambda folder, seed: write_classes(folder, 6, seed), TINY, ["accuracy", "balanced_accuracy"]
    ),
    "detection": Example(
        lambda folder, seed: write_scenes(folder, 4, seed),
        TINY | {"size": 96, "epochs": 1, "pyramid_width": 8, "regions": 8, "proposals": 10},
        ["box_ap", "mask_ap"],
    ),
}


@pytest.fixture(scope="module", params=TASKS)
def fitted(request, tmp_path_factory):
    example, root = EXAMPLES[request.param], tmp_path_factory.mktemp(request.param)
    for seed, split in enumerate(("train", "test")):
        example.write(root / "data" / split, seed)
    model = regraft.fit(root / "data", task=request.param, out=root / "model", precision="float32", **example.settings)
    return root, model, example


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_a_task_reads_its_data_and_is_stored_whole(fitted):
    root, model, _ = fitted
    kind, source = task_named(model.task), LabelledData(root / "data")
    assert kind.can_read(source)
    task, train = kind.for_training(kind.read(source)["train"])
    assert task.classes == model.classes
    assert len(task.strata(train)) == len(train)
    config = json.loads((root / "model" / "config.json").read_text())
    assert config["kind"] == kind.model_kind == TASKS[model.task].model_kind
    assert kind.from_json(config).to_json() == model._task.to_json()


def test_a_loaded_model_answers_and_scores_as_the_fitted_one(fitted, tmp_path):
    root, model, _ = fitted
    model.save(tmp_path / "copy")
    loaded = regraft.load(tmp_path / "copy", task=model.task)
    assert (type(loaded), loaded.classes, loaded.head, loaded.cut) == (
        type(model),
        model.classes,
        model.head,
        model.cut,
    )
    assert loaded.predict(root / "data" / "test") == regraft.predict(model, root / "data" / "test") != []
    assert regraft.evaluate(loaded, root / "data") == loaded.test == model.test
    for other in TASKS.keys() - {model.task}:
        with pytest.raises(RegraftError, match=f"a model for {model.task}, not {other}"):
            regraft.load(tmp_path / "copy", task=other)


def test_the_commands_take_it(fitted, tmp_path):
    root, model, example = fitted
    scores = json.loads(run("evaluate", root / "model", root / "data", "--json"))
    assert scores == json.loads(json.dumps(asdict(model.test)))
    assert all(isinstance(scores[name], float) for name in example.leading_scores)
    assert run("evaluate", root / "model", root / "data").startswith(model.test.summary()[0])
    for suffix in task_named(model.task).row_formats:
        run("predict", root / "model", root / "data" / "test", "--out", tmp_path / f"rows{suffix}")
        assert "0.png" in (tmp_path / f"rows{suffix}").read_text()
    assert regraft.check(root / "data").error is None
    assert "test image" in (root / "model" / "report.html").read_text()


def test_a_task_that_the_data_does_not_suit_is_refused(photos):
    with pytest.raises(RegraftError, match="--task detection needs COCO"):
        regraft.fit(photos, task="detection")
    with pytest.raises(RegraftError, match="Did you mean 'detection'"):
        regraft.fit(photos, task="detect")
