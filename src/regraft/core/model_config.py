"""Reading the config of a model or an encoder. This needs no torch, so a wrong path is refused at once."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from regraft.core.errors import RegraftError
from regraft.core.files import check_format, read_versioned
from regraft.core.folders import current_file
from regraft.core.migration import MODEL_FORMAT, migrated_model
from regraft.core.run_folder import CONFIG, RUN, WEIGHTS

METADATA_KEY = "regraft"  # under which the file of weights holds its own config


def read_config(path: Path) -> dict[str, Any]:
    """Return the config, in the newest format, of a folder or of a file that regraft wrote."""
    try:
        return migrated_model(_of_file(path) if path.is_file() else _of_folder(path))
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise RegraftError(f"The config of {path} is damaged ({error!r}). Restore it from a copy.") from None


def holds_config(file: Path) -> bool:
    """Return whether a file is a whole model or encoder, rather than another project's checkpoint."""
    try:
        return METADATA_KEY in _metadata(file)
    except RegraftError:
        return False


def _of_folder(folder: Path) -> dict[str, Any]:
    if (path := current_file(folder, CONFIG)).is_file():
        return read_versioned(path, MODEL_FORMAT)
    if holds_config(path := current_file(folder, WEIGHTS)):
        return _of_file(path)
    if (folder / RUN).is_file():
        raise RegraftError(f"The run in {folder} has not finished. Repeat its command with --resume.")
    problem = f"has no {CONFIG}" if folder.is_dir() else "is not a folder or a file"
    raise RegraftError(f"{folder} {problem}. Name a folder that `regraft fit` or `regraft pretrain` wrote.")


def _of_file(file: Path) -> dict[str, Any]:
    if text := _metadata(file).get(METADATA_KEY):
        config = json.loads(text)
        check_format(config["format"], MODEL_FORMAT, file)
        return config
    if file.name == WEIGHTS and file.with_name(CONFIG).is_file():
        return _of_folder(file.parent)
    raise RegraftError(
        f"{file} holds only weights. If an earlier regraft wrote it, put it in a folder with its {CONFIG}, and name "
        "that folder. In Python, regraft.load(folder).save(new_folder) then gives a file that stands alone."
    )


def _metadata(file: Path) -> dict[str, str]:
    try:
        with safe_open(file, "numpy") as opened:
            return opened.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise RegraftError(
            f"{file} is damaged, or is no model ({str(error)[:200]}). Name a model's folder or its {WEIGHTS}, or copy "
            "it again."
        ) from None
