"""Random numbers that depend on a run's seed alone, and leave the caller's generators as they were."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def seeded(*parts: int, device: torch.device | None = None) -> Iterator[None]:
    """Inside the block, torch's generators for the CPU and for `device` are seeded from `parts`."""
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    generators = [torch.default_generator]
    with ExitStack() as restore:
        if device is not None and device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index or 0])
        if device is not None and device.type == "mps":  # its generator is not public
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
