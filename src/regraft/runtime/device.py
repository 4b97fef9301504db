"""Which device to use, and the fastest number format that it really has."""

import torch

from regraft.base.errors import RegraftError


def _device_counts() -> dict[str, int]:
    """In order of preference."""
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
    """Emulated bfloat16 is slower than float32, so `auto` asks the hardware."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32
