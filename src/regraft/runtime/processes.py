"""The processes of one run, as torchrun or SLURM started them. Every function also works in a lone process."""

import atexit
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from regraft.base.errors import RegraftError
from regraft.runtime.device import choose_device, choose_dtype

try:
    from lightning_fabric import Fabric
except ImportError:  # cluster images often ship Fabric only inside `lightning`
    from lightning.fabric import Fabric  # type: ignore[no-redef, assignment]

logging.getLogger(f"{Fabric.__module__.rpartition('.')[0]}.utilities.rank_zero").setLevel(
    logging.WARNING
)  # its chatter
T = TypeVar("T")

_FABRIC_PRECISION: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}


def launch(device: str = "auto", precision: str = "auto") -> Fabric:
    """Join the run's other processes, if there are any. This never starts one."""
    chosen = choose_device(device)
    total, nodes = _layout()
    if total > 1:
        shape: dict[str, Any] = {"strategy": "ddp", "devices": total // nodes, "num_nodes": nodes}
    else:
        shape = {"devices": 1 if chosen.type == "cpu" else [chosen.index or 0]}
    fabric = Fabric(accelerator=chosen.type, precision=_FABRIC_PRECISION[choose_dtype(chosen, precision)], **shape)
    if total > 1:
        if not dist.is_initialized():
            atexit.register(_leave)
        fabric.launch()
    return fabric


def _leave() -> None:
    """Gloo's threads free tensors after a collective has returned. Doing so while Python shuts down aborts it."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _layout() -> tuple[int, int]:
    """How many processes there are, and on how many machines."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        total = int(os.environ["WORLD_SIZE"])
        return total, total // int(os.environ["LOCAL_WORLD_SIZE"])
    # A batch script sees SLURM_NTASKS too, but only `srun` starts that many processes.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(tensor: Tensor) -> Tensor:
    """Every process's rows, in the order of their ranks, without gradients."""
    if process_count() == 1:
        return tensor.detach()
    parts = [torch.empty_like(tensor) for _ in range(process_count())]
    dist.all_gather(parts, tensor.detach().contiguous())
    return torch.cat(parts)


def gather_objects(value: T) -> list[T]:
    if process_count() == 1:
        return [value]
    values = [value] * process_count()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """The first process's value. Clocks differ, and all must take the same turn."""
    return gather_objects(value)[0]


def on_first_process(work: Callable[[], T]) -> T:
    """Do `work` once. All processes wait for it, then share its result or its error."""
    if process_count() == 1:
        return work()
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = work()
        except RegraftError as error:
            outcome = error
    outcome = gather_objects(outcome)[0]
    if isinstance(outcome, RegraftError):
        raise outcome
    return outcome


@contextmanager
def one_a_machine_first() -> Iterator[None]:
    """Let one process of each machine fill the cache, so that the others find it full."""
    leads = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"
    if not leads:
        gather_objects(None)
    try:
        yield
    finally:
        if leads:
            gather_objects(None)
