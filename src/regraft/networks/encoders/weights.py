"""Putting weights into an encoder, strictly: a missing weight is an error, never a random one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regraft.core.errors import RegraftError, some
from regraft.networks.encoders.architectures import OWN
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.pooling import base_stage

_INITIALISERS = {"uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"}


def needed_shapes(net: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of every weight that a checkpoint must hold for this network."""
    return {key: tuple(t.shape) for key, t in net.state_dict().items() if not key.endswith("num_batches_tracked")}


def load_weights(encoder: Encoder, weights: Mapping[str, Tensor]) -> Encoder:
    """Load the weights and return the encoder. A transformer's position embeddings are resampled to its size."""
    net, weights = encoder.net, dict(weights)
    needed = needed_shapes(net)
    if "pos_embed" in weights and "pos_embed" in needed and weights["pos_embed"].ndim == 3:
        extra = 0 if getattr(net, "no_embed_class", False) else getattr(net, "num_prefix_tokens", 0)
        side = math.isqrt(needed["pos_embed"][1] - extra)
        weights["pos_embed"] = resample_abs_pos_embed(
            weights["pos_embed"].float(), [side, side], num_prefix_tokens=extra, antialias=False
        )
    # Heads and decoders are expected beside the encoder. Extra weights inside its stages mean another network.
    parts = {key.partition(".")[0] for key in needed} | {"register_tokens", "reg_token"}
    problems = {
        "lacks": [key for key in needed if key not in weights],
        "has other shapes for": [key for key in needed if key in weights and weights[key].shape != needed[key]],
        "has no place for": [key for key in weights.keys() - net.state_dict().keys() if key.partition(".")[0] in parts],
    }
    found = [f"{problem} {some(sorted(keys))}" for problem, keys in problems.items() if keys]
    if found:
        raise RegraftError(
            f"{encoder.spec.origin} does not fit {encoder.spec.architecture}: it {'; it '.join(found)}. "
            "Use a complete checkpoint, or name its architecture as in resnet50=FILE."
        )
    net.load_state_dict(weights, strict=False)
    return encoder


def without_unread_blocks(encoder: Encoder, stages: Sequence[str]) -> Encoder:
    """Return a plain vision transformer with only the blocks that these stages need. Any other encoder stays whole."""
    read = set(map(base_stage, stages))
    if type(encoder.net) is not VisionTransformer or encoder.spec.architecture in OWN or read - encoder.taps.keys():
        return encoder
    depth = 1 + max(encoder.taps[stage] for stage in read)
    with SkippingInitialisation():
        shorter = Encoder(replace(encoder.spec, model_args=encoder.spec.model_args | {"depth": depth}))
    weights = encoder.net.state_dict()
    return load_weights(shorter, {name: weights[name] for name in shorter.net.state_dict()})


class SkippingInitialisation(TorchFunctionMode):
    """In this context new layers get zeros for weights. Drawing random ones that are then replaced takes seconds."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _INITIALISERS:
            with torch.no_grad():
                return (args[0] if args else kwargs["tensor"]).zero_()
        return func(*args, **kwargs)
