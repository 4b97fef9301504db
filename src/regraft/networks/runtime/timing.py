"""How long a short piece of work takes on this machine."""

import statistics
import time
from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from regraft.core.text import significant
from regraft.networks.runtime.inference import place

_LEAST_CALLS = 3
_MOST_CALLS = 50
_SECONDS = 0.5  # to spend on more calls than the least


def median_seconds(work: Callable[[], object]) -> float:
    """Return the median time of some calls. A first one, which sets kernels up, is not counted."""
    work()
    times: list[float] = []
    while len(times) < _LEAST_CALLS or (len(times) < _MOST_CALLS and sum(times) < _SECONDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def seconds_on_one_core(network: nn.Module, images: Tensor) -> float:
    """Return the time of a forward pass in float32, on one thread of the CPU."""
    copy, threads = place(deepcopy(network), torch.device("cpu")).eval(), torch.get_num_threads()
    images = images.contiguous(memory_format=torch.channels_last)
    torch.set_num_threads(1)
    try:
        with torch.no_grad():
            return median_seconds(lambda: copy(images))
    finally:
        torch.set_num_threads(threads)


def milliseconds(seconds: float) -> str:
    """Return a time as text, such as "4.2 ms"."""
    return f"{significant(1000 * seconds, 3 if seconds >= 0.1 else 2)} ms"
