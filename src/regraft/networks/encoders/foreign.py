"""Checkpoints that other projects wrote: finding the encoder in them, and identifying its architecture."""

import argparse
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from regraft.core.errors import RegraftError, some
from regraft.networks.encoders.architectures import MOCO_V3_SMALL, build_network
from regraft.networks.encoders.encoder import EncoderSpec
from regraft.networks.encoders.weights import needed_shapes

SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".torch", ".safetensors")
# Both in order of preference: DINO's teacher is better than its student, and MoCo's keys are only a copy.
_CONTAINERS = ("teacher", "state_dict", "model_state_dict", "model", "classy_state_dict", "base_model", "trunk")
_PREFIXES = ("encoder_q.", "base_encoder.", "backbone.", "_feature_blocks.", "trunk._feature_blocks.", "encoder.", "")
_WRAPPERS = re.compile(r"^((module|_orig_mod|model)\.)+")
# lightly's examples wrap a ResNet's children in a Sequential, which numbers them.
_NUMBERED = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# The architectures to try, keyed by a weight that only their family has.
_FAMILIES = {
    "layer1.0.conv1.weight": (
        *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"),
        *("wide_resnet50_2", "wide_resnet101_2", "resnext50_32x4d"),
    ),
    "blocks.0.attn.qkv.weight": (
        *(f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large")),
        *(f"vit_{size}_patch8_224" for size in ("small", "base")),
        *(f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")),
    ),
    "stages.0.blocks.0.gamma": ("convnext_tiny", "convnext_small", "convnext_base"),
    "conv_stem.weight": ("mobilenetv2_140", "efficientnet_b2"),
}


def read_checkpoint(path: Path, architecture: str | None) -> tuple[EncoderSpec, Mapping[str, Tensor]]:
    """Return the encoder that fits the file best, and its weights under timm's names."""
    parts = list(_parts(_load(path)))
    matches = [
        (_agreement(name, weights), name, prefix, weights)
        for prefix, weights in parts
        for telltale, family in _FAMILIES.items()
        for name in ([architecture] if architecture else family if telltale in weights else ())
    ]
    if not matches:
        keys = some(parts[-1][1]) if parts else "none"
        raise RegraftError(
            f"{path} holds no encoder that regraft recognises. Its weights are: {keys}. "
            "If they have timm's names, name the architecture as in resnet50=FILE."
        )
    _, name, prefix, weights = max(matches, key=lambda match: match[0])
    if (name, prefix, architecture) == ("vit_small_patch16_224", "base_encoder.", None):
        name = MOCO_V3_SMALL
    small_stem = (
        "layer1.0.conv1.weight" in weights and "conv1.weight" in weights and weights["conv1.weight"].size(-1) == 3
    )
    return EncoderSpec(name, 32 if small_stem else 224, 1 if small_stem else 4), weights


def _load(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # DINO and MAE keep their flags in one
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged or unsafe file fails in many ways
        raise RegraftError(
            f"{path} is damaged, or holds objects whose loading could run code. "
            "Save only the weights, with torch.save(model.state_dict(), FILE)."
        ) from error


def _parts(content: Any) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each set of weights that might be the encoder, with the prefix that it had."""
    if not isinstance(content, Mapping):
        return
    for name in _CONTAINERS:
        yield from _parts(content.get(name))
    tensors = {_WRAPPERS.sub("", str(key)): value for key, value in content.items() if isinstance(value, Tensor)}
    for prefix in _PREFIXES:
        weights = {_timm_key(key.removeprefix(prefix)): t for key, t in tensors.items() if key.startswith(prefix)}
        if weights:
            yield prefix, weights


def _timm_key(key: str) -> str:
    first, dot, rest = _WRAPPERS.sub("", key).partition(".")
    return _NUMBERED.get(first, first) + dot + rest


def _agreement(architecture: str, weights: Mapping[str, Tensor]) -> tuple[int, int]:
    """Return a score to maximise: the number of weights that fit, then minus the number that are missing."""
    shapes = _shapes(architecture)
    fitting = sum(key in weights and weights[key].shape == shape for key, shape in shapes.items())
    return fitting, fitting - len(shapes)


@cache
def _shapes(architecture: str) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return needed_shapes(build_network(architecture, 224))
