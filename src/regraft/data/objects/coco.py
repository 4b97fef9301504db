"""COCO: one JSON file that lists the images of a split, their objects and the classes."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.data.image_set import Skipped
from regraft.data.objects.image_paths import locate_images
from regraft.data.objects.stated import (
    MALFORMED,
    Shape,
    StatedImage,
    StatedSplit,
    check_first_number,
    contains,
    number_in,
    read_json,
)
from regraft.data.tables.label_cells import cell_text

BESIDE_IMAGES = "_annotations.coco.json"
_KEYS = {"images", "annotations", "categories"}
_PEEKED_BYTES = 4_000_000


def has_coco_name(path: Path) -> bool:
    return path.name == BESIDE_IMAGES or (path.name.startswith("instances_") and path.suffix == ".json")


def has_objects(path: Path) -> bool:
    """A file that is too large counts, so that reading it can name the limit."""
    return path.stat().st_size > limits.COCO_BYTES.most or contains(path, rb'"(bbox|segmentation)"\s*:')


def lists_images(path: Path) -> bool:
    """Return whether a JSON file that nobody named is COCO: it lists image files, or objects in them."""
    return is_coco(path) and contains(path, rb'"(file_name|image_id)"\s*:') and contains(path, rb'"categories"')


def is_coco(path: Path) -> bool:
    """Return whether a file is meant as COCO. A damaged one counts, so that reading it can say what is wrong."""
    if path.suffix.lower() != ".json":
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_PEEKED_BYTES).decode("utf-8-sig", "replace").lstrip()
    except OSError:
        return True
    if start.startswith("["):
        return False
    try:
        content, _ = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):  # damaged, or longer than the part that was read
        return not re.search(r'"(labels|samples|items|shapes)"\s*:\s*[\[{]', start[:100_000])
    # Datumaro's files have `categories` too, beside their `items`.
    return isinstance(content, dict) and not _KEYS.isdisjoint(content) and "items" not in content


def read_coco(path: Path, folder: Path) -> StatedSplit:
    """Return what a COCO file states. `folder` holds its images. Ids are compared as text, as 7 and "7" are one."""
    content = read_json(path)
    try:
        images = {str(entry["id"]): entry for entry in content["images"]}
        names = [entry["file_name"].replace("\\", "/") for entry in images.values()]
        classes = {str(entry["id"]): (cell_text(entry["name"]), entry["id"]) for entry in content["categories"]}
        annotations = list(content.get("annotations") or ())
        owners = [(str(each["image_id"]), str(each["category_id"])) for each in annotations]
    except MALFORMED as error:
        raise RegraftError(
            f"{path} is not a COCO annotation file ({error!r}). It needs `images`, each with an `id` and a "
            "`file_name`, `categories`, each with an `id` and a `name`, and `annotations`, each with an `image_id` "
            "and a `category_id`."
        ) from None
    for kind, distinct in (("images", images), ("categories", classes)):
        if len(distinct) < len(content[kind]):
            raise RegraftError(f"Two {kind} in {path} share an id. Give each its own.")
    used = {category for _, category in owners}
    if all(re.fullmatch(r"\d{1,9}", key) for key in (*used, *classes)):
        check_first_number(set(map(int, used)), set(map(int, classes)), path)

    has_only_crowds = all(map(_is_marked_as_crowd, annotations))
    shapes, skipped = defaultdict(list), []
    for number, (annotation, (image, category)) in enumerate(zip(annotations, owners, strict=True), 1):
        place = f"annotation {number} of {path}"
        if image in images and category in classes:
            is_crowd = _is_marked_as_crowd(annotation) and not (has_only_crowds or _is_painted_in_cvat(annotation))
            shapes[image].append(shape_of(annotation, place, classes[category][0])._replace(is_crowd=is_crowd))
        else:
            skipped.append(Skipped(place, f"its {'category' if image in images else 'image'} is not listed"))
    stated = []
    for (key, entry), file in zip(images.items(), locate_images(names, folder, path), strict=True):
        width, height = (number_in(entry.get(side) or 0, f"image {key} of {path}") for side in ("width", "height"))
        stated.append(StatedImage(file, shapes[key], (width, height), entry["id"]))
    # Roboflow lists an unused parent class, which may have the name of a real one.
    category_ids = dict(classes[key] for key in sorted(classes, key=used.__contains__))
    return StatedSplit("COCO", path, stated, skipped, category_ids)


def shape_of(annotation: Mapping[str, Any], place: str, label: str) -> Shape:
    """Return one annotation as it is written. It does not say whether that is a crowd."""
    written, area = annotation.get("bbox") or [], annotation.get("area")
    outline = None if annotation.get("segmentation") == [[]] else annotation.get("segmentation")
    degrees = _attributes(annotation).get("rotation") or annotation.get("rotation")
    degrees = degrees if isinstance(degrees, int | float) else 0  # or an attribute of the user's own, such as "left"
    if not isinstance(written, list) or (len(written) not in (0, 4, 8) and not outline):
        found = "five numbers" if isinstance(written, list) and len(written) == 5 else "neither four nor eight numbers"
        raise RegraftError(
            f"The box in {place} has {found}: {quoted(written)}. Give the x and y of its top left corner, its width "
            'and its height, and any angle in degrees as "attributes": {"rotation": 30}.'
        )
    if outline and (degrees or len(written) != 4):
        return Shape(place, label, outline=outline)
    box = [number_in(number, place) for number in written]
    area = area if isinstance(area, int | float) and abs(area) < 1e18 else math.nan
    return Shape(place, label, box, outline=outline, degrees=number_in(degrees, place), area=area)


def _attributes(annotation: Mapping[str, Any]) -> Mapping[str, Any]:
    attributes = annotation.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _is_marked_as_crowd(annotation: Mapping[str, Any]) -> bool:
    return annotation.get("iscrowd") in (1, "1")


def _is_painted_in_cvat(annotation: Mapping[str, Any]) -> bool:
    """CVAT marks every mask that is painted with a brush as a crowd. It gives each object an attribute `occluded`."""
    attributes = _attributes(annotation)
    is_painted = isinstance(annotation.get("segmentation"), dict) and "occluded" in attributes
    return is_painted and not attributes.get("is_crowd")
