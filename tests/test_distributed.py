"""Two gloo processes on this machine, as torchrun or SLURM starts them."""

import json
import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import TINY, assert_same_weights, write_classes, write_scenes

import regraft
from regraft.train.checkpoints import load_checkpoint

ON_CPU = {"device": "cpu", "precision": "float32"}
# Neither the encoder nor the projector has a BatchNorm, whose statistics would differ with each process's share.
NO_BATCH_NORM = {"encoder": "test_convnext", "scratch": True, "size": 32, "projector": "linear", "projector_out": 8}
PRETRAIN = {**NO_BATCH_NORM, **ON_CPU, "epochs": 2, "batch_size": 12, "snapshots": 0, "accumulate": 2, "lr": 2.0}
WORKER = """
import atexit, json, os, pathlib, sys

@atexit.register  # first, so that it runs last
def fail_if_gloo_outlives_python():
    if any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")):
        os._exit(3)

import regraft
from regraft.train.loop import Loop

if fatal_step := int(os.environ.get("DIE_AT", 0)):
    step = Loop._step
    def dying(self, *arguments):
        if self.step == fatal_step and self.run.resume and os.environ["RANK"] == "1":
            os.kill(os.getpid(), 9)
        step(self, *arguments)
    Loop._step = dying

for command, data, settings in json.loads(sys.argv[1]):
    getattr(regraft, command)(data, **settings)
"""


def by_torchrun(port, nodes=1):
    """The command and environment of each process to start."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    layout = [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}"]
    return [([*torchrun, *layout, f"--node-rank={node}"], {"NODE": str(node)}) for node in range(nodes)]


def as_srun_would(port):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0"}
    job |= {"SLURM_NTASKS_PER_NODE": "2", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(port)}
    return [([sys.executable], job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]


def launch(tmp_path, calls, starter=by_torchrun, **environment):
    """The exit codes. Each node has a cache of its own."""
    (script := tmp_path / "worker.py").write_text(WORKER)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    processes = [
        subprocess.Popen(
            [*command, script, json.dumps(calls, default=str)],
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / f"cache-{own.get('NODE', 0)}")} | own | environment,
        )
        for command, own in starter(port)
    ]
    try:
        return [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.terminate()


def test_two_nodes_give_the_results_of_one_process(photos, tmp_path):
    fit, hybrid = TINY | ON_CPU, TINY | ON_CPU | {"head": "cvt-1/2", "cut": "layer2", "epochs": 2, "batch_size": 10}
    calls = {"encoder": ("pretrain", PRETRAIN), "joined": ("fit", fit), "hybrid": ("fit", hybrid)}
    both = [
        (command, photos, settings | {"out": tmp_path / "two" / name}) for name, (command, settings) in calls.items()
    ]
    assert launch(tmp_path, both, partial(by_torchrun, nodes=2)) == [0, 0]
    for name, (command, settings) in calls.items():
        getattr(regraft, command)(photos, out=tmp_path / "one" / name, **settings)
        assert_same_weights(tmp_path / "one" / name, tmp_path / "two" / name, atol=2e-4 if name == "encoder" else 2e-3)
    one, two = (regraft.load(tmp_path / each / "joined").test for each in ("one", "two"))
    assert (two.images, two.per_class, two.loss) == (18, one.per_class, pytest.approx(one.loss, abs=1e-4))


def test_a_timed_search_a_detector_and_a_study_run_in_two_processes(photos, tmp_path):
    scenes, timed = write_scenes(tmp_path / "scenes", 5), TINY | ON_CPU | {"time": "1h"}
    search = timed | {"unlabelled": write_classes(tmp_path / "more", 7, seed=3)}
    detector = timed | {"size": 64, "epochs": 3, "batch_size": 4, "pyramid_width": 16, "regions": 8, "test": scenes}
    calls = [
        ("fit", photos, search | {"out": tmp_path / "two"}),
        ("fit", scenes, detector | {"out": tmp_path / "found"}),
        ("study", "stages", {"scale": "smoke", "out": tmp_path / "studies", "device": "cpu"}),
    ]
    assert launch(tmp_path, calls) == [0]
    regraft.fit(photos, out=tmp_path / "one", **search)
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=2e-3)
    alone, shared = regraft.evaluate(tmp_path / "found", scenes), regraft.load(tmp_path / "found").test
    assert (shared.images, shared.box_ap50) == (5, pytest.approx(alone.box_ap50))
    assert (tmp_path / "studies" / "stages-smoke" / "table.md").read_text().count("| pooled | 1 |") == 2


def test_killing_one_process_and_resuming_loses_nothing(photos, tmp_path):
    settings = TINY | ON_CPU | {"objective": "supcon", "epochs": 2, "batch_size": 12, "projector_hidden": 16}
    broken = ("pretrain", photos, settings | {"out": tmp_path / "broken", "resume": True, "checkpoint_seconds": 0})
    unbroken = ("pretrain", photos, settings | {"out": tmp_path / "unbroken"})
    byol = ("pretrain", photos, settings | {"out": tmp_path / "byol", "objective": "byol"})
    assert launch(tmp_path, [unbroken, byol, broken], DIE_AT="4") != [0]
    assert (tmp_path / "byol" / "config.json").exists()
    assert not (tmp_path / "broken" / "config.json").exists()
    assert load_checkpoint(tmp_path / "broken" / "checkpoints")["step"] == 4
    assert launch(tmp_path, [broken], as_srun_would) == [0, 0]
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")
    queue = load_checkpoint(tmp_path / "broken" / "checkpoints")["objective"]["queue.labels"]
    assert torch.bincount(queue).tolist() == [12, 12, 12]  # the last epoch's keys, from both processes
