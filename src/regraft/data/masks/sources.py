"""Finding the masks of some photos: as image files, as outlines to fill, or in memory."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from regraft.core.errors import RegraftError, some
from regraft.core.progress import progress
from regraft.core.text import canonical, natural_order
from regraft.core.threads import core_count, map_ahead
from regraft.data.folders import child_folders, names_in, walk
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.images.files import UnreadableError
from regraft.data.images.items import FileItem
from regraft.data.images.reader import IMAGE_SUFFIXES, is_image
from regraft.data.layouts import has_only_masks
from regraft.data.mask_files import is_mask_name, is_named_like_masks, mask_name, photo_name, without_masks
from regraft.data.masks.codes import Mask, filled_outlines, open_mask
from regraft.data.masks.legends import LEGEND_FILES, Legend, legend_in
from regraft.data.masks.mask_set import MaskSet
from regraft.data.masks.meanings import BACKGROUND
from regraft.data.names import known_spellings
from regraft.data.objects.image_lists import found_sources, images_in
from regraft.data.objects.sources import holds_objects, open_objects
from regraft.data.sources import existing_path, open_images
from regraft.data.split_names import IMAGE_FOLDERS, SPLITS, split_in, split_named, splits_among
from regraft.data.tables.columns import Columns

_DEEPEST, _WIDEST, _MOST_NAMES = 3, 12, 200  # of the folders and names that are looked at for a first sign of masks
_OF_OBJECTS = (".json", ".txt", ".xml")
_OF_SINGLE_OBJECTS = "SegmentationObject"  # Pascal VOC's and CVAT's masks of instances, beside those of classes
_TILE = re.compile(r"(.+?)[ _-](?:(?:tile|patch)(?:[ _-]?\d+)+|[xr]\d+[ _-]?[yc]\d+)", re.IGNORECASE)
_Found = dict[str, tuple[ImageSet, list[Mask], Legend | None]]  # by split


def holds_masks(data: Any, labels: Any = None) -> bool:
    """Return whether the data has masks that are images, whatever other labels it has."""
    if labels is not None and not _is_path(labels):
        first = labels[0] if isinstance(labels, list | tuple | np.ndarray) and len(labels) else None
        return isinstance(first, Image.Image) or getattr(first, "ndim", getattr(labels, "ndim", 0) - 1) >= 2
    if not (_is_path(data) and (root := Path(data).expanduser()).is_dir()):
        return False
    if labels is not None:
        return (folder := Path(labels).expanduser()).is_dir() and _is_of_images(folder) and not folder.samefile(root)
    return _shows_masks(root)


def calls_for_segmentation(data: Any, labels: Any = None) -> bool:
    """Return whether masks are the data's only labels. Those of a set of defects lie beside its class folders."""
    if not holds_masks(data, labels) or (labels is None and holds_objects(data)):
        return False
    if labels is not None:
        return True
    root = Path(data).expanduser()
    tables = [folder / "_classes.csv" for folder in (root, *child_folders(root)[:_WIDEST])]
    is_roboflows = any(path.is_file() and b"Pixel Value" in path.read_bytes()[:20] for path in tables)
    return is_roboflows or has_only_masks(root)


def open_masks(data: Any, labels: Any, columns: Columns) -> dict[str, MaskSet]:
    """Return the images of each split with their masks. Training images without one make the split `unlabelled`."""
    if not holds_masks(data, labels):
        found = _of_outlines(data, labels, columns)
    elif labels is None or _is_path(labels):
        found = _in_folders(existing_path(data), labels and existing_path(labels))
    else:
        images = replace(open_images(data), layout="images with masks")
        if len(labels) != len(images):
            raise RegraftError(f"There are {len(images):,} images and {len(labels):,} masks. Pass one for each image.")
        found = {"train": (*_opened(images, list(labels)), None)}
    splits: dict[str, MaskSet] = {}
    for name in filter(found.__contains__, SPLITS):
        (images, masks, legend), train = found[name], splits.get("train")
        splits[name] = MaskSet.of(
            images, masks, legend or (train.legend if train else None), train.classes if train else ()
        )
    return splits


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_of_images(folder: Path) -> bool:
    """Return whether a folder holds images, rather than a file of objects for each image."""
    files = [Path(file.casefold()) for file in islice(walk(folder), _MOST_NAMES)]
    suffixes = [file.suffix for file in files if file.name not in LEGEND_FILES]
    return sum(map(IMAGE_SUFFIXES.__contains__, suffixes)) > 2 * sum(map(_OF_OBJECTS.__contains__, suffixes))


def _shows_masks(folder: Path, depth: int = 0) -> bool:
    """Return whether some names look like those of masks. It is quick, as every fit asks it."""
    if any(
        is_mask_name(name) for name in names_in(folder)[:_MOST_NAMES] if Path(name).suffix.lower() in IMAGE_SUFFIXES
    ):
        return True
    inner = child_folders(folder)
    if any(is_named_like_masks(own.name) and _is_of_images(own) for own in inner):
        return True
    return depth < _DEEPEST and any(_shows_masks(own, depth + 1) for own in inner[:_WIDEST])


def _of_outlines(data: Any, labels: Any, columns: Columns) -> _Found:
    splits = open_objects(data, labels, columns)
    found: _Found = {}
    for name, own in splits.items():
        present = {each.label for scene in own.scenes for each in scene.annotations}
        if present and not own.has_masks:
            raise RegraftError(f"{own.images.origin} holds boxes, and no outlines to fill. Leave --task out.")
        background = known_spellings([BACKGROUND], present).get(BACKGROUND, BACKGROUND)
        numbers = {each: n for n, each in enumerate([background, *sorted(present - {background}, key=natural_order)])}
        pairs = zip(own.scenes, own.images.items, strict=True)
        masks = [filled_outlines(scene, numbers, item.name) for scene, item in pairs] if present else []
        legend = Legend("the outlines", {number: each for each, number in numbers.items()}, {})
        found[name] = replace(own.images, layout=f"{own.layout} outlines"), masks, legend if present else None
    return found


def _in_folders(root: Path, folder: Path | None) -> _Found:
    files = list(walk(root))
    images = list(filter(is_image, files))
    if folder:
        masks = list(filter(is_image, walk(folder)))
        named = set(map(os.path.realpath, masks))
        images = [path for path in images if os.path.realpath(path) not in named]
    photos = without_masks(root, images)[0]
    if not folder:
        masks = sorted(set(images).difference(photos))
    masks = [path for path in masks if Path(path).parent.name != _OF_SINGLE_OBJECTS] or masks
    mask_of = matched_masks(photos, masks)
    if not mask_of:
        raise RegraftError(
            f"No mask in {folder or root} has the name of a photo in {root}{f', as with {masks[0]}' if masks else ''}. "
            "Give each photo one mask, and name it as the photo is: masks/leaf.png for images/leaf.jpg."
        )
    skipped = [Skipped(canonical(path), "a mask of no photo") for path in sorted(set(masks) - set(mask_of.values()))]
    found: _Found = {}
    by_split, groups = _by_split(root, photos), _tile_groups(photos)
    without = by_split.pop("unlabelled", [])
    for split, own in by_split.items():
        paired, others = [path for path in own if path in mask_of], [path for path in own if path not in mask_of]
        if split == "train" and paired:
            without += others
        elif paired:
            skipped += [Skipped(canonical(path), "it has no mask") for path in others]
        items = [FileItem(path, groups.get(path, "")) for path in paired or others]
        listed = ImageSet.of(
            root if len(by_split) == 1 else os.path.commonpath(own), items, [None] * len(items), skipped
        )
        legend = legend_in(folders_around(Path(mask_of[paired[0]]), folder or root, root)) if paired else None
        found[split], skipped = (*_opened(listed, [mask_of[path] for path in paired]), legend), []
    if without:
        found["unlabelled"] = ImageSet.of(root, list(map(FileItem, without)), [None] * len(without)), [], None
    used = {*photos, *masks, *(str(own) for source in found_sources(root).values() for own in source)}
    unused = [path for path in files if path not in used and Path(path).name.casefold() not in LEGEND_FILES]
    layout = f"images with masks{', and tiles of one image together' if groups else ''}"
    return {
        split: (replace(listed, layout=layout, unused=tuple(map(canonical, unused))), own_masks, legend)
        for split, (listed, own_masks, legend) in found.items()
    }


def matched_masks(photos: Sequence[str], masks: Sequence[str]) -> dict[str, str]:
    """Return the mask of each photo that has one. Among photos of one name, the folders that they lie in decide."""
    by_name, mask_of = defaultdict(list), dict[str, str]()
    for photo in photos:
        by_name[photo_name(photo)].append(photo)
    for mask in masks:
        places = _places(mask)
        candidates = by_name.get(photo_name(mask)) or by_name.get(mask_name(mask), [])
        shared = {photo: len(places & _places(photo)) for photo in candidates if not _in_other_split(photo, mask)}
        best = [photo for photo, count in shared.items() if count == max(shared.values())]
        if len(best) > 1:
            raise RegraftError(f"The mask {mask} could be that of {some(best)}. Give the photos different names.")
        if best and mask_of.setdefault(best[0], mask) != mask:
            raise RegraftError(
                f"{best[0]} has two masks, {mask_of[best[0]]} and {mask}. Keep one that holds all its classes, or "
                "name the folder of the right ones with --labels."
            )
    return mask_of


def _places(path: str) -> set[str]:
    return {split_in(name) or name.casefold() for name in Path(os.path.abspath(path)).parent.parts}


def _in_other_split(photo: str, mask: str) -> bool:
    start = len(Path(os.path.commonpath([os.path.abspath(photo), os.path.abspath(mask)])).parts)
    own, other = ({*filter(None, map(split_in, Path(os.path.abspath(p)).parent.parts[start:]))} for p in (photo, mask))
    return bool(own and other and not own & other)


def _by_split(root: Path, photos: Sequence[str]) -> dict[str, list[str]]:
    """Return the photos of each split, which lists beside them or the names of their folders give."""
    listed = {
        path: split
        for split, sources in found_sources(root).items()
        for source in sources
        if source.is_file()
        for path in images_in(source, root)
    }
    folders = {photo: Path(photo).relative_to(root).parent.parts for photo in photos}
    named = splits_among({name for names in folders.values() for name in names})
    by_split = defaultdict(list)
    for photo, names in folders.items():
        by_split[listed.get(photo) or next((named[name] for name in names if name in named), "train")].append(photo)
    return {split: by_split[split] for split in SPLITS if split in by_split}


def _tile_groups(photos: Sequence[str]) -> dict[str, str]:
    """Return the image that each tile was cut from, going by names such as `field_tile_3` and `field_x512_y0`."""
    groups = {path: match[1] for path in photos if (match := _TILE.fullmatch(Path(path).stem))}
    return groups if len(set(groups.values())) > 1 else {}


def folders_around(mask: Path, top: Path, root: Path) -> Iterator[Path]:
    """Yield the folders that may hold a mask's legend, from the nearest. They end above a split's folder."""
    top = Path(os.path.abspath(top))
    for folder in Path(os.path.abspath(mask)).parents:
        yield folder
        is_part = (
            split_named(folder.name) or is_named_like_masks(folder.name) or folder.name.casefold() in IMAGE_FOLDERS
        )
        if not (top in folder.parents or is_part):
            break
    yield root


def _opened(images: ImageSet, contents: Sequence[Any]) -> tuple[ImageSet, list[Mask]]:
    """Return the images that can be read and whose masks suit them, with those masks."""

    def opened(row: int) -> Mask | str:
        name = canonical(os.fspath(contents[row])) if _is_path(contents[row]) else f"#{row}"
        try:
            return open_mask(contents[row], images.items[row].content(), name)
        except UnreadableError as error:
            return str(error)

    results = []
    with progress("Checking masks", len(contents)) as advance:
        for result in map_ahead(opened, range(len(contents)), core_count()):
            results.append(result)
            advance(1)
    images = images.without_unreadable({row: each for row, each in enumerate(results) if isinstance(each, str)})
    images.warn_of_skipped()
    return images, [each for each in results if isinstance(each, Mask)]
