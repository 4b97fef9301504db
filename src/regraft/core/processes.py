"""The processes of one run, as torchrun or SLURM started them. Every function also works in a lone process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from regraft.core.cluster import placement
from regraft.core.errors import RegraftError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


def _distributed() -> Any:
    """Return torch.distributed if this process has joined others. Without torch it cannot have, so none is imported."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_initialized() else None


def process_count() -> int:
    return _distributed().get_world_size() if _distributed() else 1


def rank() -> int:
    return _distributed().get_rank() if _distributed() else 0


def gather(tensor: "Tensor") -> "Tensor":
    """Return every process's rows, concatenated in the order of their ranks, without gradients."""
    if process_count() == 1:
        return tensor.detach()
    import torch

    parts = [torch.empty_like(tensor) for _ in range(process_count())]
    _distributed().all_gather(parts, tensor.detach().contiguous())
    return torch.cat(parts)


def gather_objects(value: T) -> list[T]:
    """Return every process's value, in the order of their ranks."""
    if process_count() == 1:
        return [value]
    values = [value] * process_count()
    _distributed().all_gather_object(values, value)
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
