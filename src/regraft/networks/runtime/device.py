"""Which device to use, and the fastest precision that its hardware supports."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from regraft.core.cluster import placement
from regraft.core.errors import RegraftError
from regraft.core.progress import say_once


def _device_counts() -> dict[str, int]:
    """Return how many devices of each type there are, the preferred type first."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}


def choose_device(name: str = "auto") -> torch.device:
    """Return the device of that name. `auto` is the GPU if this torch can compute on it, and otherwise the CPU."""
    available = _device_counts()
    kind, colon, index = (next(filter(available.get, available)) if name == "auto" else name).partition(":")
    if (colon and not index.isdecimal()) or int(index or 0) >= available.get(kind, 0):
        here = [kind if count == 1 else f"{kind}:0 to {kind}:{count - 1}" for kind, count in available.items() if count]
        raise RegraftError(f"This machine has no device '{name}'. Set --device to auto, {', '.join(here)}.")
    own = placement()
    try:
        # A GPU counts as available even if this torch has no kernels for it, as with one that is too old or too new.
        torch.ones(1, device=f"{kind}:{index or own.local_rank % available[kind]}").add(1).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        problem = f"torch {torch.__version__} cannot use this machine's GPU ({reason})"
        if name != "auto" or own.world_size > 1:  # the processes of a run must all be on one kind of device
            raise RegraftError(f"{problem}. Set --device to cpu, or see pytorch.org for a torch that can.") from None
        say_once(f"{problem}, so the CPU does the work. See pytorch.org for a torch that can.")
        return torch.device("cpu")
    return torch.device(kind + colon + index)


def choose_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype to compute in. Emulated bfloat16 is slower than float32, so `auto` asks the hardware."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if device.type == "cpu" and _is_bfloat16_faster() else torch.float32


def _is_bfloat16_faster() -> bool:
    """AMD's AVX-512 multiplies bfloat16 twice as fast as float32. Intel's does not: there it takes AMX."""
    if not torch.cpu._is_avx512_bf16_supported():
        return False
    if torch.cpu._init_amx():  # false too if the system does not let programs use it
        return True
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return "AuthenticAMD" in platform.processor()  # on Windows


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
