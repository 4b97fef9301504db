"""Which device to use, and the fastest precision that its hardware supports."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from regraft.core.errors import RegraftError


def _device_counts() -> dict[str, int]:
    """Return how many devices of each type there are, the preferred type first."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}


def choose_device(name: str = "auto") -> torch.device:
    available = _device_counts()
    if name == "auto":
        return torch.device(next(kind for kind, count in available.items() if count))
    kind, colon, index = name.partition(":")
    if (colon and not index.isdecimal()) or int(index or 0) >= available.get(kind, 0):
        here = [kind if count == 1 else f"{kind}:0 to {kind}:{count - 1}" for kind, count in available.items() if count]
        raise RegraftError(f"This machine has no device '{name}'. Set --device to auto, {', '.join(here)}.")
    return torch.device(name)


def choose_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype to compute in. Emulated bfloat16 is slower than float32, so `auto` asks the hardware."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def is_out_of_memory(error: RuntimeError) -> bool:
    """CUDA has an exception of its own for this. Apple's MPS raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@contextmanager
def cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Set whether cuDNN times its kernels for each new shape inside the block, which pays only if shapes repeat."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
