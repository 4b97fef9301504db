"""Images in folders: walking them, and reading class and split names off them."""

import os
from collections.abc import Iterator
from pathlib import Path

from regraft.base import limits
from regraft.base.errors import RegraftError, some
from regraft.base.text import canonical, natural_order
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.items import FileItem
from regraft.data.reader import is_image
from regraft.data.tables import ONE_HOT_TABLE

SPLIT_NAMES = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "unlabelled": "unlabelled",
    "unlabeled": "unlabelled",
}
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, in natural order, less what operating systems and editors leave behind."""
    try:
        with os.scandir(folder) as listing:
            found = [e for e in listing if not e.name.startswith(".") and e.name.casefold() not in _LITTER]
    except OSError as error:
        raise RegraftError(f"Cannot list {folder}: {error.strerror}. Check its path and permissions.") from error
    return sorted(found, key=lambda entry: natural_order(canonical(entry.name)))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if _is_folder(entry)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # a link may point at itself


def walk(folder: str | Path, seen: set[str] | None = None, depth: int = 0) -> Iterator[str]:
    """Every file below a folder. Links are followed, but never into a folder that was seen or lies above."""
    limits.FOLDER_DEPTH.check(depth, folder)
    real = Path(folder).resolve()
    seen = set() if seen is None else seen
    if str(real) in seen:
        return
    seen.update(map(str, (real, *real.parents)) if depth == 0 else [str(real)])
    for entry in entries(folder):
        if _is_folder(entry):
            yield from walk(entry.path, seen, depth + 1)
        elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
            yield entry.path


def read_class_folders(root: Path, labelled: bool = True) -> ImageSet:
    """The top folder is the class. Images beside those folders have no label."""
    items: list[FileItem] = []
    names, skipped = [], []
    above = {str(folder) for folder in (root.resolve(), *root.resolve().parents)}
    for entry in entries(root):
        is_class, before = _is_folder(entry), len(items)
        for path in walk(entry.path, set(above)) if is_class else [entry.path]:
            if os.path.basename(path) == ONE_HOT_TABLE:
                continue
            if os.path.exists(path) and not (os.path.isfile(path) and is_image(path)):
                skipped.append(Skipped(canonical(path), "not an image"))
                continue
            items.append(FileItem(path))
            names.append(entry.name if is_class and labelled else None)
            limits.IMAGES.check(len(items), root)
        if is_class and len(items) == before:
            skipped.append(Skipped(canonical(entry.path), "a folder without images"))
    return ImageSet.of(root, items, names, skipped)


def split_folders(root: Path) -> dict[str, Path]:
    """The folder of each split, or nothing if the folders under `root` are classes."""
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.casefold() in SPLIT_NAMES]
    splits = {SPLIT_NAMES[folder.name.casefold()]: folder for folder in named}
    others = [folder.name for folder in folders if folder not in named]
    if others and len(named) < 2:  # "train" may well be a class, beside "bus" and "car"
        return {}
    if others:
        raise RegraftError(
            f"{root} holds the splits {some(folder.name for folder in named)} beside {some(others)}, so it is unclear "
            f"what the classes are. Move those out, or name one split, such as {named[0]}."
        )
    if len(splits) < len(named):
        raise RegraftError(f"{root} has two folders for one split among {some(f.name for f in named)}. Merge them.")
    return splits
