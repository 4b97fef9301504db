"""The checks of flags and paths that need no torch, whose import takes seconds. The command line makes them first."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from regraft.core.cluster import placement
from regraft.core.declaring import Settings
from regraft.core.errors import RegraftError, look_up
from regraft.core.files import new_file
from regraft.core.model_config import read_config
from regraft.core.recipes import pinned_settings
from regraft.core.run_folder import check_claimable
from regraft.core.settings import TrainSettings
from regraft.data.sources import existing_path
from regraft.networks.augment.presets import preset_named
from regraft.tasks.registry import TASKS


def check_inputs(
    *paths: str | None, model: str | None = None, task: str | None = None, device: str | None = None
) -> None:
    """Stop if a path or a model's folder is missing, or if there is no such task or kind of device."""
    if task is not None:
        look_up("task", task, TASKS)
    if device is not None and not re.fullmatch(r"auto|(cpu|cuda|mps)(:\d+)?", device):
        raise RegraftError(f"This machine has no device '{device}'. Set --device to auto, cpu, cuda, cuda:1 or mps.")
    if model is not None:
        read_config(Path(model).expanduser())
    for path in paths:
        if path is not None:
            existing_path(path)


def lone_path(paths: Iterable[str]) -> str | None:
    """Return the path if there is only one. Among several, a missing image keeps its row."""
    first, *others = paths
    return None if others else first


def check_settings(command: str, kind: type[Settings], recipe: str | None, flags: Mapping[str, Any]) -> None:
    """Stop if a setting is wrong, or names an augmentation that there is not."""
    settings = kind.from_layers(pinned_settings(command, kind, recipe, flags))
    if isinstance(settings, TrainSettings):
        preset_named(settings.augment)


def check_new_file(out: str | None, suffixes: Collection[str], overwrite: bool) -> None:
    if out is not None:
        new_file(out, suffixes, overwrite)


def check_out(out: str, resume: bool = False, overwrite: bool = False) -> None:
    """Stop if a run may not be written there. Several processes would take each other for rivals, and check later."""
    if placement().world_size == 1:
        check_claimable(out, resume, overwrite)
