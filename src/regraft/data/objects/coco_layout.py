"""Finding annotated objects and their images: COCO files as the usual tools export them, and YOLO's layouts."""

import json
import mmap
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.progress import say
from regraft.core.text import canonical
from regraft.data.folders import subfolders
from regraft.data.image_set import Skipped
from regraft.data.objects.yolo_layout import (
    YAML_SUFFIXES,
    YoloSplit,
    child_folder,
    child_folders,
    unclear_splits,
    yolo_splits,
)
from regraft.data.split_names import split_in

_BESIDE_IMAGES = "_annotations.coco.json"
_COCO_KEYS = {"images", "annotations", "categories"}
_PEEKED_BYTES = 4_000_000
_MOST_FILES = 50  # more JSON files in one folder are notes on single images
_MOST_WRAPPERS = 4
_DOCUMENT_SUFFIXES = (".txt", ".md", ".pdf", ".zip", ".db", ".ini", "")
_SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class CocoFile:
    """Where one split's annotations and images are."""

    path: Path  # for YOLO, the file that names the classes, or else the folder of the labels
    images: Path  # the folder that its file names start from
    yolo: YoloSplit | None = None
    shares_images: bool = field(default=False, compare=False)  # another split's images lie in the same folder
    unused: tuple[Skipped, ...] = field(default=(), compare=False)  # what was passed over on the way to it


def coco_files(data: Any, labels: Any = None) -> dict[str, CocoFile]:
    """Return the COCO or YOLO annotations of each split, or nothing if the data is of another kind."""
    if not isinstance(data, str | os.PathLike) or not os.fspath(data):
        return {}
    root = Path(data).expanduser()
    if not os.path.exists(root):
        return {}
    if labels is not None:
        return _with_labels(root, Path(labels).expanduser()) if isinstance(labels, str | os.PathLike) else {}
    if not root.is_dir():
        if root.suffix.lower() in YAML_SUFFIXES:
            return _named_in_yaml(root)
        return {"train": CocoFile(root, _images_of(root))} if _is_coco(root) else {}
    for _ in range(_MOST_WRAPPERS):
        files = _coco_in(root) or _yolo_in(root)
        inner = None if files else _wrapped_folder(root)
        if inner is None:
            return files
        root = inner
    return {}


def coco_for_scoring(files: Mapping[str, CocoFile]) -> CocoFile:
    """Return the split to score: test, else validation, else the first. One without objects comes last."""
    names = [name for name in ("test", "validation") if name in files] or list(files)
    name = names[0]
    if len(names) > 1:
        name = next((name for name in names if files[name].yolo or _has_objects(files[name].path)), name)
    if len(files) > 1:
        say(f"Scoring the {name} split.")
    return files[name]


def _with_labels(root: Path, labels: Path) -> dict[str, CocoFile]:
    if labels.suffix.lower() in YAML_SUFFIXES:
        files = _named_in_yaml(labels)
        own = [file for file in files.values() if file.images.resolve() == root.resolve()]
        return {"train": own[0]} if len(own) == 1 and root.resolve() != labels.parent.resolve() else files
    if os.path.isdir(labels) and root.is_dir():
        return _yolo_in(root) or _yolo_in(root, labels)
    return {"train": CocoFile(labels, root)} if _is_coco(labels) else {}


def _named_in_yaml(path: Path) -> dict[str, CocoFile]:
    files = _yolo_in(path) if path.is_file() else {}
    if not files:
        raise RegraftError(
            f"{path} leads to no images with YOLO labels. Put it beside the folders `images` and `labels`, "
            "or correct its lines `path`, `train` and `val`."
        )
    return files


def _yolo_in(root: Path, labels: Path | None = None) -> dict[str, CocoFile]:
    splits, unused = yolo_splits(root, labels)
    files = {}
    for name, split in splits.items():
        images = split.sources[0] if split.sources[0].is_dir() else split.root
        path = split.names_file or next(iter(split.label_folders()), split.sources[0])
        files[name] = CocoFile(path=path, images=images, yolo=split)
    sources = [source for split in splits.values() for source in split.sources]
    if splits and all(source.is_dir() for source in sources):  # a list may lead into any folder
        label_folders = [folder for split in splits.values() for folder in split.label_folders()]
        known = [*sources, *label_folders, *(Path(skip.file) for skip in unused)]
        unused += _unused_folders(root.parent if root.is_file() else root, known)
    return _in_order(files, unused)


def _coco_in(root: Path) -> dict[str, CocoFile]:
    found = _annotation_files(root)
    if not found:
        for folder in child_folders(root):
            if split_in(folder.name) or os.path.isfile(folder / _BESIDE_IMAGES):
                found += _annotation_files(folder)
    if not any(_has_coco_name(path) or _has_objects(path) for path in found):
        return {}
    chosen = [path for path in found if _has_coco_name(path)] or found
    splits = [_split_of(path, root) for path in chosen]
    if len(chosen) == 1:
        splits = [splits[0] if splits[0] in _SPLITS else "train"]
    if None in splits or len(set(splits)) < len(splits):
        raise unclear_splits(chosen)
    files = {str(split): CocoFile(path, _images_of(path)) for split, path in zip(splits, chosen, strict=True)}
    files.pop("unlabelled", None)
    image_folders = [file.images for file in files.values()]
    files = {name: replace(file, shares_images=image_folders.count(file.images) > 1) for name, file in files.items()}
    unused = [Skipped(canonical(str(path)), "other annotations are used") for path in found if path not in chosen]
    return _in_order(files, [*unused, *_unused_folders(root, [*found, *image_folders])])


def _in_order(files: dict[str, CocoFile], unused: Sequence[Skipped]) -> dict[str, CocoFile]:
    """Return the splits with train first. The first one reports what was passed over."""
    names = [name for name in _SPLITS if name in files]
    return {name: replace(files[name], unused=tuple(unused) if name == names[0] else ()) for name in names}


def _unused_folders(root: Path, used: Sequence[Path]) -> list[Skipped]:
    """Return the folders in `root` and in its `images` that neither hold nor lie in any of the used paths."""
    images = child_folder(root, "images")
    real = [path.resolve() for path in used]
    return [
        Skipped(canonical(str(folder)), "no annotations refer to it")
        for folder in subfolders(root) + (subfolders(images) if images else [])
        if not any(path.is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(path) for path in real)
    ]


def _annotation_files(folder: Path) -> list[Path]:
    """Return the COCO files in a folder and in its `annotations`."""
    if os.path.isfile(folder / _BESIDE_IMAGES):
        return [folder / _BESIDE_IMAGES]
    found = []
    for parent in filter(None, (folder, child_folder(folder, "annotations"))):
        paths = sorted(path for path in parent.glob("[!.]*.[jJ][sS][oO][nN]") if path.is_file())
        may_be_coco = len(paths) <= _MOST_FILES
        found += [path for path in paths if _has_coco_name(path) or (may_be_coco and _mentions_images(path))]
    return found


def _has_coco_name(path: Path) -> bool:
    return path.name == _BESIDE_IMAGES or path.name.startswith("instances_")


def _mentions_images(path: Path) -> bool:
    """Return whether a JSON file that nobody named is COCO: it lists image files, or objects in them."""
    return _is_coco(path) and _contains(path, rb'"(file_name|image_id)"\s*:') and _contains(path, rb'"categories"')


def _has_objects(path: Path) -> bool:
    return _contains(path, rb'"(bbox|segmentation)"\s*:')


def _contains(path: Path, pattern: bytes) -> bool:
    try:
        if path.stat().st_size > limits.COCO_BYTES.most:  # reading it will name the limit
            return True
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return re.search(pattern, content) is not None
    except (OSError, ValueError):
        return False


def _is_coco(path: Path) -> bool:
    """Return whether a file is meant as COCO. A damaged one counts, so that reading it can say what is wrong."""
    if path.suffix.lower() != ".json":
        return False
    try:
        if path.stat().st_size > limits.COCO_BYTES.most:
            return True
        with path.open("rb") as file:
            start = file.read(_PEEKED_BYTES).decode("utf-8-sig", "replace").lstrip()
    except OSError:
        return True
    if start.startswith("["):
        return False
    try:
        content, _ = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):  # damaged, or longer than the part that was read
        return not re.search(r'"(labels|samples|items)"\s*:\s*[\[{]', start[:100_000])
    # Datumaro's files have `categories` too, beside their `items`.
    return isinstance(content, dict) and not _COCO_KEYS.isdisjoint(content) and "items" not in content


def _split_of(path: Path, root: Path) -> str | None:
    """Return the split that the file's folder is named after, or else the one in the file's own name."""
    first, *below = path.relative_to(root).parts
    return (split_in(first) if below else None) or split_in(path.stem)


def _images_of(path: Path) -> Path:
    """Return the folder in which the tools that write such a file put its images."""
    if path.name == _BESIDE_IMAGES:
        return path.parent
    folder = Path(os.path.abspath(path.parent)) if path.parent.name in ("", "..") else path.parent
    root = folder.parent if folder.name.casefold() == "annotations" else path.parent
    general = [own for own in (child_folder(root, "images"), child_folder(root, "data")) if own]
    subset = path.stem.removeprefix("instances_")
    split = split_in(path.stem)
    for parent in (root, *general):
        if os.path.isdir(parent / subset) and parent / subset != folder:
            return parent / subset
    for parent in (root, *general) if split else ():
        named_alike = [own for own in child_folders(parent) if split_in(own.name) == split]
        if len(named_alike) == 1:
            return named_alike[0]
    return general[0] if general else root


def _wrapped_folder(root: Path) -> Path | None:
    """Return the one folder in `root`, if nothing but documents lies beside it, as after unpacking an archive."""
    if any(path.suffix.lower() not in _DOCUMENT_SUFFIXES and path.is_file() for path in root.glob("[!.]*")):
        return None
    folders = subfolders(root)
    return folders[0] if len(folders) == 1 else None
