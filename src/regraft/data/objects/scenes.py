"""Checking stated annotations, whatever their format: the images are decoded, and the objects tidied."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.core.progress import progress, warn
from regraft.core.text import counted
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import FileItem, UnturnedItem
from regraft.data.images.reader import read_all
from regraft.data.names import known_spellings, one_spelling, warn_of_misspellings
from regraft.data.objects import boxes, masks
from regraft.data.objects.annotations import Annotation, Scene, SceneSet
from regraft.data.objects.stated import MALFORMED, Shape, StatedImage, StatedSplit, StatedSplits

Size = tuple[int, int]  # width, height


def class_spellings(splits: StatedSplits) -> dict[str, str]:
    """Return the one spelling of each class name in all the splits. The first split's spelling holds for the rest."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for split in splits.values():
        shapes = [shape for image in split.images for shape in image.shapes if not shape.fault]
        for name, place in {shape.label: shape.place for shape in shapes}.items():
            limits.CLASS_NAME.check(len(name), f"In {place}, the class name {quoted(name)}")
            if not name.strip():
                raise RegraftError(f"The object in {place} has no class. Give it one, or delete it.")
        spellings |= one_spelling(Counter(shape.label for shape in shapes), split.origin, set(spellings.values()))
        counts.update(spellings[shape.label] for shape in shapes)
        limits.CLASSES.check(len(counts), split.origin)
    warn_of_misspellings(counts)
    return spellings


def scene_set(split: StatedSplit, spellings: Mapping[str, str]) -> SceneSet:
    """Return the readable images of a split with their objects. What is skipped is listed, and warned of."""
    stated = _once_each(split.images)
    images, sizes = _readable_images(split.origin, stated)
    skipped, stated_boxes = list(split.skipped), []
    objects: dict[int, list[Annotation]] = {}
    for row, size in sizes.items():
        objects[row], places = [], dict[object, str]()
        for shape in stated[row].shapes:
            fault = shape.fault
            if not fault:
                stated_box, mask, fault = _in_pixels(shape, size)
                stated_boxes.append(stated_box)
                box = boxes.upright_box(stated_box)
            if fault or box is None:
                skipped.append(Skipped(shape.place, fault or "its box is empty"))
                continue
            label = spellings[shape.label]
            key = label, *(round(number, 2) for number in box), mask and mask["counts"], shape.is_crowd
            if key in places:
                skipped.append(Skipped(shape.place, f"it repeats the class and the box of {places[key]}"))
                continue
            places[key] = shape.place
            objects[row].append(Annotation(label, box, mask, is_crowd=shape.is_crowd))
    boxes.check_convention(stated_boxes, split.origin)

    every_object = [each for own in objects.values() for each in own]
    if (crowds := sum(each.is_crowd for each in every_object)) > len(every_object) / 2:
        warn(
            f'{crowds:,} objects in {split.origin} are crowds, and are not learnt. Set "iscrowd" to 0 for single ones.'
        )
    has_masks = _uses_masks(every_object, split.origin)
    scenes = [
        Scene(
            id=row + 1 if stated[row].id is None else stated[row].id,
            size=size,
            annotations=[_with_or_without_mask(each, has_masks, size) for each in objects[row]],
        )
        for row, size in sizes.items()
    ]
    classes = sorted(set(spellings.values()))
    ids = split.category_ids or {name: number for number, name in enumerate(classes, 1)}
    spelt = known_spellings(ids, classes)
    images = replace(images, skipped=(*images.skipped, *skipped), unused=tuple(split.unused))
    return SceneSet(images, scenes, {spelt.get(name, name): own for name, own in ids.items()}, has_masks, split.layout)


def _once_each(images: Sequence[StatedImage]) -> list[StatedImage]:
    """Return one entry for each file, with the objects of all its entries. Merging two exports repeats them."""
    by_path: dict[str, StatedImage] = {}
    for image in images:
        first = by_path.get(image.path)
        by_path[image.path] = first._replace(shapes=[*first.shapes, *image.shapes]) if first else image
    return list(by_path.values())


def _readable_images(origin: object, stated: Sequence[StatedImage]) -> tuple[ImageSet, dict[int, Size]]:
    """Return the readable images, and their sizes by their rows in `stated`.

    Some tools draw on a photo as it is stored, not as it is shown. The stated size tells which.
    """
    items = [FileItem(image.path, image.group) for image in stated]
    ImageSet.of(origin, items, [None] * len(items)).not_empty()
    sizes, unreadable = {}, {}
    with progress("Checking images", len(items)) as advance:
        for row, upright in enumerate(read_all(tuple(items), 8, DepthScale())):
            advance(1)
            if isinstance(upright, str):
                unreadable[row] = upright
                continue
            width, height = stated[row].size
            size = width or upright.size[0], height or upright.size[1]
            if size == upright.size:
                sizes[row] = upright.size
                continue
            items[row] = UnturnedItem(items[row].path, items[row].group)
            (stored,) = read_all([items[row]], 8, DepthScale())
            if not isinstance(stored, str) and size == stored.size:
                sizes[row] = stored.size
            else:
                unreadable[row] = "it has {}×{} pixels, and the annotations state {:g}×{:g}".format(
                    *upright.size, *size
                )
    return ImageSet.of(origin, items, [None] * len(items)).without_unreadable(unreadable), sizes


def _in_pixels(shape: Shape, size: Size) -> tuple[boxes.StatedBox, masks.RLE | None, str]:
    """Return a shape's box and its mask, and why it is no object if its outline encloses nothing."""
    if shape.in_shares:
        box, *polygons = ((np.reshape(own, (-1, 2)) * size).ravel().tolist() for own in (shape.box, *shape.outline))
        shape = shape._replace(box=box, outline=polygons)
    if not shape.outline:
        return boxes.StatedBox(shape, size, None), None, ""
    try:
        outline = masks.checked_outline(shape.outline, *size)
    except MALFORMED as error:
        raise RegraftError(f"The outline in {shape.place} cannot be read ({error}). Draw it again.") from None
    mask = masks.as_rle(outline, *size) if outline else None
    if mask and masks.area(mask):
        return boxes.StatedBox(shape, size, masks.bounding_box(mask)), mask, ""
    fault = "its mask covers no pixel" if mask else "its polygon has fewer than three points"
    return boxes.StatedBox(shape, size, None), None, fault


def _uses_masks(objects: Sequence[Annotation], origin: object) -> bool:
    """Return whether at least half of the objects have a mask, and warn if only some have."""
    counts = Counter(each.mask is not None for each in objects)
    has_masks = counts[True] >= max(1, counts[False])
    if counts[True] and counts[False]:
        outcome = "their boxes stand in" if has_masks else "only boxes are used"
        warn(f"{counted(counts[False], 'object')} of {len(objects):,} in {origin} have no mask, so {outcome}.")
    return has_masks


def _with_or_without_mask(annotation: Annotation, has_masks: bool, size: Size) -> Annotation:
    if not has_masks:
        return annotation._replace(mask=None)
    return annotation._replace(mask=annotation.mask or masks.as_rle(masks.box_outline(*annotation.box), *size))
