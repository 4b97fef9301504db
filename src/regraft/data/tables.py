"""Label tables as people and spreadsheets save them, read into rows of image name and label."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from regraft.base import limits
from regraft.base.errors import RegraftError, some, unknown
from regraft.base.files import read_text
from regraft.base.text import canonical, unshield_cell

ONE_HOT_TABLE = "_classes.csv"
SPREADSHEET_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30
# Column names, without case and punctuation. The second group counts only where none of the first is there.
_IMAGE_NAMES = (
    {"file", "filename", "filepath", "path", "image", "imagename", "imagefile", "imagepath", "img", "fname", "photo"},
    {"imageid", "id", "name"},
)
_LABEL_NAMES = ({"label", "labels", "class", "classname", "category", "target"},)


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named, if any."""

    image: str | None = None
    label: str | None = None
    group: str | None = None

    def image_candidates(self, header: list[str]) -> list[int]:
        return _matching(header, self.image, _IMAGE_NAMES)

    def label_candidates(self, header: list[str]) -> list[int]:
        return _matching(header, self.label, _LABEL_NAMES)


class Row(NamedTuple):
    line: int
    image: str
    label: str  # empty for an unlabelled image
    group: str


def _key(name: str) -> str:
    return re.sub(r"[\s_.-]", "", canonical(name).casefold())


def _matching(header: list[str], chosen: str | None, usual: tuple[set[str], ...]) -> list[int]:
    if chosen is not None and header.count(chosen) == 1:
        return [header.index(chosen)]
    for names in usual if chosen is None else ({_key(chosen)},):
        if found := [i for i, name in enumerate(header) if _key(name) in names]:
            return found
    return []


def unclear_columns(path: Path, header: list[str]) -> RegraftError:
    shown = some((f"'{name[:40]}'" for name in header), 20) or "none"
    return RegraftError(
        f"It is unclear which columns of {path} hold the image and its label. Its columns are: {shown}. "
        "Choose with --image-column and --label-column, or make its first row a header such as file,label."
    )


def read_rows(path: Path, columns: Columns) -> list[Row]:
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise RegraftError(f"{path} is a spreadsheet. Open it, and save as CSV UTF-8.")
    text = read_text(path, limits.TABLE_BYTES, "CSV")
    separator, header_line, header = _find_header(path, text, columns)
    images, labels = columns.image_candidates(header), columns.label_candidates(header)
    groups = _matching(header, columns.group, ())
    if columns.group is not None and len(groups) != 1:
        raise unknown(f"single column of {path} called", columns.group, header)
    others = [i for i, name in enumerate(header) if name and i not in images + groups]
    one_hot = path.name == ONE_HOT_TABLE and columns.label is None
    if one_hot:  # its class names may be anything, "photo" and "label" included
        images, others = images[:1], [i for i, name in enumerate(header) if name and i not in images[:1] + groups]
    elif not labels and columns.label is None:
        labels = others
    if len(images) != 1 or not (one_hot or (len(labels) == 1 and labels != images)):
        raise unclear_columns(path, header)

    rows = []
    for line, cells in _records(path, text, separator):
        if line <= header_line or cells == header:
            continue
        if len(cells) > len(header):
            raise RegraftError(
                f"Line {line} of {path} has {len(cells)} cells under {len(header)} column names. "
                f'Put "quotes" around text that contains {separator!r}.'
            )
        cells += [""] * (len(header) - len(cells))
        label = _hot_class(path, line, header, cells, others) if one_hot else cells[labels[0]]
        if "\n" in label + cells[images[0]]:
            raise RegraftError(f"A cell that ends on line {line} of {path} spans several lines. Close its quote.")
        group = canonical(cells[groups[0]]) if groups else ""
        rows.append(Row(line, unshield_cell(cells[images[0]]), canonical(unshield_cell(label)), group))
    if not rows:
        raise RegraftError(f"{path} has no rows under its header. Add a row for each image.")
    return rows


def _records(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers, less padding and trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.strip("\0\u200b\ufeff").strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise RegraftError(f"Line {reader.line_num} of {path} is not CSV ({error}). Check its quotes.") from None


def _find_header(path: Path, text: str, columns: Columns) -> tuple[str, int, list[str]]:
    """The first row that names an image column beside another one. A row that names a label column too wins."""
    top = "\n".join(text[:1_000_000].split("\n", _TITLE_LINES)[:_TITLE_LINES])
    rows = [(s, line, cells) for s in _SEPARATORS for line, cells in _records(path, top, s)]
    rows.sort(key=lambda row: (not columns.label_candidates(row[2]), row[1], -len(row[2])))
    for separator, line, cells in rows:
        if len(cells) > 1 and columns.image_candidates(cells):
            return separator, line, cells
    raise unclear_columns(path, max((cells for _, _, cells in rows), key=len, default=[]))


def _hot_class(path: Path, line: int, header: list[str], cells: list[str], class_columns: list[int]) -> str:
    if odd := [cells[i] for i in class_columns if cells[i] not in ("0", "1", "0.0", "1.0", "")]:
        raise RegraftError(f"Line {line} of {path} holds '{odd[0]}' where 0 or 1 belongs. Correct it.")
    hot = [header[i] for i in class_columns if cells[i].startswith("1")]
    if len(hot) > 1:
        raise RegraftError(
            f"Line {line} of {path} gives one image the classes {some(hot)}. Multi-label data is unsupported: keep one."
        )
    return hot[0] if hot else ""
