"""Telling segmentation masks from the photos that they lie beside."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from regraft.base.text import canonical
from regraft.data.depth import DepthScale
from regraft.data.image_set import Skipped
from regraft.data.reader import UnreadableError, read_image
from regraft.data.split_names import words_of

_FOLDER_WORDS = {"mask", "masks", "gt", "seg", "segmentation", "segmentations", "labels", "annotations", "trimaps"}
_SUFFIX = re.compile(r"(.+?)[ _.-]+(mask|gt|seg|segmentation|label|ground[ _-]?truth)([ _-]?\d+)?", re.IGNORECASE)
_PREFIX = re.compile(r"(?:mask|gt|seg)[ _.-]+(.+)", re.IGNORECASE)
_SAMPLE = 5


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
            skipped.append(Skipped(canonical(str(suspect)), "a folder of masks, not of photos"))
    for paths in by_folder.values():
        for path in _named_after_a_photo([path for path in paths if path not in masks]):
            masks.add(path)
            skipped.append(Skipped(canonical(path), "the mask of another image"))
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
