"""What the columns of a label table mean: the image, its label, its group and its split.

Every kind of table becomes a `Table` first, so files, DataFrames and Hugging Face datasets all follow these rules.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft.core.errors import RegraftError, some, unknown
from regraft.core.text import canonical
from regraft.data.split_names import split_in, split_named, words_of
from regraft.data.tables.label_cells import (
    NO_TAGS,
    cell_text,
    label_cells,
    label_text,
    one_hot_cells,
    without_minus_one,
    yes_or_no,
)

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
_SPLIT_COLUMNS = {"split", "splits", "datasplit", "splitname", "traintest", "traintestsplit", "partition"}
_LIKELY_SPLIT_COLUMNS = {"set", "subset", "dataset", "phase", "usage", "use", "mode", "fold"}
_MOST_SPLIT_VALUES = 10
_NO_SPLIT = {"", "unassigned", "default"}
_FOLD_COLUMN = re.compile(r"(k|cv)?folds?(id|number)?")
# Columns that give way to any other as the label: row numbers and Label Studio's bookkeeping.
_NOT_LABELS = {"unnamed:0", "index", "id", "imageid"}
_NOT_LABELS |= {"annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"}
_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks", "width", "height", "date"}
_CAPTIONS = {"text", "caption", "prompt"}  # in Hugging Face's metadata files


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
        return _matching(header, self.image, _IMAGE_NAMES)

    def label_candidates(self, header: Sequence[str]) -> list[int]:
        """Return the positions of the columns that may hold the label."""
        return _matching(header, self.label, _LABEL_NAMES)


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
    class_names: Mapping[str, Sequence[object]] = field(default_factory=dict)  # of the columns that hold class numbers
    bulky: frozenset[int] = frozenset()  # columns of images or arrays, which are not read just to see what they hold
    split: str = ""  # of every row, where the name of a sheet states it
    unused: tuple[str, ...] = ()
    marks_unlabelled_by_minus_one: bool = False  # as Hugging Face's data sets do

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


@dataclass(frozen=True)
class Labelling:
    """What a table says of each of its rows. An empty text means that it says nothing."""

    labels: list[str]
    groups: list[str]
    splits: list[str]
    columns_used: str  # in words, for the user
    unused: tuple[str, ...]


class UnclearColumnsError(RegraftError):
    """A table has no columns that are clearly the image and its label, so it may not be a label table at all."""

    def __init__(self, origin: object, header: Sequence[str], advice: str = "") -> None:
        shown = some((f"'{name[:40]}'" for name in header), 20) or "none"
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
        found = [i for i in found if i in table.bulky or not _is_yes_or_no(table, i)]
    if len(found) != 1:
        raise UnclearColumnsError(table.origin, table.header)
    return found[0]


def without_labels(table: Table) -> Labelling:
    """Return the labelling for work that wants only a table's images."""
    nothing = [""] * len(table.row_numbers)
    return Labelling(labels=nothing, groups=nothing, splits=nothing, columns_used="images only", unused=())


def read_labelling(table: Table, image: int, columns: Columns, labels_optional: bool = False) -> Labelling:
    """Return each row's label, group and split. `image` is the position of the column of images.

    With `labels_optional`, a table without a usual label column is unlabelled, and no other column is guessed.
    """
    header, empty = table.header, [""] * len(table.row_numbers)
    group = _matching(header, columns.group, ())
    if columns.group is not None and len(group) != 1:
        raise unknown(f"single column of {table.origin} called", columns.group, header)
    is_roboflow = table.origin.endswith(ONE_HOT_TABLE) and columns.label is None  # its classes may have any name
    label = [] if is_roboflow else [i for i in columns.label_candidates(header) if i != image]
    others = [i for i in range(len(header)) if i not in (image, *label, *group, *table.bulky)]
    split_columns, splits = ([], empty) if is_roboflow else _stated_splits(table, others, has_label=bool(label))
    others = [i for i in others if i not in split_columns]

    if not label and columns.label is None:
        label = [i for i in others if header[i]] if is_roboflow else _unnamed_labels(table, others, labels_optional)
        is_one_hot = is_roboflow or len(label) > 1
    else:
        is_one_hot = False
    if is_one_hot and label:
        labels = _one_hot_labels(table, label, columns.several_labels)
        label_words = f"labels one-hot in {_quoted(table, label)}"
    elif len(label) == 1:
        names = table.class_names.get(header[label[0]])
        values = table.column(label[0])
        if table.marks_unlabelled_by_minus_one and not (
            columns.holds_numbers or column_key(header[label[0]]) == "value"
        ):
            values = without_minus_one(values)
        labels = label_cells(values, table.origin, names, columns.several_labels)
        label_words = f"labels in {_quoted(table, label)}"
    elif not label and labels_optional and columns.label is None and not table.class_names:
        labels, label_words = empty, "no labels"
    else:
        raise UnclearColumnsError(table.origin, header)
    if columns.several_labels:
        labels = _empty_as_no_tags(table, labels, splits)

    used = [f"images in {_quoted(table, [image])}", label_words]
    if split_columns:
        used.append(f"splits in {_quoted(table, split_columns)}")
    if group:
        used.append(f"groups in {_quoted(table, group)}")
    rest = [i for i in range(len(header)) if i not in (image, *label, *group, *split_columns)]
    unused = [f"column '{header[i]}'" for i in rest if header[i]]
    unused += [f"column {i + 1}, which has no name" for i in rest if not header[i] and any(table.texts(i))]
    return Labelling(
        labels=labels,
        groups=[label_text(text) for text in table.texts(group[0])] if group else empty,
        splits=splits,
        columns_used=", ".join(used),
        unused=(*unused, *table.unused),
    )


def _matching(header: Sequence[str], chosen: str | None, usual: tuple[set[str], ...]) -> list[int]:
    if chosen is not None and header.count(chosen) == 1:
        return [header.index(chosen)]
    for names in usual if chosen is None else ({column_key(chosen)},):
        found = [i for i, name in enumerate(header) if column_key(name) in names]
        if found:
            return found
    return []


def _quoted(table: Table, positions: Sequence[int]) -> str:
    return some(f"'{table.header[i]}'" for i in positions)


def _is_yes_or_no(table: Table, position: int) -> bool:
    texts = set(table.texts(position))
    return texts != {""} and all(yes_or_no(text) is not None for text in texts)


def _unnamed_labels(table: Table, others: list[int], labels_optional: bool) -> list[int]:
    """Return the label's columns in a table without a usual name for it: several one-hot ones, or the only one left."""
    if os.path.basename(table.origin).startswith("metadata."):
        others = [i for i in others if column_key(table.header[i]) not in _CAPTIONS]
    left = others if len(others) == 1 else [i for i in others if column_key(table.header[i]) not in _NOT_LABELS]
    left = [i for i in left if table.header[i]]
    filled = [i for i in left if any(table.texts(i))]
    if len(filled) < 2:
        left = filled or left
        return left if len(left) == 1 and not labels_optional else []
    # One stray cell does not hide a one-hot column: reading it then names that cell.
    marks = [i for i in left if _share_of_yes_or_no(table, i) > 0.7]
    rivals = [i for i in filled if i not in marks and _may_be_labels(table, i)]
    if len(set(marks) & set(filled)) < 2:
        return []
    if rivals and not labels_optional:
        raise UnclearColumnsError(
            table.origin,
            table.header,
            f"If {_quoted(table, marks)} mark the classes with 1 and 0, delete {_quoted(table, rivals)}.",
        )
    return [] if rivals else marks


def _share_of_yes_or_no(table: Table, position: int) -> float:
    """Return the share of a column's filled cells that say yes or no, which is 1 for an empty column."""
    counts = Counter(filter(None, table.texts(position)))
    strays = sum(count for text, count in counts.items() if yes_or_no(text) is None)
    return 1 - strays / max(1, counts.total())


def _may_be_labels(table: Table, position: int) -> bool:
    """Return whether a column could hold the labels, as remarks, a constant or a text of its own in each row cannot."""
    if column_key(table.header[position]) in _REMARKS:
        return False
    distinct = set(table.texts(position))
    has_fractions = any(re.fullmatch(r"-?\d+[.,]\d+", text) for text in distinct)
    return has_fractions or 1 < len(distinct) < len(table.row_numbers)


def _one_hot_labels(table: Table, positions: list[int], several_labels: bool) -> list[str]:
    rows = list(zip(*(table.texts(i) for i in positions), strict=True))
    for row, cells in enumerate(rows):
        for cell in cells:
            if yes_or_no(cell) is None:
                raise RegraftError(
                    f"{table.place(row).capitalize()} of {table.origin} holds '{cell}' where 0 or 1 belongs. "
                    "Correct it."
                )
    return one_hot_cells(rows, [table.header[i] for i in positions], several_labels)


def _empty_as_no_tags(table: Table, labels: list[str], splits: list[str]) -> list[str]:
    """Return the labels with an empty list for each empty cell, but for failed predictions and unlabelled splits."""
    errors = table.texts(table.header.index("error")) if "error" in table.header else [""] * len(labels)
    labelled_splits = {split for split, label in zip(splits, labels, strict=True) if label}
    return [
        label or (NO_TAGS if split in labelled_splits and not error else "")
        for label, split, error in zip(labels, splits, errors, strict=True)
    ]


def _stated_splits(table: Table, others: list[int], has_label: bool) -> tuple[list[int], list[str]]:
    """Return the columns that state the splits, and each row's split."""
    by_name = {i: _splits_by_name(table, i) for i in others}
    stated = {i: splits for i, splits in by_name.items() if splits}
    if len({tuple(splits) for splits in stated.values()}) > 1:
        raise RegraftError(f"The columns {_quoted(table, list(stated))} of {table.origin} all state splits. Keep one.")
    if stated:
        return list(stated), next(iter(stated.values()))

    flagged = {i: _flagged_split(table, i, has_label) for i in others}
    flags = {i: split for i, split in flagged.items() if split}
    if flags:
        splits = ["test" if "train" in flags.values() else "train"] * len(table.row_numbers)
        for i in sorted(flags, key=lambda i: flags[i] != "train"):  # a row with two marks is not trained on
            splits = [flags[i] if yes_or_no(cell) else own for cell, own in zip(table.texts(i), splits, strict=True)]
        return list(flags), splits

    for i in others:
        if _FOLD_COLUMN.fullmatch(column_key(table.header[i])) and len(set(table.texts(i))) > 1:
            raise RegraftError(
                f"The column '{table.header[i]}' of {table.origin} holds folds, and it is unclear which to test on. "
                "Name one: add a column 'split' that says test in its rows. Or delete the column to train on all."
            )
    return [], [""] * len(table.row_numbers)


def _splits_by_name(table: Table, position: int) -> list[str] | None:
    """Return each row's split if the column holds names of splits, or None if it holds something else."""
    name = table.header[position]
    if name in table.class_names:
        cells = label_cells(table.column(position), table.origin, table.class_names[name])
    else:
        cells = table.texts(position)
    values = {cell for cell in cells if cell.casefold() not in _NO_SPLIT}
    is_called_split = column_key(name) in _SPLIT_COLUMNS
    if not values or (len(values) > _MOST_SPLIT_VALUES and not is_called_split):
        return None
    clear = {split_named(value) for value in values} - {None}
    is_called_split |= bool(clear) and column_key(name) in _LIKELY_SPLIT_COLUMNS
    if not is_called_split and clear <= {"validation"}:  # a status column may well say "valid"
        return None
    splits = {value: split_named(value) or split_in(value) for value in values}
    strange = sorted(value for value, split in splits.items() if split is None)
    if not strange:
        return [splits.get(cell) or "" for cell in cells]
    if not is_called_split and len(clear) < 2:  # "train" among "bus" and "car"
        return None
    raise RegraftError(
        f"The column '{name}' of {table.origin} seems to state splits, but holds {some(map(repr, strange))}. "
        "Write train, val or test in each row, or delete the column."
    )


def _flagged_split(table: Table, position: int, has_label: bool) -> str | None:
    """Return the split that a yes-or-no column such as `is_valid` marks. A bare `train` may be a one-hot class."""
    words = words_of(table.header[position])
    has_prefix = words[:1] in (["is"], ["in"], ["for"])
    if not (has_prefix or has_label):
        return None
    split = split_named(" ".join(words[1:] if has_prefix else words))
    if not (split and _is_yes_or_no(table, position)):
        return None
    says_only_valid = words[-1] == "valid" and all(map(yes_or_no, table.texts(position)))
    return None if says_only_valid else split
