"""A folder for each class, perhaps inside a wrapper folder; and loose images, which have no label."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.core.extras import has_extra
from regraft.core.text import canonical
from regraft.data.folders import entries, files_in, holds_images, is_folder, subfolders, walk
from regraft.data.frames import as_frames
from regraft.data.image_set import ImageSet, Skipped, Splits, with_leftovers
from regraft.data.images.clips import is_clip
from regraft.data.images.items import ClipItem, FileItem
from regraft.data.images.reader import is_image
from regraft.data.layouts.request import Request
from regraft.data.mask_files import MASK_FOLDER, holds_masks, is_named_like_masks, without_masks
from regraft.data.split_names import IMAGE_FOLDERS, is_fold, split_named

NOT_AN_IMAGE = "not an image"
_CLIP_AMONG_PHOTOS = "a clip among photos; to use its frames, name it or a folder of clips alone"
_NOT_CLASS_NAMES = {*IMAGE_FOLDERS, "data", "files"}
_FILES_TO_JUDGE_BY = 200


def read_one_image(request: Request) -> Splits | None:
    """Return a file that is no table as one unlabelled image, or a clip as its frames."""
    path = request.path
    if path.is_dir():
        return None
    if is_clip(str(path)):
        return {"train": replace(as_frames(ImageSet.of(path, [ClipItem(str(path))], [None])), layout="one clip")}
    if not is_image(str(path)):
        raise RegraftError(f"{path} is not an image, a table or a Parquet file. If it is an archive, unpack it.")
    return {"train": replace(ImageSet.of(path, [FileItem(str(path))], [None]), layout="one image")}


def read_wrapper(request: Request) -> Splits | None:
    """Return what lies in a lone folder, as unpacking an archive leaves it, unless that folder is one class."""
    folders = [folder for folder in subfolders(request.path) if holds_images(folder) or _holds_parquet(folder)]
    masks = mask_folders(folders)
    folders = [folder for folder in folders if folder not in masks]
    if len(folders) != 1 or folders[0].name in request.known_classes:
        return None
    limits.FOLDER_DEPTH.check(request.depth + 1, request.path)
    inside = request.read_inside(folders[0])
    is_whole_data = list(inside) != ["train"] or len(inside["train"].classes) > 1 or inside["train"].unclear
    if not is_whole_data:
        return None
    others = [folder for folder in subfolders(request.path) if folder not in (*folders, *masks)]
    return with_files_beside(inside, files_in(request.path), others, masks)


def read_classes(request: Request, leave_out: Collection[Path] = ()) -> Splits:
    """Return the images under the folder, each labelled with its top folder. Those beside the folders have no label."""
    root = request.path
    items, skipped = items_under(root, leave_out)
    files = [item.path for item in items]
    start = len(os.path.join(root, ""))
    places = [path[start:].split(os.sep)[:-1] for path in files]
    names = [folders[0] if folders else None for folders in places]
    classes = set(filter(None, names))
    if len(classes) == 1 and _is_no_class(classes.pop(), request):
        names = [None] * len(files)
    images = as_frames(ImageSet.of(root, items, names, skipped))
    layout = "class folders" if images.classes else "images without labels"
    return {"train": replace(images, layout=layout, unclear=_unclear_structure(root, places))}


def items_under(
    root: Path, leave_out: Collection[Path] = (), clips_too: bool = False
) -> tuple[list[FileItem | ClipItem], list[Skipped]]:
    """Return the photos under a folder, and what else it holds. A broken link counts as a photo.

    Clips count where there is no photo, or with `clips_too`. The moving part of a phone's photo never does.
    """
    images: list[str] = []
    clips: list[str] = []
    skipped = []
    folders = set(map(str, subfolders(root)))
    for entry in entries(root):
        if leave_out and Path(entry.path) in leave_out:
            continue
        count_before = len(images) + len(clips)
        paths = walk(entry.path) if str(Path(entry.path)) in folders else []
        for path in paths if is_folder(entry) else [entry.path]:
            if is_clip(path):
                clips.append(path)
            elif os.path.exists(path) and not (os.path.isfile(path) and is_image(path)):
                skipped.append(Skipped(canonical(path), NOT_AN_IMAGE))
            else:
                images.append(path)
                limits.IMAGES.check(len(images), root)
                limits.FOLDER_DEPTH.check(path.count(os.sep) - entry.path.count(os.sep), entry.path)
        if is_folder(entry) and len(images) + len(clips) == count_before:
            skipped.append(Skipped(canonical(entry.path), "a folder without images"))
    photos, masks = without_masks(root, images)
    stems = {os.path.splitext(photo)[0] for photo in photos} if clips else set()
    items: list[FileItem | ClipItem] = [FileItem(photo) for photo in photos]
    for clip in clips:
        if not photos or (clips_too and has_extra("video") and os.path.splitext(clip)[0] not in stems):
            items.append(ClipItem(clip))
        else:
            skipped.append(Skipped(canonical(clip), _CLIP_AMONG_PHOTOS))
    return items, masks + skipped


def mask_folders(folders: Sequence[Path]) -> list[Path]:
    """Return those of some folders, which lie side by side, that hold the masks of the photos in the others."""
    suspects = {folder: _some_images(folder) for folder in folders if is_named_like_masks(folder.name)}
    photos = [path for folder in folders if suspects and folder not in suspects for path in _some_images(folder)]
    return [folder for folder, files in suspects.items() if files and photos and holds_masks(folder, files, photos)]


def _some_images(folder: Path) -> list[str]:
    return list(filter(is_image, islice(walk(folder), _FILES_TO_JUDGE_BY)))


def with_files_beside(
    splits: Splits, files: Iterable[str], folders: Iterable[Path], masks: Iterable[Path] = ()
) -> Splits:
    """Return the splits with an account of the files, folders without images and masks beside the data."""
    skipped = [Skipped(canonical(str(folder)), MASK_FOLDER) for folder in masks]
    unused = [canonical(str(folder)) for folder in folders]
    for file in files:
        if is_image(file):
            skipped.append(Skipped(canonical(file), "lies outside the folders of the data"))
        else:
            unused.append(canonical(str(Path(file))))
    return with_leftovers(splits, skipped, unused)


def _holds_parquet(folder: Path) -> bool:
    return any(file.lower().endswith(".parquet") for file in walk(folder))


def _is_no_class(name: str, request: Request) -> bool:
    """Return whether a lone folder only holds the images, as `images` and the inner one of `test/test` do."""
    if name.casefold() in _NOT_CLASS_NAMES:
        return True
    return name not in request.known_classes and bool(split_named(name))


def _unclear_structure(root: Path, places: Sequence[list[str]]) -> str:
    """Return why the top folders may not be classes, or "". `places` are the folders that lead to each image."""
    distinct, level = set(map(tuple, filter(None, places))), 1
    while len(below := {folders[level : level + 1] for folders in distinct}) == 1 and below != {()}:
        level += 1  # past a folder that each holds alone, such as `images`
    inner: dict[str, set[str]] = {}
    for folders in places:
        if folders:
            inner.setdefault(folders[0], set()).update(folders[level : level + 1])
    if len(inner) < 2:
        return ""
    first = root / next(iter(inner))
    if all(map(is_fold, inner)):
        return f"{root} holds the folds {some(inner)}, which are not classes. Name one, such as {first}."
    shared = set.intersection(*inner.values())
    if len(shared) < 2 or len(shared) < len(set.union(*inner.values())) / 2:
        return ""
    if _are_numbered(shared) and not _are_numbered(inner):  # batches or years, inside classes that have real names
        return ""
    return (
        f"Each of {some(inner)} in {root} holds the folders {some(sorted(shared))}, so it is unclear which are the "
        f"classes. If the inner folders are, name one outer folder, such as {first}, or call the outer ones train "
        "and test. If the outer folders are, move the images up into them."
    )


def _are_numbered(names: Iterable[str]) -> bool:
    """Return whether the names differ only in their numbers."""
    return len({re.sub(r"\d+", "", name) for name in names}) == 1
