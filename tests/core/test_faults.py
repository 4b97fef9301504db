"""Kills, a full disk, damage, a shared cache and no connection: nothing is lost, or the message names the cure."""

import os
import random
import sys
import tempfile
from functools import partial

import huggingface_hub
import pytest
from helpers import SMALL_PROJECTOR, TINY, TINY_FLAGS, assert_same_weights
from killer import KILLED, command_line, exit_code, forks, in_another_process, killed_at_change, started

import regraft
from regraft import RegraftError
from regraft.core.cache import cache_folder
from regraft.core.progress import progress, say, warn

STEADY = TINY | {"encoder": "test_resnet", "stem_stride": 4, "device": "cpu", "precision": "float32"}
TRAINED = {"epochs": 2, "batch_size": 12, "checkpoint_seconds": 0}
RUNS = {
    "pretrain": STEADY | TRAINED | SMALL_PROJECTOR | {"objective": "byol", "snapshots": 2},
    "fit": STEADY | TRAINED | {"head": "cvt-1/2", "cut": "layer2", "cached_views": 2},
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module", params=RUNS)
def command(request):
    return request.param


@pytest.fixture(scope="module")
def unbroken(command, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    getattr(regraft, command)(photos / "train", out=folder, **RUNS[command])
    return folder


@forks
def test_twenty_kills_at_random_moments_change_nothing(photos, tmp_path, command, unbroken):
    moments = random.Random(0)
    kills = 0
    folders = []
    while kills < 20:
        folders.append(tmp_path / f"killed-{len(folders)}")
        run = partial(getattr(regraft, command), photos / "train", out=folders[-1], resume=True, **RUNS[command])
        code = KILLED
        while code == KILLED:
            code = killed_at_change(moments.randint(1, 9) if kills < 20 else None, folders[-1], run)
            kills += code == KILLED
        assert code == 0
        assert_same_weights(unbroken, folders[-1])
        assert {path.name for path in folders[-1].rglob("*")} == {path.name for path in unbroken.rglob("*")}


def test_a_full_disk_names_the_cure_and_the_run_resumes(photos, tmp_path, command, unbroken):
    resource, run = pytest.importorskip("resource"), getattr(regraft, command)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for largest_file in (50_000, 400_000):  # too small for the pixels, and for a checkpoint
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, before[1]))
        try:
            with pytest.raises(RegraftError, match="Free some space"):
                run(photos / "train", out=tmp_path / "full", resume=True, **RUNS[command])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert not list(tmp_path.rglob("*.partial"))
    run(photos / "train", out=tmp_path / "full", resume=True, **RUNS[command])
    assert_same_weights(unbroken, tmp_path / "full")


DAMAGES = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "overwritten": lambda content: content[: len(content) // 2] + b"?" * 40 + content[len(content) // 2 + 40 :],
}


@pytest.mark.parametrize("files", ["*.pixels", "*.npz", "*.features"])
def test_a_damaged_cache_gives_the_same_model(photos, tmp_path, files):
    regraft.fit(photos / "train", **STEADY).save(tmp_path / "before")
    for name, damage in DAMAGES.items():
        if not any(cache_folder().glob(files)):  # the last fit deleted it as damaged
            regraft.fit(photos / "train", **STEADY)
        paths = list(cache_folder().glob(files))
        assert paths
        for path in paths:
            content = damage(path.read_bytes())
            path.unlink()  # an earlier fit may still have it mapped
            path.write_bytes(content)
        regraft.fit(photos / "train", **STEADY).save(tmp_path / name)
        assert_same_weights(tmp_path / "before", tmp_path / name, atol=1e-4)


@forks
def test_two_fits_share_one_cache(photos, tmp_path):
    def fit(name):
        command_line(["fit", photos / "train", *TINY_FLAGS, "--out", tmp_path / name], tmp_path / f"{name}.log")

    with started(fit, "a") as first, started(fit, "b") as second:
        assert [exit_code(first), exit_code(second)] == [0, 0]
    assert not [name for name in "ab" if "cache " in (tmp_path / f"{name}.log").read_text()]
    assert_same_weights(tmp_path / "a", tmp_path / "b", atol=1e-4)


@forks
def test_offline_an_encoder_that_is_not_at_hand_stops_the_fit(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    words = ["fit", photos / "train", "--out", tmp_path / "model"]
    assert in_another_process(command_line, words, tmp_path / "log") == 1
    messages = (tmp_path / "log").read_text()
    assert "go online once" in messages
    assert "Traceback" not in messages
    assert not (tmp_path / "model").exists()


def test_without_a_writable_cache_folder_the_work_goes_on(photos, tmp_path, monkeypatch, capsys):
    (tmp_path / "home").touch()  # no folder can be made in a file, not even by root
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" / ".cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert len(regraft.fit(photos / "train", **STEADY).classes) == 3
    assert list(tmp_path.glob("regraft-*/*.pixels"))
    assert capsys.readouterr().err.count("Set XDG_CACHE_HOME") == 1


@forks
@pytest.mark.parametrize("how", ["a pipe that nobody reads", "closed", "missing"])
def test_without_stderr_the_work_goes_on(how, capfd):
    def work():
        reading, writing = os.pipe()
        os.close(reading)
        sys.stderr = None if how == "missing" else os.fdopen(writing, "w")
        if how == "closed":
            sys.stderr.close()
        os.environ["FORCE_COLOR"] = "1"  # so that a bar is drawn
        say("Training.")
        warn("Few images.")
        with progress("Training", 2) as advance:
            advance(2)
        if how.startswith("a pipe"):
            sys.stderr.flush()  # as Python does at exit

    assert in_another_process(work) == 0
    assert capfd.readouterr().out == ""
