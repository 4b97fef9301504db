"""The contract that every task keeps: each goes through every command in the same way."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass

import pytest
from helpers import TINY, measured_set, tagged_set, write_classes, write_labelled, write_parts, write_scenes
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.tasks.entry import LabelledData
from regraft.tasks.registry import TASKS, WHOLE_IMAGE_TASKS, task_named


@dataclass
class Example:
    write: Callable  # given a folder and a seed, it writes one split
    settings: dict
    leading_scores: list


EXAMPLES = {
    "classification": Example(
        lambda folder, seed: write_classes(folder, 6, seed), TINY, ["accuracy", "balanced_accuracy"]
    ),
    "multilabel": Example(
        lambda folder, seed: write_labelled(folder, *tagged_set(24, seed)),
        TINY,
        ["mean_average_precision", "micro_f1", "macro_f1"],
    ),
    "regression": Example(
        lambda folder, seed: write_labelled(folder, *measured_set(24, seed)),
        TINY,
        ["mean_absolute_error", "r2", "coverage"],
    ),
    "anomaly": Example(lambda folder, seed: write_parts(folder, 6, 3, seed), TINY, ["auroc", "recall", "false_alarms"]),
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
    assert kind.from_json(config).to_json() == model.task_definition.to_json()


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
    assert regraft.check(root / "data", task=model.task).error is None
    assert "test image" in (root / "model" / "report.html").read_text()


of_whole_images = pytest.mark.parametrize("fitted", WHOLE_IMAGE_TASKS, indirect=True)


@of_whole_images
def test_diagnose_and_suggest_take_a_task_of_whole_images(fitted, tmp_path):
    root, model, _ = fitted
    printed = run("diagnose", root / "model", "--on", root / "data", "--task", model.task, "--out", tmp_path / "stages")
    assert model.cut in printed
    assert task_named(model.task).metric_name in (tmp_path / "stages" / "report.html").read_text()
    assert len(regraft.suggest(root / "data" / "test", count=3, model=root / "model")) == 3


@of_whole_images
@pytest.mark.parametrize(
    "settings", [{"head": "linear"}, {"head": "finetune", "epochs": 1}, {"head": "cct-2/3x1", "epochs": 1}], ids=str
)
def test_every_kind_of_head_takes_a_task_of_whole_images(fitted, settings, tmp_path):
    root, model, _ = fitted
    other = regraft.fit(root / "data", task=model.task, out=tmp_path, **TINY, **settings)
    assert (other.task, other.head, type(other.test)) == (model.task, settings["head"], type(model.test))
    assert regraft.evaluate(tmp_path, root / "data") == other.test


def test_a_task_that_the_data_does_not_suit_is_refused(photos):
    with pytest.raises(RegraftError, match="--task detection needs COCO"):
        regraft.fit(photos, task="detection")
    with pytest.raises(RegraftError, match="Did you mean 'detection'"):
        regraft.fit(photos, task="detect")
