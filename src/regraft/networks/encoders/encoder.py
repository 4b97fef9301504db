"""An encoder is a sequence of named stages. It takes images between 0 and 1, and normalises them itself."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models.resnet import ResNet
from torch import Tensor, nn

from regraft.core.errors import RegraftError, unknown
from regraft.core.settings import EncoderSettings
from regraft.networks.encoders.architectures import build_network
from regraft.networks.pooling import Pooling, base_stage, pool, pooled_shape

PIXELS = "pixels"
POOLED = "pooled"


@dataclass(frozen=True)
class EncoderSpec:
    """Everything needed to rebuild an encoder, except its weights."""

    architecture: str  # PIXELS for no network at all
    size: int
    stem_stride: int = 4
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    origin: str = ""  # what the user called it
    model_args: dict[str, Any] = field(default_factory=dict, hash=False)  # timm's keywords, from a hub model's config

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "EncoderSpec":
        EncoderSettings.from_layers({"size": stored["size"]})  # refuses a size that would fill the memory
        return cls(**{**stored, "mean": tuple(stored["mean"]), "std": tuple(stored["std"])})


class Encoder(nn.Module):
    """A timm network whose intermediate feature maps can be read by name. It starts with random weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("mean", torch.tensor(spec.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(1, 3, 1, 1), persistent=False)
        self.taps: dict[str, int] = {}  # every map that can be read, with timm's index for it
        self.stages: tuple[str, ...] = (PIXELS,)  # those that are measured and joined, in order
        self.shapes: dict[str, tuple[int, ...]] = {PIXELS: (3, spec.size, spec.size)}
        self.net: Any = None
        if spec.architecture != PIXELS:
            self._build()

    def _build(self) -> None:
        name, size = self.spec.architecture, self.spec.size
        try:
            self.net = build_network(name, size, self.spec.stem_stride, self.spec.model_args).eval()
            if not hasattr(self.net, "forward_intermediates"):
                raise RegraftError(f"timm gives no access to the stages of {name}. Choose another encoder.")
            with torch.no_grad():
                last, maps = self.net.forward_intermediates(torch.zeros(1, 3, size, size))
                pooled = self.net.forward_head(last, pre_logits=True)
        except (RuntimeError, AssertionError) as error:
            raise RegraftError(f"{name} cannot take images of {size} px ({error}). Choose another --size.") from None
        self.net.train()
        names, stages = _stage_names(self.net, maps)
        self.taps = {name: index for index, name in enumerate(names)}
        self.stages = (*stages, POOLED)
        self.shapes |= {name: tuple(m.shape[1:]) for name, m in zip(names, maps, strict=True)}
        self.shapes[POOLED] = (pooled.shape[1], 1, 1)

    @property
    def width(self) -> int:
        return self.shapes[POOLED][0]

    @property
    def is_transformer(self) -> bool:
        return "block1" in self.taps

    def scaled_size(self, factor: float) -> int:
        """Return about `factor` times the image size, rounded to whole patches, as a transformer needs."""
        cells = self.shapes[self.stages[0]][1]
        return round(max(1, round(factor * cells)) * self.spec.size / cells)

    def shapes_at(self, height: int, width: int, stages: Sequence[str]) -> list[tuple[int, ...]] | None:
        """Return each stage's shape for an image of that size, or None if the network cannot take it.

        Most transformers, Swin among them, take only the size that they were built for.
        """
        was_training = self.training
        try:
            with torch.no_grad():
                maps = self.eval().maps(self.mean.new_zeros(1, 3, height, width), stages)
        except (RuntimeError, AssertionError):
            return None
        finally:
            self.train(was_training)
        return [tuple(each.shape[1:]) for each in maps]

    def normalised(self, images: Tensor) -> Tensor:
        if images.is_mps:  # some of its kernels fail on channels-last tensors, or give wrong results
            return (images.contiguous() - self.mean) / self.std
        # Expand to a whole image first: broadcasting along three interleaved channels is twenty times slower.
        shape, layout = (1, *images.shape[1:]), torch.channels_last
        mean, std = (each.expand(shape).contiguous(memory_format=layout) for each in (self.mean, self.std))
        return (images - mean).div_(std)

    def forward(self, images: Tensor) -> Tensor:
        """Return the pooled features, (images, width)."""
        return self.net(self.normalised(images))

    def maps(self, images: Tensor, stages: Sequence[str]) -> list[Tensor]:
        """Return each stage's map, (images, channels, height, width). No layer after the last of them is run."""
        found = {PIXELS: self.normalised(images)}
        stages = [base_stage(name) for name in stages]
        tapped = [name for name in self.taps if name in stages]
        indices = [self.taps[name] for name in tapped]
        if POOLED in stages:
            last, maps = self.net.forward_intermediates(found[PIXELS], indices=indices or [0])
            found[POOLED] = self.net.forward_head(last, pre_logits=True)[..., None, None]
        elif tapped:
            maps = self.net.forward_intermediates(
                found[PIXELS], indices=indices, stop_early=True, intermediates_only=True
            )
        found |= {name: maps[index] for index, name in enumerate(tapped)}
        return [found[name] for name in stages]

    def features(self, images: Tensor, stages: Sequence[str], pooling: Pooling) -> list[Tensor]:
        return [pool(maps, pooling, stage) for stage, maps in zip(stages, self.maps(images, stages), strict=True)]

    def feature_shape(self, stage: str, pooling: Pooling) -> tuple[int, ...]:
        return pooled_shape(self.shapes[base_stage(stage)], pooling, stage)

    def stages_through(self, cut: str) -> tuple[str, ...]:
        """Return the stages before a cut, and the cut itself."""
        if cut not in self.shapes:
            raise unknown(f"stage of {self.spec.origin or self.spec.architecture} called", cut, self.shapes)
        order = list(self.shapes)
        return (*(stage for stage in self.stages if order.index(stage) < order.index(cut)), cut)

    def freeze_through(self, cut: str) -> None:
        """Freeze every parameter that the stage `cut` depends on. Autograd finds them, in any architecture."""
        self.stages_through(cut)
        self.requires_grad_(True).eval()
        if cut != PIXELS:
            for parameter, is_used in self._dependence(cut):
                parameter.requires_grad_(not is_used)
        self.train()

    def freeze_after(self, cut: str) -> None:
        """Freeze every parameter that the stage `cut` does not depend on, as those would get no gradient."""
        self.requires_grad_(True).eval()
        for parameter, is_used in self._dependence(cut):
            parameter.requires_grad_(is_used)
        self.train()

    def _dependence(self, stage: str) -> list[tuple[Tensor, bool]]:
        parameters = list(self.parameters())
        with torch.enable_grad():
            output = self.maps(self.mean.new_zeros(1, *self.shapes[PIXELS]), [stage])[0]
            gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
        return [(parameter, gradient is not None) for parameter, gradient in zip(parameters, gradients, strict=True)]

    def train(self, mode: bool = True) -> Self:
        """Frozen layers stay in evaluation mode, or their BatchNorm statistics would drift."""
        super().train(mode)
        for module in self.modules() if mode else ():
            trained = [parameter.requires_grad for parameter in module.parameters()]
            if trained and not any(trained):
                nn.Module.train(module, False)
        return self

    def round_to_float16(self) -> None:
        """Round every matrix of weights to values that 16 bits hold exactly, so that it is stored at half the size."""
        for parameter in self.parameters():
            if parameter.ndim > 1:
                parameter.data.copy_(parameter.data.half())

    def fingerprint(self) -> str:
        """Return a hash that is equal for encoders that compute the same features."""
        spec = self.spec
        digest = hashlib.sha256(ascii((spec.architecture, spec.size, spec.stem_stride, spec.mean, spec.std)).encode())
        if spec.model_args:
            digest.update(ascii(sorted(spec.model_args.items())).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:32]


def _stage_names(net: nn.Module, maps: list[Tensor]) -> tuple[list[str], list[str]]:
    """Return a name for each map, and the names of the stages among them."""
    count = len(maps)
    if isinstance(net, ResNet):
        names = ["stem", "layer1", "layer2", "layer3", "layer4"]
    elif all(each.shape == maps[0].shape for each in maps):  # a transformer: a stage is a quarter of its blocks
        names = [f"block{i + 1}" for i in range(count)]
        quarter_ends = [names[math.ceil(count * quarter / 4) - 1] for quarter in (1, 2, 3, 4)]
        return names, list(dict.fromkeys(quarter_ends))
    else:
        names = [f"stage{i + 1}" for i in range(count)]
    return names, names
