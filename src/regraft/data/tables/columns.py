"""A table of any source, and the names of its columns.

Every kind of table becomes a `Table` first, so files, DataFrames and Hugging Face datasets all follow the same rules.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft.core.errors import RegraftError, quoted, some
from regraft.core.text import canonical
from regraft.data.tables.label_cells import cell_text, mark_in

ONE_HOT_TABLE = "_classes.csv"
# Usual column names, without case and punctuation. A later group counts only where no earlier one is there.
_IMAGE_NAMES = (
    {"file", "filename", "filepath", "path", "image", "imagename", "imagefile", "imagepath", "img", "fname", "photo"},
    {"files", "filenames", "filepaths", "paths", "images", "imagefilename", "imgname", "imgpath", "imageurl"},
    {"imageid", "id", "name"},
    {"url", "imgid", "idcode", "picture"},
)
_LABEL_NAMES = (
    {"label", "labels", "class", "classname", "category", "target"},
    {"value", "choice", "choices", "tag", "tags", "classes", "categories", "groundtruth", "labelname"},
)


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named, if any, and what the task takes a label to be."""

    image: str | None = None
    label: str | None = None
    group: str | None = None
    several_labels: bool = False
    holds_numbers: bool = False  # if so, -1 is a value, and does not mark an unlabelled image

    def image_candidates(self, header: Sequence[str]) -> list[int]:
        """Return the positions of the columns that may hold the image."""
        return columns_called(header, self.image, _IMAGE_NAMES)

    def label_candidates(self, header: Sequence[str]) -> list[int]:
        """Return the positions of the columns that may hold the label, as `label_2` may beside `label`."""
        found = columns_called(header, self.label, _LABEL_NAMES)
        if self.label is None and found:
            key = column_key(header[found[0]])
            rival = re.compile(rf"{key}\d|(corrected|new|final|second(ary)?|other|extra){key}s?")
            found += [i for i, name in enumerate(header) if rival.fullmatch(column_key(name))]
        return found


ANY_COLUMNS = Columns()


@dataclass(frozen=True)
class Table:
    """Named columns of values, from any source."""

    origin: str  # the file, or words such as "the given DataFrame"
    header: Sequence[str]
    column: Callable[[int], Sequence[Any]]  # the values at a position of the header, read only when they are needed
    row_numbers: Sequence[int]
    row_word: str = "row"  # "line" in a text file
    kind: str = "a table"
    class_names: Mapping[str, Sequence[object]] = field(default_factory=dict)  # for class numbers; () if it holds names
    bulky: frozenset[int] = frozenset()  # columns of images or arrays, which are not read just to see what they hold
    split: str = ""  # of every row, where the name of a sheet states it
    unused: tuple[str, ...] = ()
    marks_unlabelled_by_minus_one: bool = False  # as Hugging Face's data sets do
    has_semicolons: bool = False  # as in countries where 1.075 is a thousand and seventy-five

    @classmethod
    def of_records(cls, origin: object, records: Sequence[Mapping[str, Any]], **details: Any) -> "Table":
        """Return a table with a row for each mapping, and a column for each key that any of them has."""
        header = list(dict.fromkeys(key for record in records for key in record))
        details.setdefault("row_numbers", range(1, len(records) + 1))
        return cls(str(origin), header, lambda i: [record.get(header[i]) for record in records], **details)

    def place(self, row: int) -> str:
        """Return where a row stands, such as "line 7"."""
        return f"{self.row_word} {self.row_numbers[row]}"

    def texts(self, position: int) -> list[str]:
        """Return a column's values as text."""
        return [cell_text(value) for value in self.column(position)]

    def names(self, positions: Iterable[int]) -> str:
        """Return the names of some columns for a message."""
        return some(quoted(self.header[i]) for i in positions)

    def is_yes_or_no(self, position: int) -> bool:
        """Return whether a column holds only 1 and 0, or words for them."""
        texts = set(self.texts(position))
        return texts != {""} and all(mark_in(text) in (0, 1) for text in texts)


class UnclearColumnsError(RegraftError):
    """A table has no columns that are clearly the image and its label, so it may not be a label table at all."""

    def __init__(self, origin: object, header: Sequence[str], advice: str = "") -> None:
        shown = some(map(quoted, header), 20) or "none"
        super().__init__(
            f"It is unclear which columns of {origin} hold the image and its label. Its columns are: {shown}. "
            "Choose with --image-column and --label-column, or make its first row a header such as file,label."
            + (advice and f" {advice}")
        )


def column_key(name: str) -> str:
    """Return a column's name without case, spaces and punctuation."""
    return re.sub(r"[\s_.-]", "", canonical(name).casefold())


def is_prediction_table(header: Sequence[str]) -> bool:
    """Return whether `predict` wrote a table with this header."""
    return {"file", "unfamiliar", "error"} <= set(header)


def image_column(table: Table, columns: Columns) -> int:
    """Return the position of the column of images, or stop if it is unclear."""
    found = columns.image_candidates(table.header)
    if len(found) > 1:  # a one-hot table may have a class called "photo"
        found = [i for i in found if i in table.bulky or not table.is_yes_or_no(i)]
    if len(found) != 1:
        raise UnclearColumnsError(table.origin, table.header)
    return found[0]


def columns_called(header: Sequence[str], chosen: str | None, usual: Sequence[set[str]] = ()) -> list[int]:
    """Return the positions of the columns with the chosen name, or if none is chosen, with a usual one."""
    if chosen is not None and header.count(chosen) == 1:
        return [header.index(chosen)]
    for names in usual if chosen is None else ({column_key(chosen)},):
        found = [i for i, name in enumerate(header) if column_key(name) in names]
        if found:
            return found
    return []
