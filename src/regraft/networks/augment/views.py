"""Augmented batches of a pixel store's images, as tensors on a device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from regraft.data.store import PixelStore
from regraft.networks.augment import batched
from regraft.networks.augment.draws import draw
from regraft.networks.augment.presets import PLAIN, View

_RESIDENT_SHARE = 0.25  # of a GPU's free memory; the rest is for the network


def as_images(pixels: Tensor) -> Tensor:
    """Return (images, side, side, 3) uint8 pixels as (images, 3, side, side) floats from 0 to 1."""
    return pixels.permute(0, 3, 1, 2) / 255


def pinned(array: np.ndarray, device: torch.device) -> Tensor:
    """Return the array as a tensor on the host: in pinned memory if it is bound for a CUDA device."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    with torch.cuda.device(device):  # a new thread would otherwise open the first GPU, whichever one is ours
        return torch.from_numpy(array).pin_memory()


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on the device. A copy to a CUDA device does not block."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Viewer:
    """Makes augmented views of a store's images, `size` pixels a side.

    With `on_device`, the default for CUDA, batches are augmented on the device and not by the CPU kernel.
    With `resident`, the whole store is copied there once, if it fits.
    """

    def __init__(
        self,
        store: PixelStore,
        size: int,
        device: torch.device,
        *,
        on_device: bool | None = None,
        resident: bool = False,
    ) -> None:
        self.store, self.size, self.device = store, size, device
        self.on_device = device.type == "cuda" if on_device is None else on_device
        self.resident: Tensor | None = None
        if resident and self.on_device and self._store_fits_on_device():
            self.resident = torch.empty(len(store), store.side, store.side, 3, dtype=torch.uint8, device=device)
            for start in range(0, len(store), 1024):
                rows = np.arange(start, min(start + 1024, len(store)))
                self.resident[start : start + 1024] = torch.from_numpy(store.take(rows))

    def _store_fits_on_device(self) -> bool:
        needed = len(self.store) * self.store.side**2 * 3
        return self.device.type != "cuda" or needed < _RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]

    def draws(self, rows: np.ndarray, view: View, key: tuple[int, ...]) -> np.ndarray:
        """Return the random parameters of one view of these images. The same key gives the same ones."""
        return draw(view, self.store.digests[rows, 0], self.store.aspects[rows], self.store.side, self.size, key)

    def prepare(self, rows: np.ndarray, views: Sequence[View], key: tuple[int, ...]) -> Callable[[], list[Tensor]]:
        """Do the host's part of the work, in any thread, and return a function that does the device's part.

        That function returns (rows, 3, size, size) floats from 0 to 1 for each view.
        """
        device, resident = self.device, self.resident
        if resident is None and all(view == PLAIN for view in views) and self.store.side == self.size:
            plain = pinned(self.store.take(rows), device)
            return lambda: [as_images(sent(plain, device))] * len(views)
        draws = [self.draws(rows, view, (*key, number)) for number, view in enumerate(views)]
        if not self.on_device:
            from regraft.networks.augment import kernel  # numba is slow to import, and plain views do without it

            stored = self.store.take(rows)
            rendered = [torch.from_numpy(kernel.render(stored, each, self.size)) for each in draws]
            return lambda: [sent(view.permute(0, 3, 1, 2), device) for view in rendered]
        payload = pinned(self.store.take(rows) if resident is None else rows, device)

        def finish() -> list[Tensor]:
            pixels = sent(payload, device) if resident is None else resident[sent(payload, device)]
            return [batched.render(pixels, each, self.size) for each in draws]

        return finish
