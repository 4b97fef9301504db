"""The processes of one run, as torchrun or SLURM started them. Every function also works in a lone process."""

import atexit
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from regraft.base.errors import RegraftError
from regraft.runtime.cluster import Placement, placement
from regraft.runtime.device import choose_device, choose_dtype

try:
    from lightning_fabric import Fabric
    from lightning_fabric.plugins.environments import LightningEnvironment
except ImportError:  # cluster images often ship Fabric only inside `lightning`
    from lightning.fabric import Fabric  # type: ignore[no-redef, assignment]
    from lightning.fabric.plugins.environments import LightningEnvironment  # type: ignore[no-redef, assignment]

T = TypeVar("T")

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


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(tensor: Tensor) -> Tensor:
    """Return every process's rows, concatenated in the order of their ranks, without gradients."""
    if process_count() == 1:
        return tensor.detach()
    parts = [torch.empty_like(tensor) for _ in range(process_count())]
    dist.all_gather(parts, tensor.detach().contiguous())
    return torch.cat(parts)


def gather_objects(value: T) -> list[T]:
    """Return every process's value, in the order of their ranks."""
    if process_count() == 1:
        return [value]
    values = [value] * process_count()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Return the first process's value, so that all decide alike where clocks or files could differ."""
    return gather_objects(value)[0]


def on_first_process(work: Callable[[], T]) -> T:
    """Do `work` once. All processes wait for it, then share its result or its error."""
    if process_count() == 1:
        return work()
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = work()
        except (RegraftError, OSError) as error:
            outcome = error
    outcome = broadcast(outcome)
    if isinstance(outcome, RegraftError | OSError):
        raise outcome
    return outcome


@contextmanager
def one_a_machine_first() -> Iterator[None]:
    """Let one process of each machine fill the cache, so that the others find it full."""
    goes_first = placement().local_rank == 0
    if not goes_first:
        gather_objects(None)  # a barrier
    try:
        yield
    finally:
        if goes_first:
            gather_objects(None)
