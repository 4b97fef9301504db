"""Two gloo processes on this machine, as torchrun or SLURM starts them."""

import atexit
import os
import signal
import socket
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_same_weights, write_classes, write_painted, write_scenes
from killer import exit_code, forks, started
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.optim.optimizer import register_optimizer_step_post_hook

import regraft
from regraft import RegraftError
from regraft.core.cluster import Placement, placement
from regraft.train import launching
from regraft.train.checkpoints import load_checkpoint

pytestmark = pytest.mark.usefixtures("without_charts")

ON_CPU = {"device": "cpu", "precision": "float32"}
# Neither the encoder nor the projector has a BatchNorm, whose statistics would differ with each process's share.
NO_BATCH_NORM = {"encoder": "test_convnext", "scratch": True, "size": 32, "projector": "linear", "projector_out": 8}
PRETRAIN = {**NO_BATCH_NORM, **ON_CPU, "epochs": 2, "batch_size": 12, "snapshots": 0, "accumulate": 2, "lr": 2.0}
SLURM_JOB = {"SLURM_JOB_ID": "4711", "SLURM_JOB_NAME": "train", "SLURM_NTASKS": "4", "SLURM_NNODES": "2"}
SLURM_TASK = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


def work(calls):
    environment = dict(os.environ)
    for command, data, settings in calls:
        getattr(regraft, command)(data, **settings)
    assert not [name for name in os.environ.keys() - environment.keys() if name.startswith("MASTER")]
    atexit._run_exitfuncs()
    threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in threads if "gloo" in name]  # they would abort Python as it shuts down


def by_torchrun(calls, port, nodes=1):
    """Return each process to start, as a function and its environment. This is torchrun's own agent."""

    def agent(node):
        config = LaunchConfig(
            min_nodes=nodes,
            max_nodes=nodes,
            nproc_per_node=2 // nodes,
            run_id="test",
            rdzv_backend="static",
            rdzv_endpoint=f"127.0.0.1:{port}",
            rdzv_configs={"rank": node},
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method="fork",
        )
        elastic_launch(config, work)(calls)

    return [(partial(agent, node), {"NODE": str(node)}) for node in range(nodes)]


def as_srun_would(calls, port):
    """`srun -n 2`, inside a larger job."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}
    shared = SLURM_JOB | SLURM_TASK | step | {"MASTER_PORT": str(port)}
    return [(partial(work, calls), shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]


def launch(tmp_path, calls, starter=by_torchrun):
    """Return the exit codes. Each node has a cache of its own."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def run(function, environment):
        os.environ.update(environment, XDG_CACHE_HOME=str(tmp_path / f"cache-{environment.get('NODE', 0)}"))
        function()

    with ExitStack() as stack:
        running = [stack.enter_context(started(run, *each)) for each in starter(calls, port)]
        return [exit_code(process) for process in running]


@forks
def test_two_nodes_give_the_results_of_one_process(photos, tmp_path):
    fit, hybrid = TINY | ON_CPU, TINY | ON_CPU | {"head": "cvt-1/2", "cut": "layer2", "epochs": 2, "batch_size": 10}
    calls = {"encoder": ("pretrain", PRETRAIN), "joined": ("fit", fit), "hybrid": ("fit", hybrid)}
    both = [
        (command, photos, settings | {"out": tmp_path / "two" / name}) for name, (command, settings) in calls.items()
    ]
    for name, (command, settings) in calls.items():  # first, so that the others inherit what it imports
        getattr(regraft, command)(photos, out=tmp_path / "one" / name, **settings)
    assert launch(tmp_path, both, partial(by_torchrun, nodes=2)) == [0, 0]
    for name in calls:
        assert_same_weights(tmp_path / "one" / name, tmp_path / "two" / name, atol=2e-4 if name == "encoder" else 2e-3)
    one, two = (regraft.load(tmp_path / each / "joined").test for each in ("one", "two"))
    assert (two.images, two.per_class, two.loss) == (18, one.per_class, pytest.approx(one.loss, abs=1e-4))


@forks
def test_a_timed_search_a_detector_a_segmenter_and_a_study_run_in_two_processes(photos, tmp_path):
    scenes, timed = write_scenes(tmp_path / "scenes", 5), TINY | ON_CPU | {"time": "1h"}
    search = timed | {"unlabelled": write_classes(tmp_path / "more", 7, seed=3)}
    others = write_scenes(tmp_path / "others", 5, seed=1)
    detector = timed | {"size": 64, "epochs": 3, "batch_size": 4, "pyramid_width": 16, "regions": 8, "test": others}
    light = {"head": "light", "size": 64, "epochs": 1, "batch_size": 40, "cached_views": 5, "most_objects": 4}
    painted = write_painted(tmp_path / "painted", 5)
    calls = [
        ("fit", painted, timed | {"epochs": 1, "cached_views": 5, "folds": 2, "out": tmp_path / "masks"}),
        ("fit", photos, search | {"out": tmp_path / "two"}),
        ("fit", scenes, detector | {"out": tmp_path / "found"}),
        ("fit", scenes, TINY | ON_CPU | light | {"out": tmp_path / "light"}),
        ("study", "stages", {"scale": "smoke", "out": tmp_path / "studies", "device": "cpu"}),
    ]
    regraft.fit(photos, out=tmp_path / "one", **search)
    assert launch(tmp_path, calls) == [0]
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=2e-3)
    alone, shared = regraft.evaluate(tmp_path / "found", others), regraft.load(tmp_path / "found").test
    assert (shared.images, shared.box_ap50) == (5, pytest.approx(alone.box_ap50))
    assert regraft.load(tmp_path / "masks").validation.images == 5
    assert regraft.load(tmp_path / "light").validation.images == 5
    assert (tmp_path / "studies" / "stages-smoke" / "table.md").read_text().count("| pooled | 1 |") == 2


@forks
def test_killing_one_process_and_resuming_loses_nothing(photos, tmp_path):
    steps = count(1)

    def die_in_the_third_run(*_):
        if next(steps) == 6 + 6 + 4 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    settings = TINY | ON_CPU | {"objective": "supcon", "epochs": 2, "batch_size": 12, "projector_hidden": 16}
    settings |= {"encoder": "test_resnet", "snapshots": 0}
    broken = ("pretrain", photos, settings | {"out": tmp_path / "broken", "resume": True, "checkpoint_seconds": 0})
    unbroken = ("pretrain", photos, settings | {"out": tmp_path / "unbroken"})
    byol = ("pretrain", photos, settings | {"out": tmp_path / "byol", "objective": "byol"})
    with register_optimizer_step_post_hook(die_in_the_third_run):
        assert launch(tmp_path, [unbroken, byol, broken]) != [0]
    assert (tmp_path / "byol" / "config.json").exists()
    assert not (tmp_path / "broken" / "config.json").exists()
    assert load_checkpoint(tmp_path / "broken" / "checkpoints")["step"] == 4
    assert launch(tmp_path, [broken], as_srun_would) == [0, 0]
    assert_same_weights(tmp_path / "unbroken", tmp_path / "broken")
    queue = load_checkpoint(tmp_path / "broken" / "checkpoints")["objective"]["queue.labels"]
    assert torch.bincount(queue).tolist() == [12, 12, 12]  # the last epoch's keys, from both processes


@pytest.mark.parametrize(
    "variables",
    [
        SLURM_JOB | SLURM_TASK,
        SLURM_JOB | SLURM_TASK | {"SLURM_NTASKS_PER_NODE": "2"},
        SLURM_JOB | {"SLURM_JOB_NAME": "interactive"},
        SLURM_JOB | SLURM_TASK | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40000"},
    ],
    ids=["sbatch --ntasks", "sbatch --ntasks-per-node", "salloc", "srun --pty"],
)
def test_a_lone_command_inside_a_slurm_job_runs_alone(photos, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert len(regraft.fit(photos / "train", **TINY, head="finetune", epochs=1).classes) == 3


def test_the_tasks_of_a_step_meet_at_its_first_node(monkeypatch):
    step = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "gpu[08-09]", "SLURM_STEP_ID": "2", "SLURM_PROCID": "2"}
    for name, value in (SLURM_JOB | SLURM_TASK | step).items():
        monkeypatch.setenv(name, value)
    assert placement() == Placement(world_size=3, rank=2, local_rank=0, rendezvous="tcp://gpu08:21102")


@pytest.mark.parametrize(("visible", "index"), [(4, 3), (1, 0)], ids=["--gpus-per-node=4", "--gpus-per-task=1"])
def test_each_task_takes_a_gpu_that_it_can_see(monkeypatch, visible, index):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert launching._own_device(torch.device("cuda"), Placement(4, 3, 3)) == torch.device("cuda", index)


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for device, message in (("cuda", "one process for each GPU"), ("mps", "Start only one")):
        with pytest.raises(RegraftError, match=message):
            launching._own_device(torch.device(device), Placement(4, 3, 3))


def test_processes_wait_for_hours_while_one_decodes(monkeypatch):
    asked = {}
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **options: asked.update(options))
    launching._join(Placement(2, 1, 1), torch.device("cpu"))
    assert asked["timeout"].total_seconds() >= 24 * 3600
