"""Which images make each split, where the annotations do not say: by `data.yaml`, by lists, or by folders' names."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted, some
from regraft.core.files import read_text
from regraft.core.text import canonical
from regraft.data.folders import child_folder, child_folders, names_in, walk
from regraft.data.image_set import Skipped
from regraft.data.mask_files import without_masks
from regraft.data.objects.image_paths import images_among
from regraft.data.objects.stated import contains
from regraft.data.objects.yolo import read_settings
from regraft.data.split_names import IMAGE_FOLDERS, split_in, split_named, words_of
from regraft.data.tables.matching import FileFinder

Sources = dict[str, list[Path]]  # for each split: folders of images, or text files that list images

_LABEL_WORDS = {"labels", "label", "annotations", "annotation", "ann", "anns", "annots", "xml", "xmls", "json", "jsons"}
_NAMES_AN_IMAGE = rb"(?i)\A[^\r\n]*\.(jpe?g|png|bmp|tiff?|webp)[ \t]*(\r|\n|\Z)"


def is_label_folder(folder: Path) -> bool:
    """Return whether a folder is called as `labels` and `train_annotations` are, and `labels_old` is not."""
    words = [word for word in words_of(folder.name) if not split_named(word)]
    return (
        len(words) == 1 and words[0] in _LABEL_WORDS and not (folder.name[-1].isdigit() and not split_in(folder.name))
    )


def images_folder(root: Path) -> Path | None:
    return next((folder for folder in child_folders(root) if folder.name.casefold() in IMAGE_FOLDERS), None)


def found_sources(root: Path) -> Sources:
    """Return the images of each split, going by the names of folders and lists."""
    images = images_folder(root)
    sources: Sources = {}
    for parent in filter(None, (images, root)):
        for folder in child_folders(parent):
            if (split := split_in(folder.name)) and not is_label_folder(folder):
                sources.setdefault(split, []).append(images_folder(folder) or folder)
        if sources:  # loose images beside `test` are the training split
            return {"train": [parent]} | sources if images_among(names_in(parent))[1:] else sources
    voc_lists = child_folder(root / "ImageSets", "main") or root / "ImageSets"
    lists = [path for path in sorted(root.glob("*.txt")) if split_named(path.stem) and contains(path, _NAMES_AN_IMAGE)]
    for path in lists or sorted(voc_lists.glob("*.txt")):
        is_superfluous = path.stem == "trainval" and path.with_stem("train").exists()
        if (split := split_named(path.stem)) and contains(path, rb"\w") and not is_superfluous:
            sources.setdefault(split, []).append(path)
    return sources if len(sources) > 1 else {"train": [images or root]}


def stated_sources(settings_file: Path, found: Sources) -> tuple[Sources, list[Skipped]]:
    """Return the folders and lists that a `data.yaml` gives for each split, and those that are not there.

    Where none of a split's is there, the folder that was `found` under the split's name stands in.
    """
    settings, folder = read_settings(settings_file), settings_file.parent
    stated_root = _located(str(settings.get("path") or "."), [folder])
    bases = [stated_root, folder] if stated_root else [folder]
    if stated_root and not stated_root.resolve().is_relative_to(folder.resolve()):
        bases.reverse()  # a copy of a data set still states where the original lies
    sources: Sources = {}
    missing = []
    for key, value in settings.items():
        split = split_named(str(key))
        stated: Any = value if isinstance(value, list) else [value]
        if not split or value in ("", "null", "~"):
            continue
        for text in stated:
            if path := _located(str(text), bases):
                sources.setdefault(split, []).append(images_folder(path) or path)
            else:
                missing.append(Skipped(canonical(str(settings_file)), f"its {key}, {quoted(text)}, is missing"))
        if split not in sources and len(found.get(split, ())) == 1:
            sources[split] = found[split]
    return sources, missing


def images_in(source: Path, root: Path) -> list[str]:
    """Return the photos in a folder, or the path of each image in a list, whether or not it exists."""
    if source.is_dir():
        return without_masks(source, images_among(walk(source)))[0]
    folder = images_folder(root) or root
    finder, paths = FileFinder(folder, images_among(walk(folder))), []
    for line in filter(None, map(str.strip, read_text(source, limits.TABLE_BYTES, "text").splitlines())):
        files = finder.find(line, [source.parent, root]).files
        if len(files) > 1:
            raise RegraftError(f"{quoted(line)} in {source} could be any of {some(files)}. Write its whole path.")
        paths.append(files[0] if files else str(folder / line))
    return paths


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
