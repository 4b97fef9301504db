"""Starting Lightning Fabric for a run. Its import takes seconds, so predicting does without this module."""

import atexit
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from regraft.core.cluster import Placement, placement
from regraft.core.errors import RegraftError
from regraft.networks.runtime.device import choose_device, choose_dtype

try:
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import LightningEnvironment
except ImportError:  # cluster images often ship Fabric only inside `lightning`
    from lightning.fabric import Fabric  # type: ignore[no-redef, assignment]
    from lightning.fabric.plugins.environments import LightningEnvironment  # type: ignore[no-redef, assignment]

# The others wait while one process decodes a whole data set, which takes far longer than torch's 10 or 30 minutes.
_TIMEOUT = timedelta(hours=48)
_FABRIC_PRECISION: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}


def launch(device: str = "auto", precision: str = "auto") -> Fabric:
    """Join the run's other processes, if there are any, and return this one's Fabric. This never starts a process."""
    own = placement()
    chosen = choose_device(device)
    if own.world_size > 1:
        chosen = _own_device(chosen, own)
        _join(own, chosen)
    with _quiet_fabric():
        fabric = Fabric(
            accelerator=chosen.type,
            devices=1 if chosen.type == "cpu" else [chosen.index or 0],
            num_nodes=own.world_size,
            strategy="ddp" if own.world_size > 1 else "auto",
            precision=_FABRIC_PRECISION[choose_dtype(chosen, precision)],
            plugins=[_OneProcessPerNode(own.rank)],
        )
        if own.world_size > 1:
            fabric.launch()
    return fabric


class _OneProcessPerNode(LightningEnvironment):
    """Presents each process to Fabric as a node with one device.

    Left to detect SLURM itself, Fabric refuses jobs without --ntasks-per-node, even for a lone process, and expects
    every process to see all of its machine's GPUs.
    """

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank


def _own_device(device: torch.device, own: Placement) -> torch.device:
    """Return the device of one process among several."""
    if device.type == "mps":
        raise RegraftError("Several processes cannot share an Apple GPU. Start only one, or set --device to cpu.")
    if device.type != "cuda":
        return device
    visible = torch.cuda.device_count()
    if own.local_rank >= visible and "SLURM_GPUS_PER_TASK" not in os.environ and visible > 1:
        raise RegraftError(f"This machine has {visible} GPUs, and more processes. Start one process for each GPU.")
    return torch.device("cuda", own.local_rank % visible)  # with --gpus-per-task, each sees only its own


def _join(own: Placement, device: torch.device) -> None:
    if dist.is_initialized():
        return
    is_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        init_method=own.rendezvous,
        world_size=own.world_size,
        rank=own.rank,
        timeout=_TIMEOUT,
        device_id=device if is_gpu else None,
    )
    atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads free tensors after a collective has returned. Doing so while Python shuts down aborts it."""
    if dist.is_initialized():
        gc.collect()  # a finished loop that is not yet freed would keep the threads alive
        dist.destroy_process_group()


@contextmanager
def _quiet_fabric() -> Iterator[None]:
    """Hide Fabric's announcements of its settings inside the block."""
    logger = logging.getLogger(f"{Fabric.__module__.rpartition('.')[0]}.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
