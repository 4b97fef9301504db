"""An encoder is a sequence of named stages. It takes images between 0 and 1, and normalises them itself."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models.resnet import ResNet
from torch import Tensor, nn

from regraft.base.errors import RegraftError, unknown
from regraft.base.settings import EncoderSettings
from regraft.networks.architectures import build_network
from regraft.networks.pooling import CELLS, Pooling, pool, pooled_shape

PIXELS = "pixels"
POOLED = "pooled"


@dataclass(frozen=True)
class EncoderSpec:
    """All that it takes to build an encoder again, but for its weights."""

    architecture: str  # PIXELS for no network at all
    size: int
    stem_stride: int = 4
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    origin: str = ""  # what the user called it

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "EncoderSpec":
        EncoderSettings.from_layers({"size": stored["size"]})  # an absurd one would fill the memory
        return cls(**{**stored, "mean": tuple(stored["mean"]), "std": tuple(stored["std"])})


class Encoder(nn.Module):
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
            self.net = build_network(name, size, self.spec.stem_stride).eval()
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

    def scaled_size(self, factor: float) -> int:
        """About that multiple of its size, in whole cells of its first map: a transformer takes no other."""
        cells = self.shapes[self.stages[0]][1]
        return round(max(1, round(factor * cells)) * self.spec.size / cells)

    def normalised(self, images: Tensor) -> Tensor:
        # Spread over a whole image first: broadcasting along three interleaved channels is twenty times slower.
        shape, layout = (1, *images.shape[1:]), torch.channels_last
        mean, std = (each.expand(shape).contiguous(memory_format=layout) for each in (self.mean, self.std))
        return (images - mean).div_(std)

    def forward(self, images: Tensor) -> Tensor:
        """The pooled features, (images, width)."""
        return self.net(self.normalised(images))

    def maps(self, images: Tensor, stages: Sequence[str]) -> list[Tensor]:
        """Each stage's (images, channels, height, width). Nothing above the last of them is run."""
        found, stages = {PIXELS: self.normalised(images)}, [name.removesuffix(CELLS) for name in stages]
        tapped = [name for name in self.taps if name in stages]
        indices = [self.taps[name] for name in tapped]
        if POOLED in stages:
            last, maps = self.net.forward_intermediates(found[PIXELS], indices=indices or [0])
            found[POOLED] = self.net.forward_head(last, pre_logits=True)[..., None, None]
        elif tapped:
            maps = self.net.forward_intermediates(
                found[PIXELS], indices=indices, stop_early=True, intermediates_only=True
            )
        found |= {name: maps[place] for place, name in enumerate(tapped)}
        return [found[name] for name in stages]

    def features(self, images: Tensor, stages: Sequence[str], pooling: Pooling) -> list[Tensor]:
        return [pool(maps, pooling, stage) for stage, maps in zip(stages, self.maps(images, stages), strict=True)]

    def feature_shape(self, stage: str, pooling: Pooling) -> tuple[int, ...]:
        return pooled_shape(self.shapes[stage.removesuffix(CELLS)], pooling, stage)

    def stages_through(self, cut: str) -> tuple[str, ...]:
        """The stages below a cut, and the cut itself."""
        if cut not in self.shapes:
            raise unknown(f"stage of {self.spec.origin or self.spec.architecture} called", cut, self.shapes)
        order = list(self.shapes)
        return (*(stage for stage in self.stages if order.index(stage) < order.index(cut)), cut)

    def freeze_through(self, cut: str) -> None:
        """Fix all that the stage `cut` depends on. Autograd tells what that is, so it holds for every family."""
        self.stages_through(cut)
        self.requires_grad_(True).eval()
        if cut != PIXELS:
            parameters = list(self.parameters())
            with torch.enable_grad():
                output = self.maps(self.mean.new_zeros(1, *self.shapes[PIXELS]), [cut])[0]
                gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.requires_grad_(gradient is None)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Frozen layers stay in evaluation mode, or their BatchNorm statistics would drift."""
        super().train(mode)
        for module in self.modules() if mode else ():
            trained = [parameter.requires_grad for parameter in module.parameters()]
            if trained and not any(trained):
                nn.Module.train(module, False)
        return self

    def fingerprint(self) -> str:
        """The same for encoders that compute the same."""
        spec = self.spec
        digest = hashlib.sha256(ascii((spec.architecture, spec.size, spec.stem_stride, spec.mean, spec.std)).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()[:32]


def _stage_names(net: nn.Module, maps: list[Tensor]) -> tuple[list[str], list[str]]:
    """A name for each map, and the names of the stages among them."""
    count = len(maps)
    if isinstance(net, ResNet):
        names = ["stem", "layer1", "layer2", "layer3", "layer4"]
    elif all(each.shape == maps[0].shape for each in maps):  # a transformer: a stage is a quarter of its blocks
        names = [f"block{i + 1}" for i in range(count)]
        return names, list(dict.fromkeys(names[-(-count * quarter // 4) - 1] for quarter in (1, 2, 3, 4)))
    else:
        names = [f"stage{i + 1}" for i in range(count)]
    return names, names
