"""Encoders that timm and the Hugging Face hub publish."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file
from torch import Tensor

from regraft.core.cache import cache_folder, is_usable_folder
from regraft.core.errors import RegraftError
from regraft.core.progress import say
from regraft.networks.encoders.architectures import OWN, is_architecture, timm_options
from regraft.networks.encoders.encoder import EncoderSpec
from regraft.networks.encoders.from_transformers import dinov2_for_timm, siglip_for_timm

SIGLIP = "google/siglip-base-patch16-224"
_DINOV2 = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
# The encoders that regraft chooses by itself are pinned, so that a new upload cannot change its results.
_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    SIGLIP: "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_WEIGHTS = "model.safetensors"
_USUAL_SIZE = 224


def published_spec(name: str) -> EncoderSpec:
    """Return the spec of a published encoder, at the image size that it was trained on."""
    if name in _DINOV2 or name in OWN:
        return EncoderSpec(_DINOV2.get(name, name), _USUAL_SIZE, origin=name)
    if name == SIGLIP:
        half, options = (0.5,) * 3, {"act_layer": "gelu_tanh"}
        return EncoderSpec(
            "vit_base_patch16_siglip_224", _USUAL_SIZE, mean=half, std=half, origin=name, model_args=options
        )
    timm_name = _timm_name(name)
    model_args: dict[str, Any] = {}
    if timm_name.startswith("hf-hub:"):
        with _downloading(name):
            stored = json.loads(Path(_hub_file(timm_name.removeprefix("hf-hub:"), "config.json")).read_bytes())
        if "architecture" not in stored:
            raise RegraftError(
                f"{name} is not a timm model. Choose one that is, or one of {', '.join([*_DINOV2, SIGLIP])}."
            )
        architecture = stored["architecture"]
        config = stored.get("pretrained_cfg", stored)
        model_args = stored.get("model_args") or {}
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
    return EncoderSpec(
        architecture, size, mean=tuple(config["mean"]), std=tuple(config["std"]), origin=name, model_args=model_args
    )


def published_weights(spec: EncoderSpec) -> Mapping[str, Tensor]:
    """Return a published encoder's weights under timm's names. They are downloaded on first use."""
    name = spec.origin
    if name in OWN:
        raise RegraftError(f"{name} has no published weights. Add --scratch, or pretrain it first.")
    timm_name = _timm_name(name)
    options = timm_options(spec.architecture, spec.size, spec.model_args)
    if name in _DINOV2:
        return dinov2_for_timm(published_tensors(name))
    if name == SIGLIP:
        return siglip_for_timm(published_tensors(name))
    with _downloading(name):
        repository = _repository(timm_name)
        if repository in _REVISIONS:
            return load_file(_hub_file(repository, _WEIGHTS))
        return timm.create_model(timm_name, pretrained=True, cache_dir=_download_folder(), **options).state_dict()


def published_file(repository: str, name: str) -> str:
    """Return the local path of a repository's file, which is downloaded on first use."""
    with _downloading(repository):
        return _hub_file(repository, name)


def published_tensors(repository: str) -> dict[str, Tensor]:
    """Return a repository's weights under their own names."""
    with _downloading(repository):
        return load_file(_hub_file(repository, _WEIGHTS))


def _timm_name(name: str) -> str:
    """Return what `timm.create_model` calls the encoder."""
    bare = name.removeprefix("hf-hub:").removeprefix("timm/")
    return f"hf-hub:{bare}" if bare.count("/") == 1 and not bare.startswith(("/", ".", "~")) else bare


def _repository(timm_name: str) -> str | None:
    """Return the hub repository of a model in timm's own registry."""
    config = None if timm_name.startswith("hf-hub:") else timm.models.get_pretrained_cfg(timm_name)
    return config.hf_hub_id if config else None


def _hub_file(repository: str, name: str) -> str:
    """Return the local path of a repository's file. `OWNER/NAME@REVISION` names a revision, as in timm."""
    repository, _, named_revision = repository.partition("@")
    revision = named_revision or _REVISIONS.get(repository)
    for folder in (None, _download_folder()):
        cached = try_to_load_from_cache(repository, name, cache_dir=folder, revision=revision)
        if isinstance(cached, str):
            return cached
    say(f"Downloading {name} of {repository}.")
    return hf_hub_download(repository, name, revision=revision, cache_dir=_download_folder())


def _download_folder() -> Path | None:
    """Return None for the hub's own cache, or a folder in regraft's if that one cannot be written."""
    return None if is_usable_folder(Path(constants.HF_HUB_CACHE)) else cache_folder() / "hub"


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    """Turn a failed download into a message with its cure."""
    try:
        yield
    except GatedRepoError as error:
        raise RegraftError(
            f"The encoder '{name}' is gated: its authors ask you to accept their terms first. Accept them on its page "
            "at huggingface.co, log in with `hf auth login`, and run the command again."
        ) from error
    except Exception as error:  # the hub client, its HTTP library and timm each have their own kinds
        reason = str(error).strip().partition("\n")[0]
        raise RegraftError(
            f"Cannot get the encoder '{name}' ({reason}). Check its name, and go online once to download it, "
            "or give the path of a checkpoint."
        ) from error
