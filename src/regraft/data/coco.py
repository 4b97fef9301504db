"""Reading a COCO file: its images are checked against their stated sizes, and its objects are tidied."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.base import limits
from regraft.base.errors import RegraftError
from regraft.base.files import read_text
from regraft.base.progress import progress, warn
from regraft.base.text import canonical, counted
from regraft.data import masks
from regraft.data.annotations import Annotation, Scene, SceneSet
from regraft.data.coco_layout import CocoFile
from regraft.data.depth import DepthScale
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.items import FileItem, UnturnedItem
from regraft.data.reader import read_all

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def read_coco(file: CocoFile) -> SceneSet:
    entries, names, annotations = _parts(file.path)
    images, sizes = _readable_images(file, entries)
    things: defaultdict[str, list[Annotation]] = defaultdict(list)
    skipped, used_ids = [], {}
    for place, annotation in enumerate(annotations):
        try:
            image, category = str(annotation["image_id"]), str(annotation["category_id"])
            if image not in entries or category not in names:
                raise ValueError(f"its {'image' if category in names else 'category'} is not listed")
            if image in sizes:
                name, own_id = names[category]
                things[image].append(_annotation(annotation, name, *sizes[image]))
                used_ids[name] = own_id
        except _MALFORMED as error:
            reason = str(error) if type(error) is ValueError else f"it is malformed: {error!r}"
            skipped.append(Skipped(f"annotation {place + 1} of {file.path.name}", reason))

    outlined = Counter(thing.mask is not None for own in things.values() for thing in own)
    has_masks = outlined[True] >= max(1, outlined[False])
    if len(outlined) == 2:
        outcome = "their boxes stand in" if has_masks else "only boxes are used"
        warn(f"{counted(outlined[False], 'object')} of {outlined.total():,} in {file.path} have no mask, so {outcome}.")
    scenes = [
        Scene(entries[image]["id"], size, [_uniform(thing, has_masks, size) for thing in things[image]])
        for image, size in sizes.items()
    ]
    images = replace(images, skipped=(*images.skipped, *skipped))
    images.warn_of_skipped()
    return SceneSet(images, scenes, dict(names.values()) | used_ids, has_masks)


def _parts(path: Path) -> tuple[dict[str, Any], dict[str, tuple[str, Any]], list[Any]]:
    """Images by id, each category's name and id by id, and annotations. Ids 7 and "7" are one."""
    try:
        content = json.loads(read_text(path, limits.COCO_BYTES, "JSON"))
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{path} is not valid JSON ({error}). Export it again.") from None
    try:
        entries = {str(e["id"]): e | {"file_name": e["file_name"].replace("\\", "/")} for e in content["images"]}
        names = {str(each["id"]): (canonical(str(each["name"])), each["id"]) for each in content["categories"]}
        annotations = list(content.get("annotations", ()))
    except _MALFORMED as error:
        raise RegraftError(
            f"{path} is not a COCO annotation file ({error!r}). It needs `images`, each with an `id` and a "
            "`file_name`, `categories`, each with an `id` and a `name`, and `annotations`."
        ) from None
    for kind, distinct in (("images", entries), ("categories", names)):
        if len(distinct) < len(content[kind]):
            raise RegraftError(f"Two {kind} in {path} share an id. Give each its own.")
    limits.CLASSES.check(len(names), path)
    for name, _ in names.values():
        limits.CLASS_NAME.check(len(name), f"In {path}, the class name '{name[:30]}…'")
    return entries, names, annotations


def _readable_images(file: CocoFile, entries: dict[str, Any]) -> tuple[ImageSet, dict[str, tuple[int, int]]]:
    """Some tools draw on a photo as it is stored, not as it is shown. The stated size tells which."""
    items = [FileItem(str(file.images / entry["file_name"])) for entry in entries.values()]
    ImageSet.of(file.path, items, [None] * len(items)).not_empty()
    sizes, unreadable = {}, {}
    with progress("Checking images", len(items)) as advance:
        results = read_all(tuple(items), 8, DepthScale())
        for row, ((image, entry), result) in enumerate(zip(entries.items(), results, strict=True)):
            advance(1)
            if isinstance(result, str):
                unreadable[row] = result
                continue
            stated = entry.get("width") or result.size[0], entry.get("height") or result.size[1]
            if _same(stated, result.size):
                sizes[image] = result.size
                continue
            items[row] = UnturnedItem(items[row].path)
            (stored,) = read_all([items[row]], 8, DepthScale())
            if not isinstance(stored, str) and _same(stated, stored.size):
                sizes[image] = stored.size
            else:
                unreadable[row] = "it has {}×{} pixels, and the annotations state {}×{}".format(*result.size, *stated)
    return ImageSet.of(file.path, items, [None] * len(items)).without_unreadable(unreadable), sizes


def _same(stated: tuple[Any, Any], size: tuple[int, int]) -> bool:
    return all(theirs in (ours, str(ours)) for theirs, ours in zip(stated, size, strict=True))


def _annotation(annotation: dict[str, Any], label: str, width: int, height: int) -> Annotation:
    x, y, box_width, box_height = numbers = [float(number) for number in annotation["bbox"]]
    left, top, right, bottom = max(0, x), max(0, y), min(width, x + box_width), min(height, y + box_height)
    if not all(map(math.isfinite, numbers)) or min(right - left, bottom - top) < 1e-2:
        raise ValueError("its box is empty")
    mask = None
    if annotation.get("segmentation"):
        if not (outline := masks.checked_outline(annotation["segmentation"], width, height)):
            raise ValueError("its polygon has fewer than three points")
        if not masks.area(mask := masks.as_rle(outline, width, height)):
            raise ValueError("its mask covers no pixel")
    return Annotation(
        label, (left, top, right - left, bottom - top), mask, is_crowd=annotation.get("iscrowd") in (1, "1")
    )


def _uniform(thing: Annotation, has_masks: bool, size: tuple[int, int]) -> Annotation:
    if not has_masks:
        return thing._replace(mask=None)
    return thing if thing.mask else thing._replace(mask=masks.as_rle(masks.box_outline(*thing.box), *size))
