"""The two files that make a folder a model or an encoder: `config.json` and `model.safetensors`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from regraft.base.errors import RegraftError
from regraft.base.files import PathLike, read_versioned, write_bytes, write_json
from regraft.train.run_folder import CONFIG, RUN, WEIGHTS

FORMAT = 1
_MODEL_KINDS = ("classifier", "detector")


def write_folder(folder: Path, kind: str, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """The config comes last: a folder that has one is complete."""
    write_bytes(folder / WEIGHTS, save({name: tensor.cpu().contiguous() for name, tensor in weights.items()}))
    write_json(folder / CONFIG, {"format": FORMAT, "kind": kind, **config})


def folder_for_model(folder: PathLike, overwrite: bool) -> Path:
    folder = Path(folder).expanduser()
    is_model = overwrite and (folder / CONFIG).is_file() and read_config(folder).get("kind") in _MODEL_KINDS
    if any(folder.glob("*")) and not is_model:
        raise RegraftError(f"{folder} is not empty. Choose another folder; overwrite=True replaces only a model.")
    return folder


def read_config(folder: Path) -> dict[str, Any]:
    if (folder / CONFIG).is_file():
        return read_versioned(folder / CONFIG, FORMAT)
    if (folder / RUN).is_file():
        raise RegraftError(f"The run in {folder} has not finished. Repeat its command with --resume.")
    problem = f"has no {CONFIG}" if folder.is_dir() else "is not a folder"
    raise RegraftError(f"{folder} {problem}. Name a folder that `regraft fit` or `regraft pretrain` wrote.")


def read_weights(folder: Path, prefix: str = "") -> dict[str, Tensor]:
    stored = load_file(folder / WEIGHTS)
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
