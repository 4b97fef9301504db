"""The image that excites a channel most, optimised from noise.

Plain gradient ascent on pixels finds only noise. So the image is a spectrum that favours low frequencies, in the
colours of photographs, and each step sees it shifted, turned and scaled a little.
"""

import copy
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regraft.core.errors import RegraftError, unknown
from regraft.core.progress import progress
from regraft.networks.encoders.encoder import PIXELS, POOLED, Encoder
from regraft.networks.runtime.inference import place
from regraft.networks.runtime.kernels import fast_kernels
from regraft.networks.runtime.seeds import seeded

_STEPS = 200
_LEARNING_RATE = 0.06
_SIDE = 128
_MOST_CHANNELS = 64
# Columns: brightness, which varies most in photographs, then red against blue, then green against both.
_COLOURS = ((0.58, 0.21, 0.06), (0.58, 0.0, -0.12), (0.58, -0.21, 0.06))


class Channels(NamedTuple):
    """The channels of one stage that `--channels` asks to see."""

    stage: str
    numbers: list[int]

    @classmethod
    def parse(cls, text: str, encoders: Sequence[Encoder]) -> "Channels":
        match = re.fullmatch(r"\s*(\w+)\s*:\s*(\d{1,6}(?:\s*,\s*\d{1,6})*)\s*", text)
        if not match:
            raise RegraftError(f"--channels is '{text}'. Write a stage and its channels, as in layer4:0,17,230.")
        stage, numbers = match[1], [int(number) for number in match[2].split(",")]
        if len(numbers) > _MOST_CHANNELS:
            raise RegraftError(
                f"--channels lists {len(numbers)} channels; the limit is {_MOST_CHANNELS}. Choose fewer."
            )
        widths = [encoder.shapes[stage][0] for encoder in encoders if stage in encoder.shapes]
        if not widths:
            raise unknown("stage", stage, dict.fromkeys(name for encoder in encoders for name in encoder.stages))
        if max(numbers) >= min(widths):
            raise RegraftError(f"{stage} has the channels 0 to {min(widths) - 1}. Choose --channels among those.")
        return cls(stage, numbers)

    def drawn(self, encoder: Encoder, device: torch.device, seed: int) -> list[tuple[str, np.ndarray]]:
        """Return a caption and a picture for each channel, or nothing if the encoder lacks the stage."""
        if self.stage not in encoder.shapes:
            return []
        images = exciting_images(encoder, self.stage, self.numbers, device, seed)
        return [(f"{self.stage}, channel {number}", image) for number, image in zip(self.numbers, images, strict=True)]


def exciting_images(
    encoder: Encoder, stage: str, channels: Sequence[int], device: torch.device, seed: int = 0, steps: int = _STEPS
) -> np.ndarray:
    """Return the image that maximises each channel's mean activation, as uint8 of (channels, side, side, 3)."""
    takes_other_sizes = "block1" not in encoder.taps and encoder.shapes_at(_SIDE, _SIDE, [stage]) is not None
    side = _SIDE if takes_other_sizes else encoder.spec.size
    encoder = copy.deepcopy(encoder).requires_grad_(False).eval()
    place(encoder, device)
    _drop_last_relu(encoder, stage)
    frequencies = torch.hypot(torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side)).clamp(min=1 / side)
    colours = torch.tensor(_COLOURS)

    def images() -> Tensor:
        planes = torch.fft.irfft2(torch.view_as_complex(spectrum) / frequencies, (side, side), norm="ortho")
        return torch.einsum("cp,nphw->nchw", colours, planes / 4).sigmoid()

    with seeded(seed), torch.enable_grad(), progress("Drawing channels", steps) as advance:
        spectrum = (0.01 * torch.randn(len(channels), 3, *frequencies.shape, 2)).requires_grad_()
        optimiser = torch.optim.Adam([spectrum], _LEARNING_RATE)
        for _ in range(steps):
            with fast_kernels(device, torch.float32):
                (maps,) = encoder.maps(_jittered(images()).to(device), [stage])
            optimiser.zero_grad()
            (-maps[range(len(channels)), list(channels)].mean()).backward()
            optimiser.step()
            advance(1)
    return (images().detach() * 255).round().byte().permute(0, 2, 3, 1).numpy()


def _drop_last_relu(encoder: Encoder, stage: str) -> None:
    """A ResNet's stage ends in a ReLU. Noise leaves most late channels below it, with no gradient to start from."""
    if "layer4" in encoder.taps and stage != PIXELS:
        last = encoder.net if stage == "stem" else encoder.net.get_submodule("layer4" if stage == POOLED else stage)[-1]
        setattr(last, max(name for name, _ in last.named_children() if name.startswith("act")), nn.Identity())


def _jittered(images: Tensor) -> Tensor:
    """Return the images, each shifted, rotated and scaled a little at random."""
    angle, zoom, across, down = 2 * torch.rand(4, len(images)) - 1
    cos, sin = (1 + 0.1 * zoom) * (0.15 * angle).cos(), (1 + 0.1 * zoom) * (0.15 * angle).sin()
    matrices = torch.stack([cos, -sin, 0.12 * across, sin, cos, 0.12 * down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
