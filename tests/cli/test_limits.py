"""Input past each stated limit is refused by the command, with little memory and processor time to spare."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import FILE, png_claiming, save

from regraft import RegraftError
from regraft.data.sources import open_images, open_splits

CAPPED = """
import json, resource, sys, time
from regraft.core.allocator import collect_garbage_less_often
collect_garbage_less_often()
import regraft.pipeline.fit, regraft.pipeline.predict, regraft.data.objects.sources, regraft.research.studies.runner
from regraft.cli import main

for arguments in json.loads(sys.argv[1]):
    data = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (data + 500_000_000, -1))
    resource.setrlimit(resource.RLIMIT_CPU, (round(time.process_time()) + 30, -1))
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as exit:
        assert exit.code == 1, arguments
"""


def sparse(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    os.truncate(path, size)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's caps and sparse files")
def test_every_limit_is_refused_under_a_cap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "images" / "a.png"), save(tmp_path.joinpath("deep", *"d" * 66, "a.png"))
    save(tmp_path / "coco" / "a.png"), (tmp_path / "vast" / "a").mkdir(parents=True)
    (tmp_path / "vast" / "a" / "a.png").write_bytes(png_claiming(30_000, 20_000))
    (tmp_path / "name.csv").write_text("file,label\na.png," + "x" * 501)
    (tmp_path / "classes.csv").write_text("file,label\na.png,a\n" + "".join(f"{n}.png,c{n}\n" for n in range(100_000)))
    (tmp_path / "grid.toml").write_text(f"[grid]\nseed = {list(range(1000))}\nlonger = {list(range(1, 1000))}")
    for name in ("table.csv", f"coco/{FILE}", "recipe.toml", "model/config.json"):
        sparse(tmp_path / name, 4_000_000_001)
    refusals = {
        "pretrain vast --scratch --objective byol": "500,000,000",
        "fit images --labels classes.csv": "100,000",
        "fit images --labels name.csv": "500",
        "fit images --labels table.csv": "4,000,000,000",
        "fit coco": "4,000,000,000",
        "fit images --recipe recipe.toml": "1,000,000",
        "study grid.toml": "10,000",
        "predict model images": "64,000,000",
        "fit deep": "64",
    }
    order = json.dumps([[*words.split(), "--out", "out.csv", "--device", "cpu"] for words in refusals])
    result = subprocess.run([sys.executable, "-c", CAPPED, order], capture_output=True, text=True)
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert result.returncode == 0, result.stderr
    for error, limit in zip(errors, refusals.values(), strict=True):
        assert f"the limit is {limit}" in error


def test_too_long_an_array_is_refused_before_any_image_is_touched():
    images = np.broadcast_to(np.zeros((8, 8, 3), np.uint8), (50_000_001, 8, 8, 3))
    for read in (open_splits, open_images):
        with pytest.raises(RegraftError, match="50,000,001 images; the limit is 50,000,000"):
            read(images)
