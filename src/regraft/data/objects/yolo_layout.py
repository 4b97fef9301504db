"""Finding the splits, images, label files and class names of data in YOLO's layouts.

Each image has a text file of the same name: under `labels/` where the image is under `images/`, or beside it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.core.files import read_text
from regraft.core.text import canonical
from regraft.data.folders import walk
from regraft.data.image_set import Skipped
from regraft.data.images.reader import IMAGE_SUFFIXES
from regraft.data.split_names import split_in, split_named

YAML_SUFFIXES = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
_OBJECT_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+]?[\d.]+([eE][-+]?\d+)?){4}")


@dataclass(frozen=True)
class YoloSplit:
    root: Path  # the data set's folder
    sources: tuple[Path, ...]  # folders of images, or text files that list images
    labels: Path | None = None  # the folder of the label files, if the user named one
    names_file: Path | None = None

    def images(self) -> Iterator[Path]:
        """Yield the path of each image, whether or not a listed one exists."""
        for source in self.sources:
            if source.is_dir():
                yield from (Path(file) for file in walk(source) if os.path.splitext(file)[1].lower() in IMAGE_SUFFIXES)
                continue
            bases = [source.parent, self.root, self.root / "images"]
            for line in read_text(source, limits.TABLE_BYTES, "text").splitlines():
                if line.strip():
                    yield _located(line.strip(), bases) or source.parent / line.strip()

    def label_file(self, image: Path) -> Path | None:
        """Return an image's label file, or None for an image without objects."""
        if self.labels:
            below = [image.relative_to(source) for source in self.sources if image.is_relative_to(source)]
            places = [self.labels / path for path in (*below, Path(image.name))]
        else:
            places = [folder / image.name for folder in (_labels_folder(image.parent), image.parent) if folder]
        return next(filter(os.path.isfile, (place.with_suffix(".txt") for place in places)), None)

    def label_folders(self) -> list[Path]:
        """Return the folders in which every label file should belong to an image of this split."""
        folders = [self.labels or _labels_folder(source) or source for source in self.sources if source.is_dir()]
        return [folder for folder in folders if os.path.isdir(folder)]

    def has_objects(self) -> bool:
        """Return whether any image has a label file that starts with an object."""
        if all(source.is_dir() for source in self.sources) and not self._may_have_label_files():
            return False
        for image in self.images():
            file = self.label_file(image)
            if file and os.access(file, os.R_OK):
                with file.open("rb") as text:
                    if _OBJECT_LINE.match(text.read(1000)):
                        return True
        return False

    def _may_have_label_files(self) -> bool:
        """A quick look, which spares walking through all the class folders of a classifier's data."""
        return any(folder not in self.sources or any(folder.glob("*.txt")) for folder in self.label_folders())


def yolo_splits(root: Path, labels: Path | None = None) -> tuple[dict[str, YoloSplit], list[Skipped]]:
    """Return the splits that have objects, and what is passed over. `root` is a folder or a `data.yaml`."""
    settings_file = root if root.is_file() else _settings_file_in(root)
    folder = root.parent if root.is_file() else root
    found = _found_sources(folder) if labels is None else {"train": [folder]}
    stated, skipped = _stated_sources(settings_file, found) if settings_file and labels is None else ({}, [])
    splits: dict[str, YoloSplit] = {}
    for name, sources in (stated or found).items():
        split = YoloSplit(root=folder, sources=tuple(sources), labels=labels)
        if any(split.sources == earlier.sources for earlier in splits.values()):
            skipped.append(Skipped(canonical(str(sources[0])), f"named again for {name}, which would flatter scores"))
        elif name != "unlabelled" and split.has_objects():
            splits[name] = split
        else:
            skipped += [Skipped(canonical(str(source)), "none of its images has a label") for source in sources]
    if not splits:
        return {}, []
    if not stated and any(len(sources) > 1 for sources in found.values()):
        raise unclear_splits([source for sources in found.values() for source in sources])
    for name in found:
        if stated and name not in stated:
            skipped += [Skipped(canonical(str(path)), f"not named in {settings_file}") for path in found[name]]
    names_file = settings_file or _names_file_near(next(iter(splits.values())))
    return {name: replace(split, names_file=names_file) for name, split in splits.items()}, skipped


def class_names(names_file: Path) -> dict[int, str]:
    """Return the name of each class number."""
    if names_file.suffix.lower() not in YAML_SUFFIXES:
        lines = read_text(names_file, limits.CONFIG_BYTES, "text").splitlines()
        return {number: line.strip() for number, line in enumerate(lines) if line.strip()}
    names = read_settings(names_file).get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(str(number).isdecimal() for number in names):
        raise RegraftError(f"{names_file} does not name the classes. Add a line such as: names: [cat, dog]")
    if any(type(name) not in (str, int) for name in names.values()):
        raise RegraftError(f"A class in {names_file} has a name such as yes, no or 1.5. Put each name in quotes.")
    return {int(number): str(name) for number, name in names.items()}


def read_settings(path: Path) -> dict[str, Any]:
    """Return what a `data.yaml` holds. Its `download` script, if it has one, is never run."""
    try:
        settings = yaml.safe_load(read_text(path, limits.CONFIG_BYTES, "YAML"))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RegraftError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Correct it.") from None
    return settings if isinstance(settings, dict) else {}


def unclear_splits(paths: Sequence[Path]) -> RegraftError:
    """Return the error for annotations that do not make one split each, such as folds."""
    return RegraftError(
        f"It is unclear which split each of {some(paths)} is. Name the one to use, "
        "or keep one each for train, val and test."
    )


def child_folders(folder: Path) -> list[Path]:
    """Return the subfolders that are not hidden. Unlike `folders.subfolders`, it is quick among a million files."""
    try:
        with os.scandir(folder) as listing:
            paths = [entry.path for entry in listing if not entry.name.startswith(".") and not entry.is_file()]
    except OSError:  # the readers of other layouts report it
        return []
    return sorted(Path(path) for path in paths if os.path.isdir(path))


def child_folder(folder: Path, name: str) -> Path | None:
    """Return the subfolder of that name, in lower case, with a capital or in upper case."""
    spellings = (folder / spelling for spelling in (name, name.capitalize(), name.upper()))
    return next((path for path in spellings if os.path.isdir(path)), None)


def _settings_file_in(folder: Path) -> Path | None:
    """Return the YAML file that names the classes, whatever it is called."""
    files = sorted(path for suffix in YAML_SUFFIXES for path in folder.glob(f"[!.]*{suffix}") if path.is_file())
    naming = [path for path in files if re.search(rb"(?m)(^|[{,]\s*)\W*names\W*:", _start_of(path))]
    return next((path for path in naming if path.stem.casefold() in ("data", "dataset")), next(iter(naming), None))


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limits.RECIPE_BYTES.most)
    except OSError:
        return b""


def _names_file_near(split: YoloSplit) -> Path | None:
    """Return the file of class names. If only one split was given, it may lie up to two folders above."""
    above = list(split.root.resolve().parents)[:2]
    for folder in (split.root, *split.label_folders(), *above):
        lists = (folder / name for name in NAME_LISTS if os.path.isfile(folder / name))
        found = _settings_file_in(folder) or next(lists, None)
        if found:
            return found
    return None


def _stated_sources(settings_file: Path, found: dict[str, list[Path]]) -> tuple[dict[str, list[Path]], list[Skipped]]:
    """Return the folders and lists that a `data.yaml` gives for each split, and those that are not there.

    Where none of a split's is there, the folder that was `found` under the split's name stands in.
    """
    settings, folder = read_settings(settings_file), settings_file.parent
    stated_root = _located(str(settings.get("path") or "."), [folder])
    bases = [stated_root, folder] if stated_root else [folder]
    if stated_root and not stated_root.resolve().is_relative_to(folder.resolve()):
        bases.reverse()  # a copy of a data set still states where the original lies
    sources: dict[str, list[Path]] = {}
    missing = []
    for split in ("train", "validation", "test"):
        stated: Any = next((value for key, value in settings.items() if split_named(str(key)) == split and value), [])
        for text in stated if isinstance(stated, list) else [stated]:
            path = _located(text, bases) if isinstance(text, str) else None
            if path is None:
                missing.append(Skipped(canonical(str(settings_file)), f"a place that it gives for {split} is missing"))
            else:
                sources.setdefault(split, []).append(child_folder(path, "images") or path)
        if stated and split not in sources and len(found.get(split, ())) == 1:
            sources[split] = found[split]
    return sources, missing


def _located(text: str, bases: Sequence[Path]) -> Path | None:
    """Return what a path stands for here. It may be another machine's, or start with Roboflow's needless `../`."""
    stated = PurePosixPath(text.replace("\\", "/"))
    parts = [part for part in stated.parts if part not in ("/", "..")]
    below = [base.joinpath(*parts) for base in bases if parts]
    as_stated = [base / stated for base in bases]
    shortened = [base.joinpath(*parts[start:]) for start in range(1, len(parts)) for base in bases]
    # A bare `images` is left of every split's path, so it stands for none of them.
    shortened = [path for path in shortened if path.name.casefold() != "images" or path.parent not in bases]
    return next((path for path in (*below, *as_stated, *shortened) if os.path.exists(path)), None)


def _found_sources(root: Path) -> dict[str, list[Path]]:
    """Return the images of each split, going by the names of folders and lists."""
    images = child_folder(root, "images")
    sources: dict[str, list[Path]] = {}
    for folder in _split_folders(root):
        sources.setdefault(str(split_in(folder.name)), []).append(child_folder(folder, "images") or folder)
    if sources:
        return sources
    for path in sorted(root.glob("*.txt")):
        split = split_named(path.stem)
        if split and _lists_images(path):
            sources.setdefault(split, []).append(path)
    if len(sources) > 1:
        return sources
    if images:
        return {"train": [images]}
    has_images = any(path.suffix.lower() in IMAGE_SUFFIXES for path in root.glob("[!.]*"))
    return {"train": [root]} if has_images else {}


def _split_folders(root: Path) -> list[Path]:
    """Return the folders that are named after a split: those under `images/`, or else those under `root`."""
    for parent in (child_folder(root, "images"), root):
        folders = [folder for folder in child_folders(parent) if split_in(folder.name)] if parent else []
        if folders:
            return folders
    return []


def _lists_images(path: Path) -> bool:
    first_line = _start_of(path).decode("utf-8-sig", "replace").strip().partition("\n")[0]
    return os.path.splitext(first_line.strip())[1].lower() in IMAGE_SUFFIXES


def _labels_folder(folder: Path) -> Path | None:
    """Return the folder's path with its last `images` changed to `labels`, if there is such a folder."""
    folder = Path(os.path.abspath(folder))
    for images in (folder, *folder.parents):
        if images.name.casefold() in ("images", "jpegimages"):
            labels = child_folder(images.parent, "labels")
            return labels / folder.relative_to(images) if labels else None
    return None
