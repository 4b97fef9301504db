"""Opening whatever `--encoder` names, and the folder that `pretrain` writes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from regraft.base.errors import RegraftError
from regraft.base.settings import EncoderSettings, PretrainSettings
from regraft.models.config import read_config
from regraft.models.folder import CONFIG, damage_named, read_weights, write_folder
from regraft.networks import foreign
from regraft.networks.architectures import is_architecture
from regraft.networks.encoder import Encoder, EncoderSpec
from regraft.networks.published import published_spec, published_weights
from regraft.networks.weights import SkippingInitialisation, load_weights
from regraft.objectives.objective import Pretraining
from regraft.objectives.softmax import Softmax
from regraft.objectives.table import OBJECTIVES
from regraft.runtime.processes import one_a_machine_first
from regraft.runtime.seeds import seeded
from regraft.train.run_folder import SNAPSHOTS

_SMALL_IMAGES = 64  # up to here, a ResNet's usual stem would leave its last stages a cell or two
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
    if os.path.isfile(path) or name.endswith(foreign.SUFFIXES):
        return _checkpoint(name, path, None)
    if not os.path.isdir(path) or (is_architecture(name) and not (path / CONFIG).exists()):
        return published_spec(name), published_weights, False

    config = read_config(path)
    with damage_named(path):
        holder, prefix = config, ""
        if "branches" in config:  # a model, whose encoder may have been fine-tuned
            holder, prefix = config["branches"][0], "branches.0."
        elif "tiling" in config:
            holder, prefix = config["branch"], "branch.branch."
        spec, weights = EncoderSpec.from_json(holder["encoder"]), read_weights(path, f"{prefix}encoder.net.")
    if not weights:
        raise RegraftError(f"{path} holds no encoder's weights. Name a folder that `regraft pretrain` wrote.")
    return replace(spec, origin=name), lambda _: weights, True


def _checkpoint(name: str, path: Path, architecture: str | None) -> tuple[EncoderSpec, Weights, bool]:
    if not path.is_file():
        raise RegraftError(f"The checkpoint {path} does not exist. Check the path.")
    spec, weights = foreign.read_checkpoint(path, architecture)
    return replace(spec, origin=name), lambda _: weights, True


def save_encoder(
    folder: Path, objective: Pretraining, settings: PretrainSettings, classes: tuple[str, ...], epoch: int
) -> None:
    """Write an encoder's folder. A classifier and its projector are kept too, as semantic overlap needs them."""
    kept = ("encoder.", "projector.", "classifier.") if isinstance(objective, Softmax) else ("encoder.",)
    config = {
        "encoder": asdict(objective.encoder.spec),
        "pretraining": {"epoch": epoch, "classes": classes, "settings": asdict(settings)},
    }
    write_folder(folder, "encoder", config, {k: v for k, v in objective.state_dict().items() if k.startswith(kept)})


def snapshot_folder(run: Path, epoch: int) -> Path:
    return run / SNAPSHOTS / f"epoch-{epoch:04d}"


def snapshots_of(name: str) -> list[Path]:
    """Return the folders of the encoders that a run saved while it trained, oldest first."""
    configs = Path(name).expanduser().glob(f"{SNAPSHOTS}/epoch-*/{CONFIG}") if os.path.isdir(name) else ()
    return sorted((config.parent for config in configs), key=lambda folder: (len(folder.name), folder.name))


def newest_encoder(name: str) -> str:
    """Return the name itself, or for a run that has not finished, its last snapshot."""
    snapshots = snapshots_of(name)
    return str(snapshots[-1]) if snapshots and not (Path(name).expanduser() / CONFIG).exists() else name


def pretraining_of(name: str) -> dict[str, Any] | None:
    """Return the record of how an encoder was pretrained, or None if regraft did not pretrain it."""
    folder = Path(name).expanduser()
    return read_config(folder).get("pretraining") if os.path.isfile(folder / CONFIG) else None


def pretraining_classifier(name: str, encoder: Encoder) -> Softmax | None:
    """Return the projector and classifier that an encoder was pretrained with, if it had any."""
    record = pretraining_of(name)
    if record is None:
        return None
    folder = Path(name).expanduser()
    with damage_named(folder):
        settings = PretrainSettings.from_layers(record["settings"])
        kind = OBJECTIVES[settings.objective]
        if not issubclass(kind, Softmax):
            return None
        with seeded(0):  # its first weights must not draw on the caller's generator
            objective = kind(encoder, settings, len(record["classes"]), 0)
        objective.projector.load_state_dict(read_weights(folder, "projector."))
        objective.classifier.load_state_dict(read_weights(folder, "classifier."))
    return objective.eval()
