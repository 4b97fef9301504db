"""The two files that make a folder a model or an encoder: `config.json` and `model.safetensors`."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike, write_bytes, write_json
from regraft.core.folders import content_names, current_file, written_together
from regraft.core.model_config import FORMAT, read_config
from regraft.core.run_folder import CONFIG, WEIGHTS

_CHECKSUM = "weights_sha256"


def write_folder(folder: Path, kind: str, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """Write both files as one step: after a crash, the folder holds the old pair or the new one."""
    content = save({name: tensor.cpu().contiguous() for name, tensor in weights.items()})
    stored = {"format": FORMAT, "kind": kind, **config, _CHECKSUM: hashlib.sha256(content).hexdigest()}
    with written_together(folder) as staging:
        write_bytes(staging / WEIGHTS, content)
        write_json(staging / CONFIG, stored)


def checksum_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def folder_for_model(folder: PathLike, overwrite: bool) -> Path:
    """Return the path to save a model at, once it is known to be empty or, with `overwrite`, to hold a model."""
    folder = Path(folder).expanduser()
    may_replace = overwrite and _holds_model(folder)
    if content_names(folder) and not may_replace:
        raise RegraftError(f"{folder} is not empty. Choose another folder; overwrite=True replaces only a model.")
    return folder


def _holds_model(folder: Path) -> bool:
    if not current_file(folder, CONFIG).is_file():
        return False
    config = read_config(folder)
    return "preprocessing" in config and config.get("kind") not in (None, "encoder")


def read_weights(folder: Path, prefix: str = "") -> dict[str, Tensor]:
    """Return the weights whose names start with `prefix`, without it. Call this inside `damage_named`."""
    # Read rather than mapped, because Windows cannot replace a file while it is mapped.
    content = current_file(folder, WEIGHTS).read_bytes()
    checksum = read_config(folder).get(_CHECKSUM)
    if checksum is not None and hashlib.sha256(content).hexdigest() != checksum:
        raise SafetensorError("its checksum differs")
    stored = load(content)
    if checksum is None and any(tensor.isnan().any() for tensor in stored.values()):  # from the first release
        raise SafetensorError("some of its values are not numbers")
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}


@contextmanager
def damage_named(folder: Path) -> Iterator[None]:
    """Turn whatever goes wrong in rebuilding a network from its folder into a plain message."""
    try:
        yield
    except RegraftError as error:
        raise RegraftError(f"{folder}: {error}") from None
    except (OSError, SafetensorError, RuntimeError) as error:
        raise RegraftError(
            f"{folder / WEIGHTS} is missing, damaged or does not match {CONFIG} ({str(error)[:200]}). "
            "Copy the whole folder again."
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise RegraftError(f"{folder / CONFIG} is damaged ({error!r}). Restore it from a copy.") from None
