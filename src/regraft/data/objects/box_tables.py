"""A table with a row for each box: the image, the class, and four numbers."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from regraft.core.errors import RegraftError, quoted
from regraft.core.text import canonical, natural_order
from regraft.data.objects.image_paths import locate_images
from regraft.data.objects.stated import (
    CENTRE_AND_SIZE,
    CORNER_AND_SIZE,
    TWO_CORNERS,
    Shape,
    StatedImage,
    StatedSplit,
    StatedSplits,
    contains,
    number_in,
)
from regraft.data.tables.columns import Columns, Table, column_key, columns_called, image_column
from regraft.data.tables.label_cells import mark_in
from regraft.data.tables.labelling import read_labelling
from regraft.data.tables.table_files import read_table_file

_BOX_COLUMNS = {
    TWO_CORNERS: ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "xtl ytl xbr ybr", "left top right bottom"),
    CENTRE_AND_SIZE: ("cx cy w h", "xc yc w h", "xcenter ycenter w h", "centerx centery w h", "xcentre ycentre w h"),
    CORNER_AND_SIZE: ("x y w h", "xmin ymin w h", "x1 y1 w h", "left top w h", "bbox", "box", "bboxes", "boxes"),
}
_SIGN = (
    rb"(?i)x[ _.-]?(min|tl|[01c])|c(enter)?[ _.-]?x|left|box|roi|\bx\b"  # spares reading a large table of other labels
)
_TEXT_SUFFIXES, _PACKED_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl"), (".xlsx", ".parquet")
_ONLY_CLASS = "object"


def is_box_table(path: Path) -> bool:
    """Return whether a file is a table with the columns of a box."""
    suffix = path.suffix.lower()
    if suffix not in _PACKED_SUFFIXES and not (suffix in _TEXT_SUFFIXES and contains(path, _SIGN, 4000)):
        return False
    try:
        return box_columns(read_table_file(path, Columns())[0]) is not None
    except RegraftError:  # reading it as a table of labels will say what is wrong
        return False


def box_columns(table: Table) -> tuple[str, list[int]] | None:
    """Return the convention of a table's boxes, and the positions of their four columns or of the one with all."""
    keys = [column_key(name) for name in table.header]
    short = [
        re.sub(r"^(b?box|bndbox|roi)(?=[^e])", "", key).replace("width", "w").replace("height", "h") for key in keys
    ]
    # Where the image has a `width` too, the box's is the `w` or the `bbox_width`.
    positions = {short[i]: i for i in sorted(range(len(keys)), key=lambda i: keys[i] not in ("width", "height"))}
    for convention, spellings in _BOX_COLUMNS.items():
        for names in map(str.split, spellings):
            if all(name in positions for name in names):
                found = [positions[name] for name in names]
                if len(found) > 1 or any(len(_parted(cell)) >= 4 for cell in table.texts(found[0])):
                    return convention, found
    return None


def read_box_tables(tables: Sequence[Table], folder: Path, columns: Columns) -> StatedSplits:
    """Return the images that the tables name, by split. A row without a box is an image without objects."""
    images, unused = defaultdict(list), list[str]()
    for table in tables:
        convention, positions = box_columns(table) or ("", [])
        if not positions:
            raise RegraftError(f"Only some sheets of {table.origin} have boxes. Give each xmin, ymin, xmax and ymax.")
        sides = [i for i in _size_columns(table) if i not in positions]
        crowds = columns_called(table.header, None, ({"iscrowd", "isgroupof"},))[:1]
        is_crowd = [mark_in(cell) == 1 for cell in table.texts(crowds[0])] if crowds else None
        for i in columns_called(table.header, None, ({"angle", "rotation", "theta"},)):
            if any(re.search("[1-9]", cell) for cell in table.texts(i)):
                raise RegraftError(
                    f"The column {table.names([i])} of {table.origin} turns the boxes, and tools disagree on how. "
                    "Export them as COCO or YOLO, or delete the column if they are upright."
                )
        rest = _without_columns(table, [*positions, *sides, *crowds])
        image, has_classes = image_column(rest, columns), len(rest.header) > 1
        is_as_in_voc = not columns.label_candidates(rest.header) and "name" in rest.header[image + 1 :]
        chosen = replace(columns, label=columns.label or "name") if is_as_in_voc else columns
        labelling = read_labelling(_row_by_row(rest, image), image, chosen, labels_optional=not has_classes)
        unused += labelling.unused
        names = [name.strip().replace("\\", "/") for name in rest.texts(image)]
        if "" in names:
            raise RegraftError(f"In {table.origin}, {table.place(names.index(''))} names no image. Write its name.")
        paths = locate_images(names, folder, Path(table.origin))
        for row, written in enumerate(zip(*(table.texts(i) for i in (*positions, *sides)), strict=True)):
            place = f"{table.place(row)} of {table.origin}"
            cells = written if os.path.isfile(paths[row]) else [""]  # a lost image, or a row of totals, is skipped
            box = _box(cells[: len(positions)], place)
            label = labelling.labels[row] if has_classes else _ONLY_CLASS
            shapes = [Shape(place, label, box, convention, is_crowd=bool(is_crowd and is_crowd[row]))]
            size = _image_size([_number(text or "0", place) for text in cells[len(positions) :]], box)
            stated = StatedImage(paths[row], shapes if box else [], size, group=labelling.groups[row])
            images[labelling.splits[row] or table.split or "train"].append(stated)
    for own in images.values():
        own.sort(key=lambda image: natural_order(canonical(image.path)))  # so that sorting the table changes nothing
    return {split: StatedSplit("tabulated", tables[0].origin, own, unused=unused) for split, own in images.items()}


def _box(cells: Sequence[str], place: str) -> list[float]:
    texts = _parted(cells[0]) if len(cells) == 1 else cells
    if any(texts) and len(texts) != 4:
        raise RegraftError(f"In {place}, the box {quoted(cells[0])} is not four numbers. Give each box a row.")
    return [_number(text, place) for text in texts] if any(texts) else []


def _image_size(sides: Sequence[float], box: Sequence[float]) -> tuple[float, float]:
    """Return the stated size of a row's image, or zeros. Beside two corners, `width` and `height` may be the box's."""
    is_of_box = len(sides) == 2 and bool(box) and all(abs(box[i + 2] - box[i] - sides[i]) <= 1 for i in (0, 1))
    return (sides[0], sides[1]) if len(sides) == 2 and not is_of_box else (0, 0)


def _size_columns(table: Table) -> list[int]:
    keys = [re.sub(r"^(image|img)", "", column_key(name)) for name in table.header]
    return [len(keys) - 1 - keys[::-1].index(side) for side in ("width", "height") if side in keys]


def _without_columns(table: Table, positions: Sequence[int]) -> Table:
    kept = [i for i in range(len(table.header)) if i not in positions]
    bulky = frozenset(kept.index(i) for i in table.bulky if i in kept)
    return replace(table, header=[table.header[i] for i in kept], column=lambda i: table.column(kept[i]), bulky=bulky)


def _row_by_row(table: Table, image: int) -> Table:
    """Return the table as if each box were an image. The rows of one image rightly differ, as in `truncated`."""
    return replace(table, column=lambda i: table.row_numbers if i == image else table.column(i))


def _parted(cell: str) -> list[str]:
    """Return the numbers in a cell such as `[4, 5, 30, 20]`."""
    return [word for word in re.split(r"[\s,;]+", cell.strip("[]() ")) if word]


def _number(text: str, place: str) -> float:
    """A decimal comma is read, unless it could part thousands."""
    return number_in(text.replace(",", ".") if re.fullmatch(r"-?\d+,(?!\d{3}$)\d+|0,\d+", text) else text, place)
