"""Transformer heads that read a stage's feature map instead of the image: ViT, CVT and CCT."""

from collections.abc import Sequence
from math import isqrt

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp, PatchDropout
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.networks.head_names import Shape, with_patch
from regraft.networks.heads import Head, Standardise

DROP_PATH = 0.1
_VIT_POSITIONS = 600  # the paper's ViT has this many position embeddings, however few it uses
_MOST_CVT_POSITIONS = 576
_MOSTLY_DROPPED = 0.75


def check_patch_fits(name: str, side: int) -> None:
    """Refuse to train a ViT or CVT whose patch is larger than the feature map, as it would mostly see padding."""
    shape = Shape.named(name)
    if shape.family != "cct" and shape.patch > side:
        raise RegraftError(
            f"The head {name} reads patches of {shape.patch} x {shape.patch}, but the feature map at the cut is only "
            f"{side} x {side}. Use --head {with_patch(name, side)}, an earlier --cut or a larger --size."
        )


class TransformerHead(Head):
    """A transformer on maps of (images, channels, side, side), by a name such as `vit-24/1`, `cvt-7/4` or `cct-2/3x1`.

    A patch that does not divide the map drops the remainder; one larger than the map sees it padded. `image_size`
    matters only to a CVT, which the paper gives a position embedding for each patch of the image, used or not.
    `drop_path` is the rate of stochastic depth in the last block. It rises to that from 0 in the first.
    `drop_tokens` is the share of each image's tokens that training leaves out at random. Inference reads them all.

    >>> TransformerHead("cct-2/3x1", channels=256, side=6, classes=10)(torch.randn(2, 256, 6, 6)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self,
        name: str,
        channels: int,
        side: int,
        classes: int,
        image_size: int | None = None,
        *,
        drop_path: float = DROP_PATH,
        drop_tokens: float = 0.0,
    ) -> None:
        super().__init__()
        shape = Shape.named(name)
        is_vit = shape.family == "vit"
        width, heads, mlp_ratio = _block_sizes(shape)
        self.width = width
        self.standardise = Standardise(channels)
        self.tokenizer = _tokenizer(shape, channels, side, width)
        with torch.no_grad():
            tokens = self.tokenizer(torch.zeros(1, channels, side, side))[0, 0].numel()
        image_patches = ((image_size or side) // shape.patch) ** 2
        fewest_positions = {"vit": _VIT_POSITIONS, "cvt": min(_MOST_CVT_POSITIONS, image_patches), "cct": 0}
        self.positions = nn.Parameter(0.2 * torch.randn(max(tokens + is_vit, fewest_positions[shape.family]), width))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if is_vit else None
        self.drop_tokens = PatchDropout(drop_tokens, num_prefix_tokens=int(is_vit))
        # Making all of a CCT's tokens would then be much of a step's work.
        self.makes_only_kept_tokens = shape.convolutions == 1 and drop_tokens >= _MOSTLY_DROPPED
        rates = torch.linspace(0, drop_path, shape.layers, device="cpu").tolist()
        self.blocks = nn.Sequential(*(_Block(width, heads, mlp_ratio, is_vit, rate) for rate in rates))
        self.pool = None if is_vit else _SequencePool(width)
        self.classifier = Mlp(width, 256, classes) if is_vit else nn.Linear(width, classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def embed(self, features: Sequence[Tensor]) -> Tensor:
        (maps,) = features
        tokens = self.blocks(self._tokens(self.standardise(maps)))
        return tokens[:, 0] if self.pool is None else self.pool(tokens)

    def _tokens(self, maps: Tensor) -> Tensor:
        """Return the tokens that are not dropped, with their positions added."""
        if self.training and self.makes_only_kept_tokens:
            indices = torch.arange(len(self.positions), device=maps.device).expand(len(maps), -1)
            kept = self.drop_tokens(indices[..., None])[..., 0]
            return _cct_tokens_at(self.tokenizer[0], maps, kept) + F.embedding(kept, self.positions)
        tokens = self.tokenizer(maps).flatten(2).transpose(1, 2)
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        return self.drop_tokens(tokens + self.positions[: tokens.shape[1]])


def _block_sizes(shape: Shape) -> tuple[int, int, int]:
    """Return the token width, number of attention heads and MLP ratio: the papers', unless the head is slim."""
    if shape.family == "vit":
        return (128, 4, 1) if shape.is_slim else (512, 16, 1)
    if shape.is_slim:
        return 64, 1, 1
    return (128, 2, 1) if shape.layers <= 4 else (256, 4, 2)


def _tokenizer(shape: Shape, channels: int, side: int, width: int) -> nn.Sequential:
    if shape.family != "cct":
        padding = max(0, shape.patch - side + 1) // 2
        return nn.Sequential(nn.Conv2d(channels, width, shape.patch, shape.patch, padding))
    layers = nn.Sequential()
    for out in [64] * (shape.convolutions - 1) + [width]:
        convolution = nn.Conv2d(channels, out, shape.patch, padding=shape.patch // 2, bias=False)
        nn.init.kaiming_normal_(convolution.weight)
        layers.extend([convolution, nn.ReLU(), nn.MaxPool2d(3, 2, 1)])
        channels = out
    return layers


def _cct_tokens_at(convolution: nn.Module, maps: Tensor, kept: Tensor) -> Tensor:
    """Return the tokens that a convolution, ReLU and pooling make at the indices `kept`, of shape (images, tokens)."""
    assert isinstance(convolution, nn.Conv2d)
    kernel = convolution.kernel_size[0]
    patches = F.unfold(maps, kernel, padding=kernel // 2).mT
    cells = torch.arange(patches.shape[1], dtype=torch.float32, device=maps.device)
    # A pooling window that hangs over the edge repeats the edge's cells, which leaves its maximum unchanged.
    padded = F.pad(cells.view(1, isqrt(len(cells)), -1), (1, 1, 1, 1), "replicate")
    windows = F.unfold(padded, 3, stride=2).T.long()
    images = torch.arange(len(maps), device=maps.device)[:, None, None]
    return F.linear(patches[images, windows[kept]], convolution.weight.flatten(1)).max(dim=2).values.relu()


class _Block(nn.Module):
    """Pre-norm attention and MLP. The paper's ViT has a bias in qkv, and no projection after attention."""

    def __init__(self, width: int, heads: int, mlp_ratio: int, is_vit: bool, drop_path: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=is_vit)
        self.projection = nn.Identity() if is_vit else nn.Linear(width, width)
        self.mlp = Mlp(width, width * mlp_ratio)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv.unbind()).transpose(1, 2).flatten(2)
        tokens = tokens + self.drop_path(self.projection(attended))
        return tokens + self.drop_path(self.mlp(self.mlp_norm(tokens)))


class _SequencePool(nn.Module):
    """A mean of the tokens, weighted by a learnt score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.score = nn.LayerNorm(width), nn.Linear(width, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm(tokens)
        return (self.score(tokens).softmax(dim=1) * tokens).sum(dim=1)
