"""Reading one split of annotated objects: its images are checked against their stated sizes, and its objects tidied."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.files import read_text
from regraft.core.progress import progress, warn
from regraft.core.text import canonical, counted
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import FileItem, UnturnedItem
from regraft.data.images.reader import read_all
from regraft.data.objects import boxes, masks, yolo
from regraft.data.objects.annotations import Annotation, Scene, SceneSet
from regraft.data.objects.coco_images import locate_images, unlisted_images
from regraft.data.objects.coco_layout import CocoFile
from regraft.data.objects.yolo_layout import YoloSplit, class_names

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_SMALLEST_SIDE = 1e-2  # of a box, in pixels

Size = tuple[int, int]  # width, height


class _Category(NamedTuple):
    name: str
    id: Any


class _Parsed(NamedTuple):
    """A split in COCO's terms, with its images checked. Ids are keyed as text, since 7 and "7" are one."""

    images: ImageSet  # the readable ones
    image_ids: Mapping[str, Any]  # of all that are listed
    sizes: Mapping[str, Size]  # of the readable ones
    categories: Mapping[str, _Category]
    annotations: Iterable[tuple[str, Any]]  # each with its place in the files, for messages
    skipped: Sequence[Skipped]


def read_coco(file: CocoFile) -> SceneSet:
    """Return the images of a COCO or YOLO split with their objects. What is skipped is listed, and warned of."""
    parsed = _parse_yolo(file.yolo) if file.yolo else _parse_coco(file)
    objects: defaultdict[str, list[Annotation]] = defaultdict(list)
    skipped, stated_boxes = [*file.unused, *parsed.skipped], []
    category_ids = {category.name: category.id for category in parsed.categories.values()}
    for place, annotation in parsed.annotations:
        try:
            image, category = str(annotation["image_id"]), parsed.categories.get(str(annotation["category_id"]))
            if category is None or image not in parsed.image_ids:
                raise ValueError(f"its {'image' if category else 'category'} is not listed")
            if image in parsed.sizes:
                mask = _mask_of(annotation, parsed.sizes[image])
                stated_boxes.append(_stated_box(annotation, mask, parsed.sizes[image]))
                objects[image].append(_object(annotation, category.name, stated_boxes[-1], mask))
                category_ids[category.name] = category.id  # not that of an unused parent with the same name
        except _MALFORMED as error:
            skipped.append(Skipped(place, str(error) if type(error) is ValueError else f"it is malformed: {error!r}"))
    if not file.yolo:
        boxes.check_convention(stated_boxes, file.path)

    every_object = [each for own in objects.values() for each in own]
    _warn_of_crowds(every_object, file.path)
    has_masks = _uses_masks(every_object, file.path)
    scenes = [
        Scene(parsed.image_ids[image], size, [_with_or_without_mask(each, has_masks, size) for each in objects[image]])
        for image, size in parsed.sizes.items()
    ]
    images = replace(parsed.images, skipped=(*parsed.images.skipped, *skipped))
    images.warn_of_skipped()
    layout = "YOLO" if file.yolo else "COCO"
    return SceneSet(images=images, scenes=scenes, category_ids=category_ids, has_masks=has_masks, layout=layout)


def _parse_coco(file: CocoFile) -> _Parsed:
    path = file.path
    try:
        content = json.loads(read_text(path, limits.COCO_BYTES, "JSON"))
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{path} is not valid JSON ({error}). Export it again.") from None
    try:
        image_ids = {str(entry["id"]): entry["id"] for entry in content["images"]}
        names = [entry["file_name"].replace("\\", "/") for entry in content["images"]]
        stated_sizes = [(entry.get("width"), entry.get("height")) for entry in content["images"]]
        categories = _categories([(entry["id"], entry["name"]) for entry in content["categories"]], path)
        annotations = list(content.get("annotations", ()))
    except _MALFORMED as error:
        raise RegraftError(
            f"{path} is not a COCO annotation file ({error!r}). It needs `images`, each with an `id` and a "
            "`file_name`, `categories`, each with an `id` and a `name`, and `annotations`."
        ) from None
    for kind, distinct in (("images", image_ids), ("categories", categories)):
        if len(distinct) < len(content[kind]):
            raise RegraftError(f"Two {kind} in {path} share an id. Give each its own.")
    limits.IMAGES.check(len(names), path)
    paths = locate_images(file, names)
    images, sizes = _readable_images(path, paths, stated_sizes)
    return _Parsed(
        images=images,
        image_ids=image_ids,
        sizes={image: sizes[row] for row, image in enumerate(image_ids) if row in sizes},
        categories=categories,
        annotations=((f"annotation {number} of {path.name}", each) for number, each in enumerate(annotations, 1)),
        skipped=[] if file.shares_images else unlisted_images(paths),
    )


def _parse_yolo(split: YoloSplit) -> _Parsed:
    names = class_names(split.names_file) if split.names_file else None
    paths = list(dict.fromkeys(split.images()))
    images, sizes = _readable_images(split.sources[0], list(map(str, paths)), [(None, None)] * len(paths))
    annotations, skipped = yolo.read_labels(split, paths, sizes)
    if names is None:
        names = {each["category_id"]: str(each["category_id"]) for each in annotations.values()}
        warn(f"The classes in {split.root} are called by their numbers. To name them, add classes.txt: a name a line.")
    return _Parsed(
        images=images,
        image_ids={str(row): row + 1 for row in range(len(paths))},
        sizes={str(row): size for row, size in sizes.items()},
        categories=_categories(sorted(names.items()), split.names_file or split.root),
        annotations=annotations.items(),
        skipped=skipped,
    )


def _categories(ids_and_names: Sequence[tuple[Any, Any]], path: Path) -> dict[str, _Category]:
    categories = {str(own_id): _Category(canonical(str(name)), own_id) for own_id, name in ids_and_names}
    limits.CLASSES.check(len(categories), path)
    for category in categories.values():
        limits.CLASS_NAME.check(len(category.name), f"In {path}, the class name '{category.name[:30]}…'")
    return categories


def _readable_images(
    origin: Path, paths: Sequence[str], stated_sizes: Sequence[tuple[Any, Any]]
) -> tuple[ImageSet, dict[int, Size]]:
    """Return the readable images, and their sizes by their rows in `paths`.

    Some tools draw on a photo as it is stored, not as it is shown. The stated size tells which.
    """
    items = [FileItem(path) for path in paths]
    ImageSet.of(origin, items, [None] * len(items)).not_empty()
    sizes, unreadable = {}, {}
    with progress("Checking images", len(items)) as advance:
        for row, upright in enumerate(read_all(tuple(items), 8, DepthScale())):
            advance(1)
            if isinstance(upright, str):
                unreadable[row] = upright
                continue
            width, height = stated_sizes[row]
            stated = width or upright.size[0], height or upright.size[1]
            if _is_same_size(stated, upright.size):
                sizes[row] = upright.size
                continue
            items[row] = UnturnedItem(items[row].path)
            (stored,) = read_all([items[row]], 8, DepthScale())
            if not isinstance(stored, str) and _is_same_size(stated, stored.size):
                sizes[row] = stored.size
            else:
                unreadable[row] = "it has {}×{} pixels, and the annotations state {}×{}".format(*upright.size, *stated)
    return ImageSet.of(origin, items, [None] * len(items)).without_unreadable(unreadable), sizes


def _is_same_size(stated: tuple[Any, Any], size: Size) -> bool:
    return all(theirs in (ours, str(ours)) for theirs, ours in zip(stated, size, strict=True))


def _mask_of(annotation: Mapping[str, Any], size: Size) -> masks.RLE | None:
    if not annotation.get("segmentation") or annotation["segmentation"] == [[]]:
        return None
    outline = masks.checked_outline(annotation["segmentation"], *size)
    if not outline:
        raise ValueError("its polygon has fewer than three points")
    return masks.as_rle(outline, *size)


def _stated_box(annotation: Mapping[str, Any], mask: masks.RLE | None, size: Size) -> boxes.StatedBox:
    area = annotation.get("area")
    return boxes.StatedBox(
        numbers=[float(number) for number in annotation.get("bbox") or ()],
        image_size=size,
        area=float(area) if isinstance(area, int | float) else math.nan,
        mask_box=masks.bounding_box(mask) if mask and masks.area(mask) else None,
    )


def _object(annotation: Mapping[str, Any], label: str, stated: boxes.StatedBox, mask: masks.RLE | None) -> Annotation:
    """Return the object with an upright box that is clipped to its image. Raise ValueError if nothing is left."""
    box = boxes.upright_box(stated.numbers, boxes.rotation_of(annotation), stated.mask_box)
    x, y, width, height = box
    left, right = max(0, x), min(stated.image_size[0], x + width)
    top, bottom = max(0, y), min(stated.image_size[1], y + height)
    if not all(map(math.isfinite, box)) or min(right - left, bottom - top) < _SMALLEST_SIDE:
        raise ValueError("its box is empty")
    if mask and not stated.mask_box:
        raise ValueError("its mask covers no pixel")
    is_crowd = annotation.get("iscrowd") in (1, "1")
    return Annotation(label=label, box=(left, top, right - left, bottom - top), mask=mask, is_crowd=is_crowd)


def _warn_of_crowds(objects: Sequence[Annotation], path: Path) -> None:
    """CVAT marks every mask that was painted with a brush as a crowd."""
    crowds = sum(each.is_crowd for each in objects)
    if crowds > len(objects) / 2:
        warn(
            f"{crowds:,} of the {counted(len(objects), 'object')} in {path} are marked as crowds, which are not "
            'learnt from. If each is one object, set its "iscrowd" to 0.'
        )


def _uses_masks(objects: Sequence[Annotation], path: Path) -> bool:
    """Return whether at least half of the objects have a mask, and warn if only some have."""
    counts = Counter(each.mask is not None for each in objects)
    has_masks = counts[True] >= max(1, counts[False])
    if counts[True] and counts[False]:
        outcome = "their boxes stand in" if has_masks else "only boxes are used"
        warn(f"{counted(counts[False], 'object')} of {len(objects):,} in {path} have no mask, so {outcome}.")
    return has_masks


def _with_or_without_mask(annotation: Annotation, has_masks: bool, size: Size) -> Annotation:
    if not has_masks:
        return annotation._replace(mask=None)
    return annotation._replace(mask=annotation.mask or masks.as_rle(masks.box_outline(*annotation.box), *size))
