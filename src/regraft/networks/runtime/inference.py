"""Running a network that does not train."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import nn

from regraft.core.errors import RegraftError
from regraft.core.threads import In, Out, map_ahead
from regraft.networks.runtime.device import choose_device, choose_dtype, is_out_of_memory
from regraft.networks.runtime.kernels import fast_kernels

_MOST_WORKERS = 8  # more would only wait for the GIL
_DEVICE_WORKERS = {"cuda": 2, "mps": 1}  # on CUDA, one prepares a batch while another waits


@dataclass(frozen=True)
class Inference:
    """A device and a precision to run networks in."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def on(cls, device: str | torch.device = "auto", precision: str = "auto") -> "Inference":
        chosen = choose_device(str(device))
        return cls(chosen, choose_dtype(chosen, precision))

    def batch_size(self, side: int) -> int:
        """Return how many images of that side to run at once: many on a GPU, and on a CPU few enough for its cache."""
        images_at_224 = 4 if self.device.type == "cpu" else 64
        return max(1, min(1024, images_at_224 * 224**2 // side**2))

    @property
    def workers(self) -> int:
        return _DEVICE_WORKERS.get(self.device.type) or min(torch.get_num_threads(), _MOST_WORKERS)

    def batches(self, rows: np.ndarray, side: int) -> list[np.ndarray]:
        """Split rows into batches, equally many for each worker, so that none waits for another at the end."""
        count = min(len(rows), math.ceil(len(rows) / self.batch_size(side) / self.workers) * self.workers)
        return np.array_split(rows, count) if count else []

    def run(self, network: nn.Module, work: Callable[[In], Out], batches: Iterable[In]) -> Iterator[Out]:
        """Yield `work` of each batch, in order, with the network on the device and in evaluation mode.

        A CPU runs several batches side by side, which is faster than sharing each operation between its cores.
        """
        threads = torch.get_num_threads()
        workers = max(1, min(self.workers, len(batches))) if isinstance(batches, Sized) else self.workers
        threads_per_worker = max(1, threads // workers)
        # `eval` and `train` would take milliseconds, which counts when a server runs one image at a time.
        training = [module for module in network.modules() if module.training]

        def compute(batch: In) -> Out:
            if torch.get_num_threads() != threads_per_worker:
                torch.set_num_threads(threads_per_worker)  # this also sets it for new threads, until it is restored
            is_mixed, kernels = self.dtype != torch.float32, fast_kernels(self.device, self.dtype)
            mixed = torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed)
            with torch.inference_mode(False), torch.no_grad(), mixed, kernels:  # whatever the caller's thread has set
                return work(batch)

        try:
            place(network, self.device)
            _set_training(training, False)
            # MPS is not safe for threads. Even one worker would run ahead while the caller uses the last result.
            # For one batch, a thread would only add the time that it takes to start.
            in_turn = self.device.type == "mps" or (isinstance(batches, Sized) and len(batches) < 2)
            yield from map(compute, batches) if in_turn else map_ahead(compute, batches, workers)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise RegraftError(
                f"The memory of {self.device} is full. Close other programs that use it, or set --device to cpu."
            ) from None
        finally:
            torch.set_num_threads(threads)
            _set_training(training, True)


def _set_training(modules: Iterable[nn.Module], mode: bool) -> None:
    for module in modules:
        module.training = mode


def place(network: nn.Module, device: torch.device) -> nn.Module:
    """Move a network to a device, in the faster channels-last layout except on MPS, where that is unsafe."""
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    tensors = chain(network.parameters(), network.buffers())
    if all(each.device == device and (each.ndim != 4 or each.is_contiguous(memory_format=layout)) for each in tensors):
        return network  # `to` is slow even where it changes nothing
    return network.to(device, memory_format=layout)  # type: ignore[call-overload]
