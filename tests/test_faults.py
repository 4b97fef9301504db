"""Kills, a full disk, damage, a shared cache and no connection: nothing is lost, or the message names the cure."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import REGRAFT, SMALL_PROJECTOR, TINY, TINY_FLAGS, assert_same_weights

import regraft
from regraft import RegraftError
from regraft.base.cache import cache_folder

STEADY = TINY | {"device": "cpu", "precision": "float32"}
TRAINED = {"epochs": 2, "batch_size": 12, "checkpoint_seconds": 0}
RUNS = {
    "pretrain": STEADY | TRAINED | SMALL_PROJECTOR | {"objective": "byol", "snapshots": 0},
    "fit": STEADY | TRAINED | {"head": "cvt-1/2", "cut": "layer2", "cached_views": 2},
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("command", RUNS)
def test_twenty_kills_at_random_moments_change_nothing(photos, tmp_path, command):
    order = json.dumps([command, str(photos / "train"), str(tmp_path), 20, RUNS[command]])
    subprocess.run([sys.executable, Path(__file__).with_name("killer.py"), order], check=True)
    folders = list(tmp_path.glob("killed-*"))
    assert folders
    for folder in folders:
        assert_same_weights(tmp_path / "unbroken", folder)
        assert {path.name for path in folder.rglob("*")} == {path.name for path in tmp_path.glob("unbroken/**/*")}


@pytest.mark.parametrize("command", RUNS)
def test_a_full_disk_names_the_cure_and_the_run_resumes(photos, tmp_path, command):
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
    run(photos / "train", out=tmp_path / "unbroken", **RUNS[command])
    assert_same_weights(tmp_path / "unbroken", tmp_path / "full")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(len(content)),
        lambda content: content[: len(content) // 2] + b"?" * 40 + content[len(content) // 2 + 40 :],
    ],
    ids=["emptied", "cut", "zeroed", "overwritten"],
)
@pytest.mark.parametrize("files", ["*.pixels", "*.npz", "*.features"])
def test_a_damaged_cache_gives_the_same_model(photos, tmp_path, damage, files):
    regraft.fit(photos / "train", out=tmp_path / "before", **STEADY)
    paths = list(cache_folder().glob(files))
    assert paths
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    regraft.fit(photos / "train", out=tmp_path / "after", **STEADY)
    assert_same_weights(tmp_path / "before", tmp_path / "after", atol=1e-4)


def test_two_fits_share_one_cache(photos, tmp_path):
    def fit(name):
        words = [*REGRAFT, "fit", photos / "train", *TINY_FLAGS, "--device", "cpu", "--out", tmp_path / name]
        return subprocess.run(words, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        assert [(each.returncode, "cache" in each.stderr) for each in pool.map(fit, "ab")] == [(0, False)] * 2
    assert_same_weights(tmp_path / "a", tmp_path / "b", atol=1e-4)


def test_offline_an_encoder_that_is_not_at_hand_stops_the_fit(photos, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    words = [*REGRAFT, "fit", photos / "train", "--out", tmp_path / "model"]
    result = subprocess.run(words, env=offline, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "go online once" in result.stderr
    assert not (tmp_path / "model").exists()
