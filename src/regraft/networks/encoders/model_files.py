"""Storing a model or an encoder. `model.safetensors` is all of it, and `config.json` repeats its config as text."""

import hashlib
import json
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
from regraft.core.migration import MODEL_FORMAT
from regraft.core.model_config import METADATA_KEY, read_config
from regraft.core.run_folder import CONFIG, WEIGHTS
from regraft.networks.encoders.published import is_well_known


def write_folder(folder: Path, kind: str, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """Write both files as one step: after a crash, the folder holds the old pair or the new one."""
    tensors = {name: weights[name].cpu().contiguous() for name in sorted(weights)}
    stored = {"format": MODEL_FORMAT, "kind": kind, **without_paths(config)}
    stored["tensors_sha256"] = checksum_of(tensors.values())
    with written_together(folder) as staging:
        write_bytes(staging / WEIGHTS, save(tensors, {METADATA_KEY: json.dumps(stored)}))
        write_json(staging / CONFIG, stored)


def with_float16_matrices(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the weights, with each matrix whose name starts with `prefix` in float16 if that loses nothing."""
    stored = dict(weights)
    for name, tensor in weights.items():
        is_matrix = name.startswith(prefix) and tensor.ndim > 1
        if is_matrix and torch.equal((half := tensor.half()).float(), tensor):
            stored[name] = half
    return stored


def without_paths(config: Any) -> Any:
    """Return a config that names none of the user's files, as people pass models on. The run's report names them."""
    if isinstance(config, list | tuple):
        return list(map(without_paths, config))
    if not isinstance(config, Mapping):
        return config
    kept = {key: without_paths(value) for key, value in config.items()}
    if isinstance(kept.get("skipped"), list):
        kept["skipped"] = []
    for key in ("origin", "encoder"):
        if isinstance(name := kept.get(key), str) and not is_well_known(name):
            kept[key] = kept.get("architecture")
    return kept


def checksum_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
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


def read_weights(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Return the weights whose names start with `prefix`, without it. Call this inside `damage_named`."""
    # Read rather than mapped, because Windows cannot replace a file while it is mapped.
    content, config = (path if path.is_file() else current_file(path, WEIGHTS)).read_bytes(), read_config(path)
    stored = dict(sorted(load(content).items()))
    damage = "its checksum differs"
    if "tensors_sha256" in config:
        is_intact = checksum_of(stored.values()) == config["tensors_sha256"]
    elif "weights_sha256" in config:  # of the whole file, which a file cannot hold of itself
        is_intact = hashlib.sha256(content).hexdigest() == config["weights_sha256"]
    else:
        is_intact, damage = not any(each.isnan().any() for each in stored.values()), "some weights are not numbers"
    if not is_intact:
        raise SafetensorError(damage)
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}


@contextmanager
def damage_named(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in rebuilding a network from its folder or file into a plain message."""
    weights, config = (path, path) if path.is_file() else (path / WEIGHTS, path / CONFIG)
    try:
        yield
    except RegraftError as error:
        raise RegraftError(f"{path}: {error}") from None
    except (OSError, SafetensorError, RuntimeError) as error:
        raise RegraftError(
            f"{weights} is missing, damaged or does not match its config ({str(error)[:200]}). Copy {path} again."
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise RegraftError(f"{config} is damaged ({error!r}). Restore it from a copy.") from None
