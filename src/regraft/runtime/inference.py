"""Running a network that does not train."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from regraft.runtime.device import choose_device, choose_dtype
from regraft.runtime.kernels import fast_kernels


@dataclass(frozen=True)
class Inference:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def on(cls, device: str | torch.device = "auto", precision: str = "auto") -> "Inference":
        chosen = choose_device(str(device))
        return cls(chosen, choose_dtype(chosen, precision))

    def batch_size(self, side: int) -> int:
        """A GPU wants much work at once. A CPU wants maps that stay in its cache."""
        images_at_224 = 4 if self.device.type == "cpu" else 64
        return max(1, min(1024, images_at_224 * 224**2 // side**2))

    @contextmanager
    def holding(self, network: nn.Module) -> Iterator[None]:
        """Put a network on the device, and in evaluation mode for the length of the block."""
        was_training = network.training
        place(network, self.device).eval()
        try:
            yield
        finally:
            network.train(was_training)

    @contextmanager
    def computing(self) -> Iterator[None]:
        mixed = torch.autocast(self.device.type, self.dtype) if self.dtype != torch.float32 else nullcontext()
        with torch.no_grad(), mixed, fast_kernels(self.device, self.dtype):
            yield


def place(network: nn.Module, device: torch.device) -> nn.Module:
    """Move a network to a device, in the layout that convolutions are fastest in there."""
    layout = torch.preserve_format if device.type == "mps" else torch.channels_last
    return network.to(device, memory_format=layout)  # type: ignore[call-overload]
