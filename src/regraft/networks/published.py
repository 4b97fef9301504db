"""Encoders that timm and the Hugging Face hub publish."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from torch import Tensor

from regraft.base.errors import RegraftError
from regraft.base.progress import say
from regraft.networks.architectures import OWN, is_architecture, timm_options
from regraft.networks.encoder import EncoderSpec

_DINOV2 = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
_USUAL_SIZE = 224
_FROM_TRANSFORMERS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer.": "blocks.",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm.": "norm.",
}


def published_spec(name: str) -> EncoderSpec:
    """The named encoder at its own size."""
    if name in _DINOV2 or name in OWN:
        return EncoderSpec(_DINOV2.get(name, name), _USUAL_SIZE, origin=name)
    timm_name = _timm_name(name)
    if timm_name.startswith("hf-hub:"):
        with _downloading(name):
            stored = json.loads(Path(_hub_file(timm_name.removeprefix("hf-hub:"), "config.json")).read_bytes())
        if "architecture" not in stored:
            raise RegraftError(f"{name} is not a timm model. Choose one that is, or one of {', '.join(_DINOV2)}.")
        architecture, config = stored["architecture"], stored.get("pretrained_cfg", stored)
    else:
        architecture = timm_name.partition(".")[0]
        try:
            found = timm.models.get_pretrained_cfg(timm_name) if is_architecture(architecture) else None
        except RuntimeError:  # a known architecture with an unknown tag
            found = None
        if found is None:
            raise RegraftError(
                f"There is no encoder '{name}'. Give a timm name such as resnet18.a1_in1k, a hub name such as "
                "facebook/dinov2-small, a folder that `regraft pretrain` wrote, or a checkpoint file."
            )
        config = found.to_dict()
    size = _USUAL_SIZE if "dinov2" in architecture else config["input_size"][-1]  # DINOv2 states 518, but takes any
    return EncoderSpec(architecture, size, mean=tuple(config["mean"]), std=tuple(config["std"]), origin=name)


def published_weights(spec: EncoderSpec) -> Mapping[str, Tensor]:
    name = spec.origin
    if name in OWN:
        raise RegraftError(f"{name} has no published weights. Add --scratch, or pretrain it first.")
    with _downloading(name):
        if name in _DINOV2:
            return _dinov2_for_timm(load_file(_hub_file(name, "model.safetensors")))
        options = timm_options(spec.architecture, spec.size)
        return timm.create_model(_timm_name(name), pretrained=True, **options).state_dict()


def _timm_name(name: str) -> str:
    bare = name.removeprefix("hf-hub:").removeprefix("timm/")
    return f"hf-hub:{bare}" if bare.count("/") == 1 and not bare.startswith(("/", ".", "~")) else bare


def _hub_file(repository: str, name: str) -> str:
    if isinstance(cached := try_to_load_from_cache(repository, name), str):
        return cached
    say(f"Downloading {name} of {repository}.")
    return hf_hub_download(repository, name)


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client, its HTTP library and timm each have their own kinds
        reason = str(error).strip().partition("\n")[0]
        raise RegraftError(
            f"Cannot get the encoder '{name}' ({reason}). Check its name, and go online once to download it, "
            "or give the path of a checkpoint."
        ) from error


def _dinov2_for_timm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in weights.items():
        if ".query." in key:
            tensor = torch.cat([weights[key.replace("query", part)] for part in ("query", "key", "value")])
            key = key.replace("attention.attention.query", "attn.qkv")
        elif ".key." in key or ".value." in key or key.endswith("mask_token"):
            continue
        for theirs, ours in _FROM_TRANSFORMERS.items():
            key = key.replace(theirs, ours)
        renamed[key] = tensor
    return renamed
