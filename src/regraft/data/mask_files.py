"""Telling masks from the photos that they lie beside, and finding the masks of each photo."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regraft.core.text import canonical
from regraft.data.folders import child_folders, files_in, walk
from regraft.data.image_set import NORMAL_NAMES, ImageSet, Skipped
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import FileItem
from regraft.data.images.reader import UnreadableError, is_image, read_image
from regraft.data.split_names import IMAGE_FOLDERS, split_in, split_named, words_of

_FOLDER_WORDS = {"mask", "masks", "gt", "seg", "segmentation", "segmentations", "labels", "annotations", "trimaps"}
_WORD = r"(?:mask|gt|seg|segmentation|label|ground[ _-]?truth)"
_MASK_NAME = re.compile(rf"(.+?)(?:[ _.-]+|(?<=\d)){_WORD}(?:[ _-]?\d+)?|{_WORD}(?:[ _.-]+|(?=\d))(.+)", re.IGNORECASE)
_PHOTO_WORD = re.compile(r"^(image|img|photo)[ _.-]*(?=.)|[ _.-]+(image|img|photo)$")
_SAMPLE = 5
MASK_FOLDER = "a folder of masks, not of photos"
MASK_FILE = "the mask of another image"


class Masks(NamedTuple):
    of_images: list[list[str]]  # an image may have a mask for each of its defects
    unmatched: list[str]  # those of no image, or of one of several


def without_masks(root: Path, images: Sequence[str]) -> tuple[list[str], list[Skipped]]:
    """Return the photos among the image files under `root`, and an entry for each mask or folder of masks."""
    by_folder = defaultdict(list)
    for path in images:
        by_folder[os.path.dirname(path)].append(path)
    suspects: defaultdict[Path | None, list[str]] = defaultdict(list)
    for folder, paths in by_folder.items():
        suspects[_folder_named_like_masks(root, Path(folder))] += paths
    photos = suspects[None]

    masks, skipped = set(), []
    for suspect, paths in suspects.items():
        if suspect and photos and holds_masks(suspect, paths, photos):
            masks.update(paths)
            skipped.append(Skipped(canonical(str(suspect)), MASK_FOLDER))
    for paths in by_folder.values():
        for path in _named_after_a_photo([path for path in paths if path not in masks]):
            masks.add(path)
            skipped.append(Skipped(canonical(path), MASK_FILE))
    return [path for path in images if path not in masks], skipped


def is_named_like_masks(name: str) -> bool:
    """Return whether a folder of this name may hold masks."""
    words = words_of(name)
    return bool(_FOLDER_WORDS.intersection(words)) or "groundtruth" in "".join(words) or words in (["label"], ["ann"])


def holds_masks(folder: Path, files: Sequence[str], photos: Sequence[str]) -> bool:
    """Return whether the files are masks. The name is rarely enough: `mask` and `no_mask` are well-known classes."""
    if "".join(words_of(folder.name)) == "groundtruth":
        return True
    beside = [own for own in child_folders(folder.parent) if own.name.casefold() in IMAGE_FOLDERS]
    if beside and set(map(photo_name, photos)).issuperset(map(mask_name, _sample(files))):
        return True
    return all(map(_looks_like_mask, _sample(files))) and not all(map(_looks_like_mask, _sample(photos)))


def masks_of(images: ImageSet) -> Masks:
    """Return the masks of each image of a set, and the masks near it that belong to no photo.

    A mask has its photo's name, perhaps with a word such as `_mask`, or lies in a folder with that name. It is matched
    among all the photos near it, as other splits and classes often use the same names.
    """
    paths = [os.path.abspath(item.path) if isinstance(item, FileItem) else "" for item in images.items]
    own = set(filter(None, paths))
    photos, masks = _files_near(images, set(map(os.path.dirname, own)))
    masks -= own
    by_name = defaultdict(list)
    for photo in photos - masks:
        by_name[photo_name(photo)].append(photo)
    class_names = {Path(photo).parent.name for photo in photos - masks}
    matched, unmatched = defaultdict[str, list[str]](list), list[str]()
    for mask in sorted(masks):
        folder = Path(mask).parent.name
        candidates = (folder not in class_names and by_name.get(photo_name(f"{folder}.png"))) or []
        ranks = {photo: (*_likelihood(mask, photo), photo in own) for photo in candidates or by_name[mask_name(mask)]}
        best = [photo for photo, rank in ranks.items() if rank == max(ranks.values())]
        (matched[best[0]] if len(best) == 1 else unmatched).append(mask)
    return Masks([matched.get(path, []) for path in paths], unmatched)


def _files_near(images: ImageSet, folders: Set[str]) -> tuple[set[str], set[str]]:
    """Return the image files in a set's folders and beside the folders of masks near it, and the masks among them."""
    origin = top = Path(os.path.abspath(images.origin))
    for _ in range(2):  # as from images/test
        is_split = split_named(top.name) or (split_in(top.name) and os.path.isdir(top.parent / "train"))
        top = top.parent if is_split or top.name.casefold() in IMAGE_FOLDERS else top
    above = {own for folder in map(Path, folders) for own in (folder, *folder.parents) if own.is_relative_to(top)}
    above.update(Path(os.path.abspath(place)).parent for place in images.masks)
    listings = {Path(folder): files_in(folder) for folder in folders if os.path.isdir(folder)}
    for root in above:
        inner = child_folders(root)
        if any(is_named_like_masks(folder.name) for folder in inner):
            if not root.is_relative_to(origin):  # what else lies up there may be anything
                inner = [
                    own
                    for own in inner
                    if is_named_like_masks(own.name) or split_in(own.name) or origin.is_relative_to(own)
                ]
            listings[root] = [*listings.get(root, ()), *(file for folder in inner for file in walk(folder))]
    every, masks = set(), set[str]()
    for root, listing in listings.items():
        files = list(filter(is_image, listing))
        every.update(files)
        masks.update(set(files).difference(without_masks(root, files)[0]))
    return every, masks


def _likelihood(mask: str, photo: str) -> tuple[int, bool, bool]:
    """Return a rank: by the folder names that the two share, and then for a defect, and for a test image."""
    folders = [name.casefold() for name in Path(photo).parent.parts]
    shared = len({name.casefold() for name in Path(mask).parent.parts}.intersection(folders))
    return shared, folders[-1] not in NORMAL_NAMES, "test" in map(split_in, folders[-2:])


def _folder_named_like_masks(root: Path, folder: Path) -> Path | None:
    names = folder.relative_to(root).parts
    return next((root.joinpath(*names[: i + 1]) for i, name in enumerate(names) if is_named_like_masks(name)), None)


def _named_after_a_photo(paths: Sequence[str]) -> list[str]:
    """Return the files of one folder that are named as `X_mask.png` is, beside an `X.jpg`."""
    suspects = [path for path in paths if is_mask_name(path)]
    photos = set(map(photo_name, set(paths).difference(suspects))) if suspects else set()
    return [path for path in suspects if mask_name(path) in photos]


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def photo_name(path: str) -> str:
    """Return the part of a photo's name that its mask shares: `image20.jpg` and `mask20.png` share `20`."""
    return _PHOTO_WORD.sub("", canonical(_stem(path)).casefold())


def is_mask_name(path: str) -> bool:
    return bool(_MASK_NAME.fullmatch(_stem(path)))


def mask_name(path: str) -> str:
    match = _MASK_NAME.fullmatch(_stem(path))
    return photo_name(f"{match[1] or match[2]}.png" if match else path)


def _sample(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: max(1, len(paths) // _SAMPLE)]


def _looks_like_mask(path: str) -> bool:
    """Return whether the image is a few flat colours, with black or white among them."""
    try:
        side = min(256, max(read_image(path, 8, DepthScale()).size))  # enlarging would blur the edges
        pixels = read_image(path, side, DepthScale(), keep_aspect=True).pixels.reshape(-1, 3)
    except UnreadableError:
        return False
    shares = np.bincount((pixels // 16) @ np.array([256, 16, 1]), minlength=4096) / len(pixels)
    return bool(np.sort(shares)[-8:].sum() > 0.9 and (shares[0] > 0.01 or shares[-1] > 0.8))
