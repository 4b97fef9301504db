"""Listing and walking folders, without what operating systems, editors and regraft itself leave in them."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.core.files import read_text
from regraft.core.text import canonical, natural_order
from regraft.data.images.reader import is_image
from regraft.data.split_names import SPLITS, split_in, split_named, splits_among

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}
_LITTER |= {"lost+found", "system volume information", "node_modules"}
_HIDDEN = (".", "~$")  # the second starts the names of Excel's lock files
_OUTPUT_RECORDS = ("run.json", "config.json", "study.json")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return what a folder holds, in natural order."""
    try:
        with os.scandir(folder) as listing:
            found = [entry for entry in listing if not _is_ignored(entry)]
    except OSError as error:
        raise RegraftError(f"Cannot list {folder}: {error.strerror}. Check its path and permissions.") from error
    return sorted(found, key=lambda entry: natural_order(canonical(entry.name)))


def subfolders(folder: Path) -> list[Path]:
    """Return the folders directly inside a folder, without links that lead back up."""
    found = [entry for entry in entries(folder) if is_folder(entry)]
    real = folder.resolve()
    return [Path(e.path) for e in found if not (e.is_symlink() and real.is_relative_to(os.path.realpath(e.path)))]


def files_in(folder: str | Path) -> list[str]:
    """Return the paths of the files directly inside a folder."""
    return [entry.path for entry in entries(folder) if _is_file(entry)]


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether the entry is a folder, or a link to one."""
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # a link may point at itself


def walk(folder: str | Path) -> Iterator[str]:
    """Yield every file below a folder. Links are followed, but never into a folder that was seen or lies above."""
    real = Path(folder).resolve()
    seen = {str(own) for own in (real, *real.parents)}
    seen.update(os.path.realpath(own) for own in Path(os.path.abspath(folder)).parents)  # it may be a link itself
    listings = [(str(real), iter(entries(folder)))]
    while listings:
        parent, listing = listings[-1]
        entry = next(listing, None)
        if entry is None:
            listings.pop()
        elif is_folder(entry):
            inner = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(parent, entry.name)
            # Far down, a path gets too long to be listed. That must not stop work on the data beside it.
            if inner not in seen and (len(listings) <= limits.FOLDER_DEPTH.most or os.access(entry.path, os.R_OK)):
                seen.add(inner)
                listings.append((inner, iter(entries(entry.path))))
        elif _is_file(entry):
            yield entry.path


def holds_images(folder: Path) -> bool:
    """Return whether there is an image anywhere below the folder."""
    return any(map(is_image, walk(folder)))


def child_folders(folder: Path) -> list[Path]:
    """Return the subfolders, if it can be listed. Unlike `subfolders`, this is quick among a million files."""
    try:
        with os.scandir(folder) as listing:
            return sorted(Path(entry.path) for entry in listing if is_folder(entry) and not _is_ignored(entry))
    except OSError:
        return []


def names_in(folder: Path) -> list[str]:
    """Return the names in a folder that are not hidden, in any order, or nothing if it cannot be listed."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(_HIDDEN)]
    except OSError:
        return []


def child_folder(folder: Path, name: str) -> Path | None:
    """Return the subfolder of that name, in lower case, with a capital or in upper case."""
    spellings = (folder / spelling for spelling in (name, name.capitalize(), name.upper()))
    return next((path for path in spellings if os.path.isdir(path)), None)


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split. If the training images are class folders under `root` itself, return nothing."""
    named = named_splits(root)
    has_others = len(subfolders(root)) > len(named)
    return named if not has_others or ("train" in named and len(named) > 1) else {}


def named_splits(root: Path) -> dict[str, Path]:
    """Return the folders under `root` that have the name of a split, whatever lies beside them."""
    folders = subfolders(root)
    splits = splits_among(folder.name for folder in folders)
    candidates = {folder: split_in(folder.name) for folder in folders if split_in(folder.name)}
    training = [folder for folder, split in candidates.items() if split == "train"]
    if len(training) == 1:  # other affixes are told from classes such as "test_tube" by having the same subfolders
        classes = {folder.name for folder in subfolders(training[0])}
        enough = 1 if len(classes) == 1 and split_named(training[0].name) else 2  # a set of defects has only train/good
        for folder, split in candidates.items():
            if split and split != "train" and len(classes & {own.name for own in subfolders(folder)}) >= enough:
                splits |= {training[0].name: "train", folder.name: split}
    named = {split: root / name for name, split in splits.items()}
    if len(named) < len(splits):
        raise RegraftError(
            f"{root} has two folders for one split among {some(splits)}. "
            f"Merge them, or name one, such as {root / next(iter(splits))}."
        )
    return {split: named[split] for split in SPLITS if split in named}


def _is_file(entry: os.DirEntry[str]) -> bool:
    """Return whether the entry is a regular file, or a link that does not lead to a folder. A pipe would hang."""
    return not is_folder(entry) and (entry.is_file(follow_symlinks=False) or entry.is_symlink())


def _is_ignored(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(_HIDDEN) or entry.name.casefold() in _LITTER:
        return True
    if not is_folder(entry):
        return False
    is_virtual_environment = os.path.isfile(os.path.join(entry.path, "pyvenv.cfg"))
    return is_virtual_environment or any(_is_output_record(os.path.join(entry.path, name)) for name in _OUTPUT_RECORDS)


def _is_output_record(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        record = json.loads(read_text(Path(path), limits.CONFIG_BYTES, "JSON"))
    except (RegraftError, ValueError, RecursionError):
        return False
    return isinstance(record, dict) and isinstance(record.get("format"), int)
