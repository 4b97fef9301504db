"""Finding annotations that are one file for a whole split, COCO's or a table of boxes, and the folder of its images."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from regraft.core.errors import RegraftError, some
from regraft.core.text import canonical
from regraft.data.folders import child_folder, child_folders, names_in
from regraft.data.image_set import Skipped
from regraft.data.objects import coco
from regraft.data.objects.box_tables import is_box_table, read_box_tables
from regraft.data.objects.stated import StatedSplits, with_skipped
from regraft.data.split_names import split_in, splits_among
from regraft.data.tables.columns import Columns
from regraft.data.tables.table_files import read_table_file

_MOST_FILES = 50  # more files of one kind in a folder are notes on single images


class SplitFile(NamedTuple):
    """Where one split's annotations and images are."""

    path: Path
    images: Path  # the folder that its file names start from
    passed_over: Sequence[Path] = ()  # other annotations that were found with it


def coco_files(root: Path) -> dict[str, SplitFile]:
    """Return the COCO file of each split in a folder."""
    found = [path for path in _candidates(root, ".json") if coco.has_coco_name(path) or coco.lists_images(path)]
    chosen = list(filter(coco.has_coco_name, found)) or (found if any(map(coco.has_objects, found)) else [])
    return _by_split(root, chosen, [path for path in found if path not in chosen])


def table_files(root: Path) -> dict[str, SplitFile]:
    """Return the table of boxes of each split in a folder. A contest's sample of a submission is none."""
    paths = _candidates(root, ".csv", ".tsv", ".xlsx", ".jsonl")
    return _by_split(root, [path for path in paths if "submission" not in path.name.casefold() and is_box_table(path)])


def named_file(path: Path, images: Path | None = None) -> dict[str, SplitFile]:
    """Return a file that the user has named as the training split, if it holds objects."""
    return {"train": SplitFile(path, images or _images_of(path))} if coco.is_coco(path) or is_box_table(path) else {}


def read_files(files: Mapping[str, SplitFile], columns: Columns) -> StatedSplits:
    """Return what the files state. A lone file may hold several splits, by a column or by its images' folders."""
    splits: StatedSplits = {}
    for name, (path, images, _) in files.items():
        if path.suffix.lower() == ".json":
            inside = {"train": coco.read_coco(path, images)}
        else:
            inside = read_box_tables(read_table_file(path, columns), images, columns)
        if list(inside) == ["train"]:
            inside = _by_folders(inside) if len(files) == 1 and name == "train" else {name: inside["train"]}
        if splits.keys() & inside.keys():
            raise unclear_splits([file.path for file in files.values()])
        splits |= inside
    others = next(iter(files.values())).passed_over
    return with_skipped(splits, [Skipped(canonical(str(path)), "other annotations are used") for path in others])


def unclear_splits(paths: Sequence[Path]) -> RegraftError:
    """Return the error for annotations that do not make one split each, such as folds."""
    return RegraftError(
        f"It is unclear which split each of {some(paths)} is. Name the one to use, "
        "or keep one each for train, val and test."
    )


def _candidates(root: Path, *suffixes: str) -> list[Path]:
    """Return the files that may annotate a split: in a folder or its `annotations`, or in the folder of a split."""
    inner = [own for own in child_folders(root) if split_in(own.name) or os.path.isfile(own / coco.BESIDE_IMAGES)]
    found: list[Path] = []
    for folder in (root, *inner):
        for parent in filter(None, (folder, child_folder(folder, "annotations"))):
            names = [name for name in names_in(parent) if name.lower().endswith(suffixes)]
            paths = sorted(parent / name for name in names)
            found += paths if len(paths) <= _MOST_FILES else filter(coco.has_coco_name, paths)
    return [path for path in found if path.is_file()]


def _by_split(root: Path, paths: Sequence[Path], passed_over: Sequence[Path] = ()) -> dict[str, SplitFile]:
    """A file's split is the one that its folder is named after, or else the one in its own name."""
    splits = [split_in(path.relative_to(root).parent.as_posix()) or split_in(path.stem) for path in paths]
    if len(paths) == 1 and splits[0] in (None, "unlabelled"):
        splits = ["train"]
    if None in splits or len(set(splits)) < len(splits):
        raise unclear_splits(paths)
    pairs = zip(map(str, splits), paths, strict=True)
    return {split: SplitFile(path, _images_of(path), passed_over) for split, path in pairs if split != "unlabelled"}


def _by_folders(splits: StatedSplits) -> StatedSplits:
    """Return the images by split if they lie in folders such as train and test, so that no test image is learnt."""
    whole = splits["train"]
    parents = [Path(image.path).absolute().parent for image in whole.images]
    top = os.path.commonpath(parents) if parents else ""
    folders = ["".join(parent.relative_to(top).parts[:1]) for parent in parents]
    named = splits_among(set(folders))
    if "train" not in named.values() or len(named) < len(set(folders)):
        return splits
    images = defaultdict(list)
    for folder, image in zip(folders, whole.images, strict=True):
        images[named[folder]].append(image)
    return {
        name: whole._replace(images=own, skipped=whole.skipped if name == "train" else ())
        for name, own in images.items()
    }


def _images_of(path: Path) -> Path:
    """Return the folder in which the tools that write such a file put its images."""
    if path.name == coco.BESIDE_IMAGES:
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
