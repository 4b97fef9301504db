"""Detections as the rows of a COCO results file."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from PIL import Image

from regraft.base.errors import RegraftError, some
from regraft.base.files import write_bytes
from regraft.base.progress import warn
from regraft.base.text import counted
from regraft.data.annotations import Annotation
from regraft.data.coco import read_coco
from regraft.data.coco_layout import coco_files
from regraft.data.image_set import ImageSet
from regraft.data.reader import Decoded
from regraft.data.sources import Data, open_images
from regraft.tasks.drawing import drawn

Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Listing:
    """Images to detect in, with the ids that a results file must call them and the classes by."""

    images: ImageSet
    ids: Sequence[Any]
    category_ids: dict[str, Any] | None  # None for images without annotations

    def rows(
        self, results: Iterable[tuple[Decoded, list[Annotation]] | str], own_ids: dict[str, Any], draw: Path | None
    ) -> Iterator[Row]:
        ids, failures = own_ids if self.category_ids is None else self.category_ids, []
        for image_id, item, result in zip(self.ids, self.images.items, results, strict=True):
            if isinstance(result, str):
                failures.append(f"{item.name} ({result})")
                continue
            image, things = result
            if draw:
                encoded = io.BytesIO()
                Image.fromarray(drawn(image, things, list(own_ids))).save(encoded, "JPEG", quality=90)
                write_bytes(_free_name(draw, Path(item.name).stem[:150]), encoded.getvalue())
            for thing in things:
                row = {"image_id": image_id, "category_id": ids.get(thing.label, -1), "bbox": list(thing.box)}
                row |= {"score": thing.score, "file": item.name, "label": thing.label}
                yield row | ({"segmentation": thing.mask} if thing.mask else {})
        if len(failures) == len(self.images):
            raise RegraftError(f"No image can be read, starting with {failures[0]}. Check the files.")
        if failures:
            warn(f"{counted(len(failures), 'image')} cannot be read: {some(failures)}.")


def _free_name(folder: Path, stem: str) -> Path:
    path, number = folder / f"{stem}.jpg", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}.jpg"
    return path


def open_listing(data: Data) -> Listing:
    """One annotated split keeps its own ids, so that any scorer takes the results. Other images count from 1."""
    files = coco_files(data[0] if isinstance(data, list | tuple) and len(data) == 1 else data)
    if len(files) == 1:
        truth = read_coco(*files.values())
        return Listing(truth.images, [scene.id for scene in truth.scenes], truth.category_ids)
    images = open_images(data)
    return Listing(images, range(1, len(images) + 1), None)


def write_results(rows: Iterable[Row], out: TextIO) -> None:
    out.write("[")
    for number, row in enumerate(rows):
        out.write(f"{',' if number else ''}\n{json.dumps(row)}")
    out.write("\n]\n")
