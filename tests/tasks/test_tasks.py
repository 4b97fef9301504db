"""The contract that every task keeps: each goes through every command in the same way.

A new task needs only an example of its data in task_examples.py.
"""

import json
import shutil
from dataclasses import asdict
from urllib.request import urlopen

import av
import numpy as np
import pytest
from helpers import (
    TINY,
    assert_same_weights,
    write_clip,
)
from PIL import Image
from task_examples import EXAMPLES, USES
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from regraft.tasks.entry import LabelledData
from regraft.tasks.registry import TASKS, task_named
from regraft.tasks.whole_image.entry import ENTRIES


@pytest.fixture(scope="module", params=TASKS)
def fitted(request, tmp_path_factory):
    example, root = EXAMPLES[request.param], tmp_path_factory.mktemp(f"private-{request.param}")
    for seed, split in enumerate(("train", "test")):
        example.write(root / "data" / split, seed)
    model = regraft.fit(root / "data", task=request.param, out=root / "model", precision="float32", **example.settings)
    return root, model, example


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def printed_rows(*words):
    text = run("predict", *words, "--json")
    return json.loads(text) if text.startswith("[") else list(map(json.loads, text.splitlines()))


def test_a_task_reads_its_data_and_is_stored_whole(fitted):
    root, model, _ = fitted
    entry, source = task_named(model.task), LabelledData(root / "data")
    assert entry.can_read(source)
    settings = entry.settings({})
    train = entry.for_training(entry.read(source)["train"], settings)
    task = entry.imported("task").of(train, settings)
    assert task.classes == entry.classes(train, settings) == model.classes
    assert len(task.strata(train)) == len(train)
    config = json.loads((root / "model" / "config.json").read_text())
    assert config["kind"] == entry.model_kind
    assert task.from_json(config).to_json() == model.task_definition.to_json()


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


def test_one_file_is_the_whole_model_and_names_no_file(fitted, tmp_path):
    root, model, example = fitted
    data = shutil.copytree(root / "data", tmp_path / "private")
    for split in ("train", "test"):
        min((data / split).rglob("*.png")).write_text("not an image")
    settings = example.settings | {"encoder": root / "model" / "model.safetensors", "scratch": False}
    model = regraft.fit(data, task=model.task, out=tmp_path / "run", **settings)
    assert len(model.test.skipped) == 1
    for name in ("model.safetensors", "config.json"):
        content = (tmp_path / "run" / name).read_bytes()
        assert not [word for word in (b"private", b".png", b"pytest") if word in content]
    file = (tmp_path / "run" / "model.safetensors").rename(tmp_path / "passed on.safetensors")
    shutil.rmtree(tmp_path / "run")
    assert regraft.predict(file, root / "data" / "test") == model.predict(root / "data" / "test")
    assert str(regraft.load(file).test) == str(model.test)
    run("evaluate", file, root / "data" / "test")
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    with pytest.raises(RegraftError, match=r"passed on\.safetensors is missing, damaged"):
        regraft.load(file)


def test_copies_of_training_images_are_not_scored(fitted, tmp_path, caplog):
    root, model, example = fitted
    data = shutil.copytree(root / "data", tmp_path / "data")
    original, copy = (min((data / split).rglob("*.png")) for split in ("train", "test"))
    Image.open(original).save(copy, compress_level=0)
    scores = regraft.fit(data, task=model.task, **example.settings).test
    assert scores.images == regraft.evaluate(model, data).images == model.test.images - 1
    assert [skip["file"] for skip in scores.skipped] == [str(copy)]
    assert f"Left out 1 of the {model.test.images} test images" in caplog.text


def test_a_run_resumes_and_is_replaced_only_when_asked(fitted, tmp_path):
    root, model, example = fitted
    out = shutil.copytree(root / "model", tmp_path / "run")
    same = {"task": model.task, "out": out, "precision": "float32", **example.settings}
    with pytest.raises(RegraftError, match="already holds a run"):
        regraft.fit(root / "data", **same)
    with pytest.raises(RegraftError, match="the data changed"):
        regraft.fit(root / "data" / "test", resume=True, **same)
    for name in ("model.safetensors", "config.json", "report.html"):  # as if it had been killed before the end
        (out / name).unlink()
    regraft.fit(root / "data", resume=True, **same)
    assert_same_weights(out, root / "model")
    regraft.fit(root / "data" / "test", overwrite=True, **same)
    assert regraft.load(out).test is None


def test_a_clip_gives_the_rows_of_its_frames_with_their_times_and_is_drawn(fitted, tmp_path):
    root, model, _ = fitted
    photos = [np.asarray(Image.open(path)) for path in sorted((root / "data" / "test").rglob("*.png"))[:3]]
    clip = write_clip(tmp_path / "clip.mp4", photos, [0, 0.25, 1])
    with av.open(str(clip)) as container:
        frames = {f"#{n}": (each.time, each.to_ndarray(format="rgb24")) for n, each in enumerate(container.decode())}
    task, rows = model.task_definition, regraft.predict(model, clip, draw=tmp_path / "drawn")
    alike = map(task.fields, model.predict([pixels for _, pixels in frames.values()]))
    expected = [row | {"file": str(clip), "time": frames[row["file"]][0]} for row in alike]
    assert [{"time": getattr(row, "time", None)} | task.fields(row) for row in rows] == expected != []
    printed = printed_rows(root / "model", clip, "--every", "1s")
    assert [row["time"] for row in printed] == [row["time"] for row in expected if row["time"] != 0.25]
    with av.open(str(tmp_path / "drawn" / "clip.mp4")) as container:
        assert [each.time for each in container.decode()] == [0, 0.25, 1]


def test_the_server_gives_the_rows_of_predict(fitted):
    root, model, _ = fitted
    photo = min((root / "data" / "test").rglob("*.png"))
    expected = [row | {"file": "#0"} for row in printed_rows(root / "model", photo)]
    with regraft.serve(model, port=0, wait=False) as server:
        rows = json.load(urlopen(server.url + "predict", photo.read_bytes()))
        assert rows == expected != [] or rows == [pytest.approx(expected[0], abs=1e-4)]  # `fit` cached a batch
        (drawn,) = json.load(urlopen(server.url + "draw", photo.read_bytes()))
        assert drawn["rows"] == rows and drawn["answer"] and max(Image.open(urlopen(drawn["drawing"])).size) == 768
        (row,) = json.load(urlopen(server.url + "predict", b"text"))
        assert row["error"] == "not an image in a known format"
        described = json.load(urlopen(server.url + "model"))
    assert (described["task"], described["classes"]) == (model.task, list(model.classes))
    assert described["test"]["images"] == model.test.images


@pytest.mark.parametrize("ability", USES, ids=lambda ability: ability.name)
def test_it_does_what_it_declares_and_refuses_the_rest(fitted, ability, tmp_path):
    root, model, _ = fitted
    arguments, entry = (model, root / "data" / "test", tmp_path / "out"), task_named(model.task)
    if ability in entry.abilities:
        assert USES[ability](*arguments)
        return
    with pytest.raises(RegraftError, match=f"^A {entry.model_kind} (cannot|gives|has) "):
        USES[ability](*arguments)
    assert not list(tmp_path.iterdir())


of_whole_images = pytest.mark.parametrize("fitted", [entry.name for entry in ENTRIES], indirect=True)


@of_whole_images
def test_diagnose_takes_a_task_of_whole_images(fitted, tmp_path):
    root, model, _ = fitted
    printed = run("diagnose", root / "model", "--on", root / "data", "--task", model.task, "--out", tmp_path / "stages")
    assert model.cut in printed
    assert model.task_definition.metric_name in (tmp_path / "stages" / "report.html").read_text()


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
