"""Boxes in a COCO file. A save changes only the entries of one image, and keeps every key that it does not know.

Until an image is finished, its entries lie under the key `unfinished`, where neither `fit` nor other readers look.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core import cache
from regraft.core.errors import RegraftError, some
from regraft.core.progress import warn
from regraft.core.text import canonical
from regraft.data.images.files import UnreadableError
from regraft.data.images.items import FileItem, UnturnedItem
from regraft.data.objects.annotations import Annotation, Scene
from regraft.data.objects.boxes import StatedBox, upright_box
from regraft.data.objects.coco import shape_of
from regraft.data.objects.image_paths import locate_images
from regraft.data.objects.stated import MALFORMED, Shape
from regraft.data.tables.label_cells import cell_text
from regraft.web.labelling.drawing.drawings import Drawings
from regraft.web.labelling.drawing.guarded_file import GuardedFile
from regraft.web.labelling.images import ImageFolder

Json = dict[str, Any]
_UNFINISHED, _PROPOSED = "unfinished", "proposed"


class Entries(NamedTuple):
    """What the file says of one image."""

    image: Json
    annotations: list[Json]
    is_finished: bool
    has_proposals: bool = False  # whether they have been taken in, so that those that were deleted stay away


class _Version(NamedTuple):
    coco: Json
    names: dict[str, str]  # of the classes, by their ids as text
    entries: dict[int, Entries]
    strangers: list[str]  # the images that are not in the folder


class BoxFile(Drawings[Entries | None]):
    task = "detection"

    def __init__(self, folder: ImageFolder, path: Path) -> None:
        super().__init__(folder, path)
        self._file = GuardedFile(path, self._parsed)
        self._guarded.append(self._file)
        self._reload()
        if strangers := self._good.strangers:
            warn(f"{path.name} names images that are not in {folder.path}: {some(strangers)}. Their boxes are kept.")

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys([*self._good.names.values(), *self._unsaved_classes]))

    def item(self, image: int) -> FileItem:
        """Some tools draw on a photo as it is stored. As in `fit`, the stated size tells whether to turn it."""
        stated = entries.image if (entries := self._drawing(image)) else {}
        for item in (FileItem(self.files[image]), UnturnedItem(self.files[image])):
            width, height = self._size_of(item)
            if (width, height) == (float(stated.get("width") or width), float(stated.get("height") or height)):
                return item
        raise UnreadableError(f"{self.path.name} states another size than its {width}×{height} pixels")

    def revision(self, image: int) -> str:
        return cache.fingerprint(self._stated(image))

    def view(self, image: int) -> Json:
        return self._stated(image)

    def scene(self, image: int) -> Scene:
        size = self.size(image)
        boxes = [(shape, upright_box(StatedBox(shape, size, None))) for shape in self._shapes(image)]
        return Scene(image, size, [Annotation(own.label, box, is_crowd=own.is_crowd) for own, box in boxes if box])

    def _stated(self, image: int) -> Json:
        entries = self._drawing(image) or Entries({}, [], is_finished=False)
        boxes = [
            {
                "label": canonical(shape.label),
                "box": shape.box,
                "isProposed": not entries.is_finished and _PROPOSED in annotation,
                "hasOutline": bool(shape.outline),
            }
            for shape, annotation in zip(self._shapes(image), entries.annotations, strict=True)
        ]
        return {"boxes": boxes, "isFinished": entries.is_finished, "hasProposals": entries.has_proposals}

    def _shapes(self, image: int) -> list[Shape]:
        annotations = entries.annotations if (entries := self._drawing(image)) else []
        shapes = [shape_of(each, "", self._good.names[str(each["category_id"])]) for each in annotations]
        return [own._replace(is_crowd=each.get("iscrowd") == 1) for own, each in zip(shapes, annotations, strict=True)]

    def _drawing(self, image: int) -> Entries | None:
        return self._good.entries.get(image)

    def _edited(self, image: int, order: Json) -> Entries:
        """The order lists all the image's boxes. One that it had before says `from` which position it comes."""
        width, height = size = self.size(image)
        name = os.path.relpath(self.files[image], self.folder.path).replace(os.sep, "/")
        old = self._drawing(image) or Entries({"file_name": name, "width": width, "height": height}, [], False)
        shapes, ids, is_finished = self._shapes(image), self._category_ids(), bool(order["isFinished"])
        annotations = []
        for box in order["boxes"]:
            place = box["from"]
            annotation = {"iscrowd": 0} if place is None else dict(old.annotations[place])
            if place is None or box["label"] != canonical(shapes[place].label):
                annotation["category_id"] = ids[box["label"]]
            if place is None or box["box"] != shapes[place].box:
                if place is not None and shapes[place].outline:
                    raise RegraftError("This object has an outline, which the page cannot move. Draw it again.")
                annotation |= _geometry(box["box"], size)
            if not old.is_finished:
                annotation.pop(_PROPOSED, None)
            annotations.append(annotation | ({_PROPOSED: True} if box["isProposed"] and not is_finished else {}))
        return Entries(old.image, annotations, is_finished, not is_finished and bool(order["hasProposals"]))

    def _category_ids(self) -> Json:
        """Return each class's id. Roboflow lists an unused parent class, which may have the name of a real one."""
        coco = self._good.coco
        used = {str(each["category_id"]) for each in coco.get("annotations") or ()}
        listed = sorted(coco["categories"], key=lambda each: str(each["id"]) in used)
        ids = {canonical(cell_text(each["name"])): each["id"] for each in listed}
        unsaved = [name for name in self._unsaved_classes if name not in ids]
        return ids | dict(zip(unsaved, _free_ids([*used, *self._good.names]), strict=False))

    def _save(self, image: int, drawing: Entries | None) -> None:
        coco, old = dict(self._good.coco), self._drawing(image)
        added = [(name, own) for name, own in self._category_ids().items() if str(own) not in self._good.names]
        coco["categories"] = [*coco["categories"], *({"id": own, "name": name} for name, own in added)]
        images, annotations = ([old.image], old.annotations) if old else ([], [])
        drafts = [each for each in coco.pop(_UNFINISHED, []) if not (old and each["image"] is old.image)]
        new_images, new_annotations = [], []
        if drawing and drawing.is_finished:
            new_images = _with_ids([drawing.image], coco["images"], images)
            owned = [each | {"image_id": new_images[0]["id"]} for each in drawing.annotations]
            new_annotations = _with_ids(owned, coco.get("annotations") or [], annotations)
        elif drawing:
            drafts.append(
                {"image": drawing.image, "annotations": drawing.annotations, _PROPOSED: drawing.has_proposals}
            )
        coco["images"] = _replaced(coco["images"], images, new_images)
        coco["annotations"] = _replaced(coco.get("annotations") or [], annotations, new_annotations)
        version = self._indexed(coco | ({_UNFINISHED: drafts} if drafts else {}))
        if version.entries.keys() | {image} != self._good.entries.keys() | {image}:
            raise RegraftError(
                f"{self.path.name} names its images by other paths. Write those below {self.folder.path}."
            )
        self._file.write(json.dumps(version.coco, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._take(version)

    def _reload(self) -> None:
        self._take(self._parsed(self._file.content))

    def _take(self, version: _Version) -> None:
        self._good = version
        finished = dict.fromkeys(image for image, entries in version.entries.items() if entries.is_finished)
        self.done = dict.fromkeys(image for image in self.done if image in finished) | finished

    def _parsed(self, content: bytes | None) -> _Version:
        try:
            version = self._indexed(json.loads(content or '{"images": [], "annotations": [], "categories": []}'))
            for image, entries in version.entries.items():
                for each in entries.annotations:
                    shape = shape_of(
                        each, f"{self.names[image]} in {self.path}", version.names[str(each["category_id"])]
                    )
                    if len(shape.box) != 4 or shape.degrees:
                        raise RegraftError(f"An object of {shape.place} has no upright box. Choose another --out.")
        except (*MALFORMED, RecursionError) as error:
            raise RegraftError(f"{self.path} is not a whole COCO file ({error}). Mend it, or choose another.") from None
        return version

    def _indexed(self, coco: Json) -> _Version:
        names = {str(each["id"]): cell_text(each["name"]) for each in coco["categories"]}
        owned = defaultdict(list)
        for each in coco.get("annotations") or ():
            if str(each["category_id"]) in names:  # `fit` skips the others
                owned[str(each["image_id"])].append(each)
        listed = [Entries(each, owned[str(each["id"])], is_finished=True) for each in coco["images"]]
        if len({str(each.image["id"]) for each in listed}) < len(listed):
            raise RegraftError(f"Two images in {self.path} share an id. Give each its own.")
        drafts = [
            Entries(each["image"], each["annotations"], False, each[_PROPOSED]) for each in coco.get(_UNFINISHED, ())
        ]
        version = _Version(coco, names, {}, [])
        written = [each.image["file_name"].replace("\\", "/") for each in (*listed, *drafts)]
        try:
            files = locate_images(written, self.folder.path, self.path)
        except RegraftError as error:  # its cure names a flag of `fit`
            cause = str(error).partition(" Name the folder")[0]
            raise RegraftError(f"{cause} Name the folder that holds the images, or choose another --out.") from None
        for entries, name, file in zip((*listed, *drafts), written, files, strict=True):
            if (image := self.positions.get(os.path.abspath(file))) is None:
                version.strangers.append(name)
            elif version.entries.setdefault(image, entries) is not entries:
                raise RegraftError(f"{self.path} lists {name} twice. Keep one of its entries.")
        return version


def _geometry(written: list[float], size: tuple[int, int]) -> Json:
    x, y, width, height = numbers = [float(number) for number in written]
    box = upright_box(StatedBox(Shape("", "", (x, y, width, height)), size, None))
    if box is None or not all(map(math.isfinite, numbers)):
        raise RegraftError("That box covers no part of the image. Draw it again.")
    return {"bbox": [round(number, 2) for number in box], "area": round(box[2] * box[3], 2)}


def _free_ids(taken: Iterable[str]) -> Iterator[int]:
    return count(max((int(each) for each in taken if each.isdecimal()), default=0) + 1)


def _with_ids(new: list[Json], present: list[Json], replaced: list[Json]) -> list[Json]:
    """Return the new entries, each with its own id if no other entry has that, and else with a free one."""
    gone = set(map(id, replaced))
    taken = {str(each.get("id")) for each in present} - {str(each.get("id")) for each in present if id(each) in gone}
    free = _free_ids(str(each.get("id")) for each in (*present, *new))
    return [each if "id" in each and str(each["id"]) not in taken else each | {"id": next(free)} for each in new]


def _replaced(entries: list[Json], old: list[Json], new: list[Json]) -> list[Json]:
    """Return the entries with the new ones in the places of the old, and any more at the end."""
    gone, rest = set(map(id, old)), iter(new)
    return [*filter(None, [next(rest, None) if id(each) in gone else each for each in entries]), *rest]
