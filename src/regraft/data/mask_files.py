"""Telling segmentation masks from the photos that they lie beside, and finding the mask of each photo."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from regraft.core.text import canonical
from regraft.data.folders import subfolders, walk
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import UnreadableError, is_image, read_image
from regraft.data.split_names import split_in, words_of

_FOLDER_WORDS = {"mask", "masks", "gt", "seg", "segmentation", "segmentations", "labels", "annotations", "trimaps"}
_SUFFIX = re.compile(r"(.+?)[ _.-]+(mask|gt|seg|segmentation|label|ground[ _-]?truth)([ _-]?\d+)?", re.IGNORECASE)
_PREFIX = re.compile(r"(?:mask|gt|seg)[ _.-]+(.+)", re.IGNORECASE)
_SAMPLE = 5
MASK_FOLDER = "a folder of masks, not of photos"
_MASK_FILE = "the mask of another image"


def without_masks(root: Path, images: Sequence[str]) -> tuple[list[str], list[Skipped]]:
    """Return the photos among the image files under `root`, and an entry for each mask or folder of masks."""
    by_folder = defaultdict(list)
    for path in images:
        by_folder[os.path.dirname(path)].append(path)
    suspects: defaultdict[Path, list[str]] = defaultdict(list)
    photos = []
    for folder, paths in by_folder.items():
        suspect = _folder_named_like_masks(root, Path(folder))
        if suspect:
            suspects[suspect] += paths
        else:
            photos += paths

    masks, skipped = set(), []
    for suspect, paths in suspects.items():
        if photos and holds_masks(suspect, paths, photos):
            masks.update(paths)
            skipped.append(Skipped(canonical(str(suspect)), MASK_FOLDER))
    for paths in by_folder.values():
        for path in _named_after_a_photo([path for path in paths if path not in masks]):
            masks.add(path)
            skipped.append(Skipped(canonical(path), _MASK_FILE))
    return [path for path in images if path not in masks], skipped


def is_named_like_masks(name: str) -> bool:
    """Return whether a folder of this name may hold masks."""
    return bool(_FOLDER_WORDS.intersection(words_of(name))) or "groundtruth" in "".join(words_of(name))


def holds_masks(folder: Path, files: Sequence[str], photos: Sequence[str]) -> bool:
    """Return whether the files are masks. The name is rarely enough: `mask` and `no_mask` are well-known classes."""
    name = "".join(words_of(folder.name))
    if name == "groundtruth":
        return True
    if all(map(_looks_like_mask, _sample(files))) and not all(map(_looks_like_mask, _sample(photos))):
        return True
    photo_names = {_stem(path) for path in photos}
    beside_images = any(os.path.basename(os.path.dirname(path)).casefold() == "images" for path in _sample(photos))
    return name == "masks" and beside_images and all(_stem(path) in photo_names for path in _sample(files))


def using_masks(images: ImageSet) -> ImageSet:
    """Return the set with its masks no longer counted as skipped."""
    masks = [skip for skip in images.skipped if skip.reason in (MASK_FOLDER, _MASK_FILE)]
    others = tuple(skip for skip in images.skipped if skip.reason not in (MASK_FOLDER, _MASK_FILE))
    return replace(images, skipped=others, masks=(*images.masks, *(skip.file for skip in masks)))


def masks_of(images: ImageSet) -> list[str | None]:
    """Return the path of each image's mask, or None if it has none or several fit it equally well.

    A mask is named as its image is, perhaps with a word such as `_mask`. It lies among the set's own, or in a folder
    of masks beside the split. Of several with that name, the one that shares most folder names with the image wins.
    """
    origin = Path(images.origin)
    places = set(map(Path, images.masks))
    if os.path.isdir(origin) and split_in(origin.absolute().name):
        places.update(each for each in subfolders(origin.absolute().parent) if is_named_like_masks(each.name))
    by_stem = defaultdict(set)
    for place in places:
        for path in filter(is_image, walk(place) if place.is_dir() else [str(place)]):
            match = _SUFFIX.fullmatch(_stem(path)) or _PREFIX.fullmatch(_stem(path))
            by_stem[canonical(match[1] if match else _stem(path))].add(os.path.abspath(path))
    return [_nearest(os.path.abspath(item.name), by_stem.get(_stem(item.name), set())) for item in images.items]


def _nearest(image: str, masks: set[str]) -> str | None:
    folders = set(Path(image).parent.parts)
    shared = {mask: len(folders.intersection(Path(mask).parent.parts)) for mask in masks - {image}}
    nearest = [mask for mask, count in shared.items() if count == max(shared.values())]
    return nearest[0] if len(nearest) == 1 else None


def _folder_named_like_masks(root: Path, folder: Path) -> Path | None:
    above = root
    for name in folder.relative_to(root).parts:
        above /= name
        if is_named_like_masks(name):
            return above
    return None


def _named_after_a_photo(paths: Sequence[str]) -> list[str]:
    """Return the files of one folder that are named as `X_mask.png` is, beside an `X.jpg`."""
    stems = [_stem(path) for path in paths]
    known = set(stems)
    masks = []
    for path, stem in zip(paths, stems, strict=True):
        match = _SUFFIX.fullmatch(stem) or _PREFIX.fullmatch(stem)
        if match and match[1] in known:
            masks.append(path)
    return masks


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _sample(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: max(1, len(paths) // _SAMPLE)]


def _looks_like_mask(path: str) -> bool:
    """Return whether the image is a few flat colours, with black among them unless it is all white."""
    try:
        side = min(256, max(read_image(path, 8, DepthScale()).size))  # enlarging would blur the edges
        pixels = read_image(path, side, DepthScale(), keep_aspect=True).pixels.reshape(-1, 3)
    except UnreadableError:
        return False
    shares = np.bincount((pixels // 16) @ np.array([256, 16, 1]), minlength=4096) / len(pixels)
    return bool(np.sort(shares)[-8:].sum() > 0.9 and (shares[0] > 0.01 or shares[-1] > 0.99))
