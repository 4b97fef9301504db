"""Encoders that timm and the Hugging Face hub publish."""

import errno
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from regraft.core.cache import cache_folder, is_usable_folder
from regraft.core.errors import RegraftError
from regraft.core.progress import say
from regraft.networks.encoders.architectures import OWN, is_architecture, timm_options
from regraft.networks.encoders.encoder import PIXELS, EncoderSpec
from regraft.networks.encoders.from_transformers import dinov2_for_timm, siglip_for_timm

SIGLIP = "google/siglip-base-patch16-224"
_DINOV2 = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
# The encoders that regraft chooses by itself are pinned, so that a new upload cannot change its results.
_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    SIGLIP: "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_WEIGHTS = "model.safetensors"
USUAL_SIZE = 224
_NOT_FOUND = "Check its name. If it is private, log in with `hf auth login`."
_CURE_OF_STATUS = {
    401: _NOT_FOUND,
    403: "The hub, or a proxy on the way, refuses it. Log in with `hf auth login` and a token that may read it, "
    "or download it on another network and give the path of its weights.",
    404: _NOT_FOUND,
    429: "The hub has had too many requests. Wait five minutes, or log in with `hf auth login` for a higher limit.",
}


def is_well_known(name: str) -> bool:
    """Return whether regraft or timm lists an encoder of that name. Any other may be a path of the user's."""
    return name in _REVISIONS or name == PIXELS or is_architecture(name) or name in timm.list_pretrained()


def published_spec(name: str) -> EncoderSpec:
    """Return the spec of a published encoder, at the image size that it was trained on.

    `NAME@REVISION` names a commit, a tag or a branch of its repository.
    """
    bare, at, revision = name.partition("@")
    if bare in _DINOV2 or name in OWN:
        return EncoderSpec(_DINOV2.get(bare, bare), USUAL_SIZE, origin=name)
    if bare == SIGLIP:
        half, options = (0.5,) * 3, {"act_layer": "gelu_tanh"}
        return EncoderSpec(
            "vit_base_patch16_siglip_224", USUAL_SIZE, mean=half, std=half, origin=name, model_args=options
        )
    timm_name = _timm_name(bare)
    model_args: dict[str, Any] = {}
    if timm_name.startswith("hf-hub:"):
        with _downloading(name):
            file = published_file(timm_name.removeprefix("hf-hub:") + at + revision, "config.json")
            stored = json.loads(Path(file).read_bytes())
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
    size = USUAL_SIZE if "dinov2" in architecture else config["input_size"][-1]  # DINOv2 states 518, but takes any
    return EncoderSpec(
        architecture, size, mean=tuple(config["mean"]), std=tuple(config["std"]), origin=name, model_args=model_args
    )


def published_weights(spec: EncoderSpec) -> Mapping[str, Tensor]:
    """Return a published encoder's weights under timm's names. They are downloaded on first use."""
    name = spec.origin
    if name in OWN:
        raise RegraftError(f"{name} has no published weights. Add --scratch, or pretrain it first.")
    bare, at, revision = name.partition("@")
    if bare in _DINOV2:
        return dinov2_for_timm(published_tensors(name))
    if bare == SIGLIP:
        return siglip_for_timm(published_tensors(name))
    timm_name, options = _timm_name(bare), timm_options(spec.architecture, spec.size, spec.model_args)
    if timm_name.startswith("hf-hub:"):
        timm_name += at + revision
    elif (repository := _repository(timm_name)) in _REVISIONS:
        return published_tensors(f"{repository}{at}{revision}")
    elif revision:
        if not repository:
            raise RegraftError(f"{bare} is not on the hub, so it has no revisions. Leave @{revision} out.")
        options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{repository}@{revision}"}
    with _downloading(name):
        return timm.create_model(timm_name, pretrained=True, cache_dir=_download_folder(), **options).state_dict()


def published_file(name: str, file: str) -> str:
    """Return the local path of a file in the repository `OWNER/NAME[@REVISION]`. It is downloaded on first use."""
    repository, _, named_revision = name.partition("@")
    revision = named_revision or _REVISIONS.get(repository)
    with _downloading(name):
        for folder in (None, _download_folder()):
            cached = try_to_load_from_cache(repository, file, cache_dir=folder, revision=revision)
            if isinstance(cached, str):
                return cached
        say(f"Downloading {file} of {repository}.")
        return hf_hub_download(repository, file, revision=revision, cache_dir=_download_folder())


def published_tensors(name: str) -> dict[str, Tensor]:
    """Return a repository's weights under their own names."""
    with _downloading(name):
        return load_file(published_file(name, _WEIGHTS))


def _timm_name(name: str) -> str:
    """Return what `timm.create_model` calls the encoder."""
    bare = name.removeprefix("hf-hub:").removeprefix("timm/")
    return f"hf-hub:{bare}" if bare.count("/") == 1 and not bare.startswith(("/", ".", "~")) else bare


def _repository(timm_name: str) -> str | None:
    """Return the hub repository of a model in timm's own registry."""
    config = timm.models.get_pretrained_cfg(timm_name)
    return config.hf_hub_id if config else None


def _download_folder() -> Path | None:
    """Return None for the hub's own cache, or a folder in regraft's if that one cannot be written."""
    return None if is_usable_folder(Path(constants.HF_HUB_CACHE)) else cache_folder() / "hub"


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    """Turn a failed download into a message with its cure."""
    try:
        yield
    except RegraftError:
        raise
    except Exception as error:  # the hub client, its HTTP library and timm each have their own kinds
        # The client reports most refusals as a lack of connection, with the hub's answer as the cause.
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        reason = str(cause).strip().partition("\n")[0]
        raise RegraftError(f"Cannot get the encoder '{name}' ({reason}). {_cure_of(cause)}") from error


def _cure_of(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "It is gated: accept its terms on its page at huggingface.co, and log in with `hf auth login`."
    if isinstance(error, RevisionNotFoundError):
        return "After the @, name a commit, a tag or a branch from its page at huggingface.co."
    if isinstance(error, HfHubHTTPError) and error.response is not None:
        return _CURE_OF_STATUS.get(error.response.status_code, "Try again later.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space, or set HF_HOME to another folder."
    return "Check its name, and go online once to download it, or give the path of a checkpoint."
