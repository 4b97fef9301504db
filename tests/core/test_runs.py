"""What a command leaves in its folder: the old result or the new one, whole, and every file of the user."""

import json
import shutil
import signal
import threading
from functools import partial

import pytest
import torch
from helpers import SMALL_PROJECTOR, TINY, assert_same_weights, opened, save, weights_of, write_classes
from killer import KILLED, every_state, forks, killed_at_change
from safetensors.torch import save_file

import regraft
from regraft import RegraftError
from regraft.core.folders import current_file, locked
from regraft.core.run_folder import claimed_run
from regraft.core.settings import FitSettings
from regraft.train.objective import Objective

SMALL = TINY | {"encoder": "test_resnet", "stem_stride": 4, "device": "cpu", "precision": "float32"}
TRAINED = SMALL | {"epochs": 2, "batch_size": 18}
PRETRAINED = TRAINED | SMALL_PROJECTOR
USERS_FILES = ("notes.txt", "snapshots/cat.png", "snapshots/epoch-0001/cat.png", "checkpoints/best.pt", ".my.partial")


def contents(folder):
    """Return each file's bytes by its name, hidden files included."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def visible(folder):
    return {name: content for name, content in contents(folder).items() if ".regraft-" not in name}


def add_users_files(folder):
    for name in USERS_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def recovered(folder):
    """Return what a folder holds for the next command that writes to it."""
    with locked(folder):
        return visible(folder)


@pytest.fixture(scope="module")
def commands(photos):
    """Each command that writes a run, as a function of `out` and other keywords."""
    encoder = partial(regraft.pretrain, photos / "train", **PRETRAINED)
    return {"fit": partial(regraft.fit, photos / "train", **SMALL), "pretrain": encoder}


@pytest.fixture(scope="module")
def finished(commands, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    for name, command in commands.items():
        command(out=root / name)
    return root


@pytest.fixture
def model(finished, tmp_path):
    return shutil.copytree(finished / "fit", tmp_path / "model")


@forks
@pytest.mark.parametrize(
    ("old", "new"), [("fit", "pretrain"), ("pretrain", "fit"), ("fit", "diagnose"), ("fit", "save")]
)
def test_killed_at_any_moment_of_an_overwrite_the_folder_holds_one_whole_result(
    commands, finished, photos, tmp_path, old, new
):
    out = shutil.copytree(finished / old, tmp_path / "out")
    add_users_files(out)
    before = visible(out)
    writers = commands | {
        "diagnose": partial(regraft.diagnose, finished / "pretrain", photos / "train"),
        "save": lambda out, overwrite: commands["fit"](seed=1).save(out, overwrite=overwrite),
    }
    states = every_state(out, partial(writers[new], out=out, overwrite=True), tmp_path / "states")
    after = contents(out)
    assert after != before
    assert [after[name].decode() for name in USERS_FILES] == list(USERS_FILES)
    if new in commands:
        assert after.keys() == {*contents(finished / new), *USERS_FILES}
    are_new = []
    for state in states:
        if new != "diagnose":  # a reader finds a matching pair before anything has tidied up
            pair = [current_file(state, name).read_bytes() for name in ("config.json", "model.safetensors")]
            assert pair in [[each["config.json"], each["model.safetensors"]] for each in (before, after)]
        assert recovered(state) in (before, after)
        are_new.append(visible(state) == after)
    assert are_new == sorted(are_new)
    assert 1 < sum(are_new) < len(states)


@forks
def test_a_model_loads_while_its_replacement_is_half_moved(commands, model, tmp_path):
    other = commands["fit"](head="linear")
    states = every_state(model, partial(other.save, model, overwrite=True), tmp_path / "states")
    assert {regraft.load(state).head for state in states} == {"joined", "linear"}


@forks
@pytest.mark.parametrize(("change", "flags"), [(2, {}), (12, {}), (12, {"overwrite": True})])
def test_a_killed_overwrite_resumes(commands, finished, model, change, flags):
    before = visible(model)
    assert killed_at_change(change, model, partial(commands["pretrain"], out=model, overwrite=True)) == KILLED
    assert visible(model) == before
    assert commands["pretrain"](out=model, resume=True, **flags) == model
    assert_same_weights(model, finished / "pretrain")
    assert contents(model).keys() == contents(finished / "pretrain").keys()
    assert ".regraft-" not in (model / "report.html").read_text(encoding="utf-8")


def test_an_interrupted_overwrite_goes_on_from_its_checkpoint(commands, model, monkeypatch, capsys):
    stops = [signal.SIGINT]
    fine_tune = partial(commands["fit"], out=model, head="finetune", **TRAINED)
    monkeypatch.setattr(Objective, "after_step", lambda self, done: stops and signal.raise_signal(stops.pop()))
    with pytest.raises(KeyboardInterrupt):
        fine_tune(overwrite=True)
    assert regraft.load(model).head == "joined"
    with pytest.raises(RegraftError, match="continue it with --resume"):
        fine_tune()
    fine_tune(resume=True)
    assert "Resuming at step 1" in capsys.readouterr().err
    assert regraft.load(model).head == "finetune"


def test_an_overwrite_that_fails_at_once_changes_nothing(model):
    before = sorted(model.rglob("*"))
    with pytest.raises(RegraftError):
        regraft.fit("no/such/folder", out=model, overwrite=True)
    assert sorted(model.rglob("*")) == before


def test_photos_inside_the_folder_can_be_fitted_and_are_kept(model):
    data = write_classes(model / "snapshots", 2)
    before = contents(data)
    regraft.fit(data, out=model, overwrite=True, **SMALL)
    assert contents(data) == before


@pytest.mark.parametrize("name", ["{}/doubts.csv", "{}/../model/doubts.csv", "{}", "resnet18={}/model.safetensors"])
def test_an_input_is_never_replaced(model, name):
    (model / "doubts.csv").touch()
    with (
        pytest.raises(RegraftError, match="would be lost"),
        claimed_run(model, overwrite=True, inputs=[name.format(model)]),
    ):
        pass


def test_corrections_in_the_list_of_doubts_are_never_replaced(commands, tmp_path):
    out = tmp_path / "model"
    with claimed_run(out) as run:
        run.begin("fit", FitSettings())
        (run.path / "doubts.csv").write_text("file,label\n1.png,cat\n")
    (out / "doubts.csv").write_text("file,label\n1.png,dog\n")
    with pytest.raises(RegraftError, match=r"doubts\.csv has been edited.*Move it"):
        commands["fit"](out=out, overwrite=True)
    (out / "doubts.csv").rename(tmp_path / "corrected.csv")
    commands["fit"](out=out, overwrite=True)


def test_a_file_of_the_users_with_one_of_our_names_is_never_replaced(commands, finished, tmp_path):
    out = shutil.copytree(finished / "pretrain", tmp_path / "out")
    (out / "doubts.csv").write_text("mine")
    with pytest.raises(RegraftError, match="regraft did not write it"):
        commands["fit"](out=out, overwrite=True)


@pytest.mark.parametrize("record", ['{"format": 1}', '{"format": 1, "command": "train", "settings": {}}', "[]", "{"])
def test_another_programs_run_is_left_alone(commands, tmp_path, record):
    (tmp_path / "run.json").write_text(record)
    save(tmp_path / "snapshots" / "1.png")
    (tmp_path / "config.json").write_text("{}")
    before = contents(tmp_path)
    for flag in ("overwrite", "resume"):
        with pytest.raises(RegraftError, match="--out"):
            commands["fit"](out=tmp_path, **{flag: True})
    assert contents(tmp_path) == before


def test_the_second_command_on_a_folder_stops(commands, model, tmp_path):
    errors = []

    def second(work):
        with pytest.raises(RegraftError, match="Another regraft command is writing") as caught:
            work()
        errors.append(caught.value)

    loaded = regraft.load(model)
    for out in (model, tmp_path / "new"):
        with claimed_run(out, overwrite=True) as run:
            run.begin("fit", FitSettings())
            second(partial(commands["fit"], out=out, resume=True))
            if out == model:
                thread = threading.Thread(target=second, args=[partial(loaded.save, model, overwrite=True)])
                thread.start()
                thread.join()
        commands["fit"](out=out, overwrite=True)
    assert len(errors) == 3


def test_resuming_notices_an_input_that_was_dropped_added_or_changed(tmp_path):
    def begin(out, **inputs):
        with claimed_run(tmp_path / out, resume=True) as run:
            run.begin("fit", FitSettings(), data="a", **inputs)

    begin("with", unlabelled="b")
    begin("without")
    for out, inputs, message in [
        ("with", {}, "it had the --unlabelled images"),
        ("with", {"unlabelled": "c"}, "the --unlabelled images changed"),
        ("without", {"unlabelled": "b"}, "it ran without the --unlabelled images"),
    ]:
        with pytest.raises(RegraftError, match=message):
            begin(out, **inputs)
    path = tmp_path / "without" / "run.json"
    format_1 = json.loads(path.read_text()) | {"format": 1}
    path.write_text(json.dumps(format_1 | {"records_every_input": True}))
    with pytest.raises(RegraftError, match="it ran without the --unlabelled images"):
        begin("without", unlabelled="b")
    path.write_text(json.dumps(format_1))  # as release 0.1.0 wrote it, which did not record that input
    begin("without", unlabelled="b")
    begin("without")


def test_one_changed_bit_in_the_weights_is_refused(model):
    content = bytearray((model / "model.safetensors").read_bytes())
    content[-1000] ^= 1
    (model / "model.safetensors").write_bytes(content)
    for use in (regraft.load, opened):
        with pytest.raises(RegraftError, match=r"damaged.*checksum.*Copy .*model again"):
            use(model)


def test_a_model_without_a_checksum_opens_unless_its_weights_are_not_numbers(model):
    config = json.loads((model / "config.json").read_text())
    del config["tensors_sha256"]
    (model / "config.json").write_text(json.dumps(config))
    regraft.load(model)
    weights = {name: tensor.clone() for name, tensor in weights_of(model).items()}
    weights["head.classifier.weight"][0, 0] = torch.nan
    save_file(weights, model / "model.safetensors")
    with pytest.raises(RegraftError, match="not numbers"):
        regraft.load(model)
