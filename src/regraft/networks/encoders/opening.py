"""Opening whatever `--encoder` names: a published network, a checkpoint, or a folder that regraft wrote."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from regraft.core.errors import RegraftError
from regraft.core.model_config import holds_config, read_config
from regraft.core.processes import one_a_machine_first
from regraft.core.settings import EncoderSettings
from regraft.networks.encoders import foreign
from regraft.networks.encoders.architectures import is_architecture
from regraft.networks.encoders.encoder import Encoder, EncoderSpec
from regraft.networks.encoders.model_files import CONFIG, damage_named, read_weights
from regraft.networks.encoders.published import published_spec, published_weights
from regraft.networks.encoders.weights import SkippingInitialisation, load_weights
from regraft.networks.runtime.seeds import seeded

_SMALL_IMAGES = 64  # up to here, a ResNet's usual stem would leave its last stages a cell or two
_NETWORK = "encoder.net."
Weights = Callable[[EncoderSpec], Mapping[str, Tensor]]


def open_encoder(
    settings: EncoderSettings, data_side: Callable[[], int] = lambda: 224, normalise: bool = True
) -> Encoder:
    """Return the encoder that the settings name. `data_side` and `normalise` matter only if it starts from scratch."""
    spec, weights, is_local = _locate(settings.encoder)
    size = settings.size or spec.size
    if not settings.scratch:
        if settings.stem_stride not in (None, spec.stem_stride):
            raise RegraftError(f"Another stem would not fit the weights of {spec.origin}. Add --scratch.")
        spec = replace(spec, size=size)
        with seeded(0), one_a_machine_first():
            with SkippingInitialisation():
                encoder = Encoder(spec)
            return load_weights(encoder, weights(spec))
    stride = spec.stem_stride
    if not is_local:
        size = settings.size or max(32, min(spec.size, data_side()))
        stride = 2 if size <= _SMALL_IMAGES and _has_resnet_stem(spec.architecture) else 4
    spec = replace(spec, size=size, stem_stride=settings.stem_stride or stride)
    with seeded(settings.seed):
        return Encoder(spec if normalise else replace(spec, mean=(0.0,) * 3, std=(1.0,) * 3))


def resized_encoder(encoder: Encoder, settings: EncoderSettings, size: int) -> Encoder:
    """Return the encoder that those settings have opened, for images of another size."""
    if size == encoder.spec.size:
        return encoder
    return open_encoder(replace(settings, size=size, stem_stride=cast(Any, encoder.spec.stem_stride)))


def _has_resnet_stem(architecture: str) -> bool:
    family = architecture.removeprefix("wide_").removesuffix("_2").removesuffix("-narrow").removesuffix("-slim")
    return family.startswith("resnet") and family.removeprefix("resnet").isdecimal()


def _locate(name: str) -> tuple[EncoderSpec, Weights, bool]:
    """Return an encoder's spec, a function that gives its weights, and whether it is a local file or folder."""
    architecture, equals, file = name.partition("=")
    if equals and is_architecture(architecture):
        return _checkpoint(name, Path(file).expanduser(), architecture)
    path = Path(name).expanduser()
    is_ours = holds_config(path) if os.path.isfile(path) else os.path.isdir(path)
    if not is_ours and (os.path.isfile(path) or name.endswith(foreign.SUFFIXES)):
        return _checkpoint(name, path, None)
    if not is_ours or (is_architecture(name) and not (path / CONFIG).exists()):
        return published_spec(name), published_weights, False

    config = read_config(path)
    with damage_named(path):
        spec, stored = EncoderSpec.from_json(config["encoder"]), read_weights(path)
    # A model may hold several encoders, and its config describes the first.
    prefix = next((key.partition(_NETWORK)[0] + _NETWORK for key in stored if _NETWORK in key), _NETWORK)
    weights = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    if not weights:
        raise RegraftError(f"{path} holds no encoder's weights. Name a folder that `regraft pretrain` wrote.")
    return replace(spec, origin=name), lambda _: weights, True


def _checkpoint(name: str, path: Path, architecture: str | None) -> tuple[EncoderSpec, Weights, bool]:
    if not path.is_file():
        raise RegraftError(f"The checkpoint {path} does not exist. Check the path.")
    spec, weights = foreign.read_checkpoint(path, architecture)
    return replace(spec, origin=name), lambda _: weights, True
