"""Weights that were published for `transformers`, under the names that timm's networks have for them."""

from collections.abc import Mapping

import torch
from torch import Tensor

_DINOV2_NAMES = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer.": "blocks.",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm.": "norm.",
}
_SIGLIP_NAMES = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "encoder.layers.": "blocks.",
    "layer_norm1": "norm1",
    "layer_norm2": "norm2",
    "self_attn.out_proj": "attn.proj",
    "post_layernorm": "norm",
    "final_layer_norm": "norm",
    "head.probe": "attn_pool.latent",
    "head.attention.out_proj": "attn_pool.proj",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
}


def dinov2_for_timm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {key: tensor for key, tensor in weights.items() if not key.endswith("mask_token")}
    parts = [f"attention.attention.{part}" for part in ("query", "key", "value")]
    return _renamed(_with_joined_attention(weights, parts), _DINOV2_NAMES)


def siglip_for_timm(weights: Mapping[str, Tensor], tower: str = "vision_model") -> dict[str, Tensor]:
    """Return the weights of one tower, which is "vision_model" or "text_model"."""
    own = {key.removeprefix(f"{tower}."): tensor for key, tensor in weights.items() if key.startswith(tower)}
    own["pos_embed"] = own.pop("embeddings.position_embedding.weight")[None]
    for kind in ("weight", "bias"):
        if (joined := own.pop(f"head.attention.in_proj_{kind}", None)) is not None:
            own[f"attn_pool.q.{kind}"], own[f"attn_pool.kv.{kind}"] = joined.tensor_split([len(joined) // 3])
    return _renamed(_with_joined_attention(own, [f"self_attn.{part}_proj" for part in "qkv"]), _SIGLIP_NAMES)


def _with_joined_attention(weights: Mapping[str, Tensor], parts: list[str]) -> dict[str, Tensor]:
    """Return the weights with each block's query, key and value, which `parts` name, as one layer."""
    joined = {key: tensor for key, tensor in weights.items() if not any(part in key for part in parts)}
    for key in weights:
        if parts[0] in key:
            tensors = [weights[key.replace(parts[0], part)] for part in parts]
            joined[key.replace(parts[0], "attn.qkv")] = torch.cat(tensors)
    return joined


def _renamed(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in weights.items():
        for theirs, ours in names.items():
            key = key.replace(theirs, ours)
        renamed[key] = tensor
    return renamed
