"""A run's checkpoints. Two are kept while it trains, so that damage to the newest loses little."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from regraft.core.errors import RegraftError
from regraft.core.files import atomic, check_format
from regraft.core.progress import warn

FORMAT = 1


def save_checkpoint(folder: Path, state: dict[str, Any], keep: int = 2) -> None:
    """Write a checkpoint, and delete all but the newest `keep`."""
    path = folder / f"step-{state['step']:09d}.pt"
    with atomic(path) as partial, partial.open("wb") as file:
        try:
            torch.save({"format": FORMAT, **state}, file)
        except RuntimeError as error:  # torch turns whatever stopped its writing into this
            raise error.__context__ or error from None
    earlier = sorted(other for other in folder.glob("step-*.pt") if other < path)
    for old in earlier[: max(0, len(earlier) - keep + 1)]:
        old.unlink()


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    """Return the newest undamaged checkpoint, or None if the run has not written any."""
    paths = sorted(folder.glob("step-*.pt"), reverse=True)
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError):
            warn(f"{path} is damaged, so it is skipped.")
            continue
        check_format(state.get("format"), FORMAT, path)
        return state
    if paths:
        raise RegraftError(f"Every checkpoint in {folder} is damaged. Restore one, or start again with --overwrite.")
    return None
