"""Reading a model's or an encoder's config.json. This needs no torch, so a wrong path is refused at once."""

from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError
from regraft.core.files import read_versioned
from regraft.core.folders import current_file
from regraft.core.run_folder import CONFIG, RUN

FORMAT = 3


def read_config(folder: Path) -> dict[str, Any]:
    path = current_file(folder, CONFIG)
    if path.is_file():
        return read_versioned(path, FORMAT)
    if (folder / RUN).is_file():
        raise RegraftError(f"The run in {folder} has not finished. Repeat its command with --resume.")
    problem = f"has no {CONFIG}" if folder.is_dir() else "is not a folder"
    raise RegraftError(f"{folder} {problem}. Name a folder that `regraft fit` or `regraft pretrain` wrote.")
