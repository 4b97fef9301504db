"""The CSV table that holds the labels. It is the only record of them, and other programs may edit it meanwhile."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from regraft.core import limits
from regraft.core.csv_output import write_table
from regraft.core.errors import RegraftError
from regraft.core.files import read_text, write_bytes
from regraft.core.text import natural_order
from regraft.data.tables.columns import Columns, Table, column_key, image_column
from regraft.data.tables.label_cells import TAG_SEPARATOR, label_text, listed_tags
from regraft.data.tables.labelling import read_labelling
from regraft.data.tables.matching import FileFinder
from regraft.data.tables.table_files import read_table_file
from regraft.web.labelling.images import ImageFolder

_COLUMNS = Columns()
_LABELLED_SPLITS = ("train", "validation", "test")


class Entry(NamedTuple):
    """What the table says of one image."""

    labels: tuple[str, ...] | None = None  # None if nobody has labelled it; empty if it is confirmed to have no tags
    split: str = ""


NO_ENTRY = Entry()
Changes = dict[str, tuple[Entry, Entry]]  # the entry before and after, by the image's name


class LabelTable:
    """A table's rows, and the entry that they give for each image.

    `entries` is by the image's name in the folder. A row whose image is not there goes by its name as written.
    """

    def __init__(self, path: Path, folder: ImageFolder, is_tags: bool) -> None:
        self.path = path
        self.is_tags = is_tags
        self.entries: dict[str, Entry] = {}
        self._folder = folder
        self._names_by_file = dict(zip(map(os.path.abspath, folder.files), folder.names, strict=True))
        self._title = ""  # whatever stands above the header
        self._header = ["file", "labels" if is_tags else "label", "split"]
        self._image_column, self._label_column, self._split_column = range(3)
        self._rows: dict[str, list[list[str]]] = {}  # an image may have several
        self._added: set[str] = set()  # the images whose rows were not in the table at the start
        self._history: list[Changes] = []
        self._stamp: tuple[int, ...] | None = None
        self.refresh()

    def refresh(self) -> int:
        """Take in what another program has saved, and return how many entries it had dropped that were put back."""
        stamp = _stamp_of(self.path)
        if stamp is None or stamp == self._stamp:  # a spreadsheet may remove the file for a moment while it saves
            return 0
        own_entries = self.entries
        try:
            self._read()
            lost = self._lost_in_stale_save(own_entries)
            if lost:
                self._write(lost)
            else:
                self._stamp = stamp
        except RegraftError:  # the stamp is still the old one, so the next call reads the file again
            self.entries = own_entries
            raise
        return len(lost)

    def change(self, entries: Mapping[str, Entry]) -> Changes:
        """Save new entries for some images, and return what has changed. If saving fails, nothing has."""
        pairs = {name: (self.entries.get(name, NO_ENTRY), entry) for name, entry in entries.items()}
        changes = {name: (before, after) for name, (before, after) in pairs.items() if before != after}
        if changes:
            self._write({name: after for name, (_, after) in changes.items()})
            self._history.append(changes)
        return changes

    def _lost_in_stale_save(self, own_entries: dict[str, Entry]) -> dict[str, Entry]:
        """Return the entries that a spreadsheet has dropped by saving a table that it opened before they were made.

        The table that it opened is taken to be the one in our history from which the saved one differs least.
        """

        def differs(name: str, entry: Entry) -> bool:
            has_seen_row = entry == NO_ENTRY and name in self._added and name in self._rows
            return has_seen_row or self.entries.get(name, NO_ENTRY) != entry

        differences = fewest = 0
        opened_at = len(self._history)
        for position in reversed(range(len(self._history))):
            for name, (before, after) in self._history[position].items():
                differences += differs(name, before) - differs(name, after)
            if differences < fewest:
                fewest, opened_at = differences, position
        as_opened: dict[str, Entry] = {}
        for changes in reversed(self._history[opened_at:]):
            as_opened |= {name: before for name, (before, _) in changes.items()}
        untouched = {name: own_entries.get(name, NO_ENTRY) for name, old in as_opened.items() if not differs(name, old)}
        return {name: entry for name, entry in untouched.items() if entry != as_opened[name]}

    def _read(self) -> None:
        table = open_table(self.path)
        if table is None:
            self._rows, self.entries = {}, {}
            return
        labels, splits = self._read_header(table)
        columns = [table.texts(position) for position in range(len(table.header))]
        columns += [[""] * len(labels)] * (len(self._header) - len(columns))
        self._rows, self.entries = {}, {}
        for number, cells in enumerate(zip(*columns, strict=True)):
            name = self._name_of(cells[self._image_column], table.place(number))
            row = list(cells)
            entry = Entry(self._labels_in(labels[number], splits[number]), splits[number])
            if self.is_tags and entry == NO_ENTRY:  # beside rows with tags, `fit` would read it as having none
                row[self._split_column] = "unlabelled"
            if entry == Entry(None, "unlabelled"):
                entry = NO_ENTRY
            self._rows.setdefault(name, []).append(row)
            if entry != NO_ENTRY:
                self.entries[name] = self._merged(name, entry, table.place(number))

    def _read_header(self, table: Table) -> tuple[list[str], list[str]]:
        """Find the columns, add those that are missing, and return each row's label cell and split."""
        header = list(table.header)
        self._image_column = image_column(table, _COLUMNS)
        labelling = read_labelling(table, self._image_column, Columns(several_labels=self.is_tags), len(header) == 1)
        label_columns = _COLUMNS.label_candidates(header)
        if not label_columns and len(header) > 1:
            raise RegraftError(f"{self.path} has no column called label. Give that name to its column of labels.")
        split_columns = [position for position, name in enumerate(header) if column_key(name) == "split"]
        if not split_columns and any(labelling.splits):
            raise RegraftError(
                f"{self.path} states its splits in a column that is not called split. "
                "Give it that name, and write train, validation or test in it."
            )
        if self.is_tags and _is_unclear_tags(labelling.labels):
            raise RegraftError(
                f"It is unclear whether the commas and spaces in {self.path} separate tags. "
                "Put ; between tags, or after a tag that stands alone."
            )
        if not label_columns:
            header.append("labels" if self.is_tags else "label")
        self._label_column = label_columns[0] if label_columns else len(header) - 1
        if not split_columns:
            header.append("split")
        self._split_column = split_columns[0] if split_columns else len(header) - 1
        self._header = header
        self._title = _text_above(self.path, table.header)
        return labelling.labels, labelling.splits

    def _labels_in(self, cell: str, split: str) -> tuple[str, ...] | None:
        tags = listed_tags(cell)
        if not self.is_tags:
            if tags is not None:
                raise RegraftError(f"{self.path} holds lists of labels, such as {cell}. Add --task multilabel.")
            return (cell,) if cell else None
        if not cell and split not in _LABELLED_SPLITS:
            return None
        return sorted_labels(re.split(TAG_SEPARATOR, cell if tags is None else ";".join(tags)))

    def _merged(self, name: str, entry: Entry, place: str) -> Entry:
        """Return one entry for an image that may have had a row already."""
        first = self.entries.get(name, NO_ENTRY)
        split = first.split or entry.split
        if first.labels is None or entry.labels is None:
            return Entry(entry.labels if first.labels is None else first.labels, split)
        if first.labels != entry.labels and not self.is_tags:
            raise RegraftError(
                f"{self.path} gives '{name}' a second label on {place}. "
                "Keep one of them, or add --task multilabel if an image can have several labels."
            )
        return Entry(sorted_labels([*first.labels, *entry.labels]), split)

    @cached_property
    def _finder(self) -> FileFinder:
        return FileFinder(self._folder.path, self._folder.files)

    def _name_of(self, written: str, place: str) -> str:
        if written in self._folder.positions or not written.strip("./\\"):
            return written
        files = self._finder.find(written, [self.path.parent, Path()]).files
        if len(files) > 1:
            raise RegraftError(
                f"'{written}' on {place} of {self.path} could mean several images. Write its whole path."
            )
        return self._names_by_file.get(os.path.abspath(files[0]), written) if files else written

    def _write(self, changed: Mapping[str, Entry]) -> None:
        rows, added = dict(self._rows), self._added | (changed.keys() - self._rows.keys())
        for name, entry in changed.items():
            blank = [name if position == self._image_column else "" for position in range(len(self._header))]
            rows[name] = [self._filled(row, entry) for row in rows.get(name, [blank])]
            if entry == NO_ENTRY and name in added and not any(map(self._has_other_cells, rows[name])):
                del rows[name]
        text = io.StringIO()
        text.write(self._title)
        write_table(self._header, (row for own in rows.values() for row in own), text)
        check_writable(self.path)
        write_bytes(self.path, text.getvalue().encode())
        self._stamp = _stamp_of(self.path)
        self._rows, self._added = rows, added
        entries = self.entries | dict(changed)
        self.entries = {name: entry for name, entry in entries.items() if entry != NO_ENTRY}

    def _filled(self, row: list[str], entry: Entry) -> list[str]:
        row = list(row)
        cell = ";".join(entry.labels or ())
        row[self._label_column] = f"{cell};" if self.is_tags and _is_unclear_tags([cell]) else cell
        row[self._split_column] = "unlabelled" if self.is_tags and entry.labels is None else entry.split
        return row

    def _has_other_cells(self, row: list[str]) -> bool:
        own_columns = (self._image_column, self._label_column, self._split_column)
        return any(cell for position, cell in enumerate(row) if position not in own_columns)


def open_table(path: Path) -> Table | None:
    """Return the table in a CSV file, or None if there is no such file or it has no rows yet."""
    if not path.exists():
        return None
    lines = read_text(path, limits.TABLE_BYTES, "CSV").strip().splitlines()
    if not lines or (len(lines) == 1 and _COLUMNS.image_candidates(re.split("[,;\t]", lines[0]))):
        return None
    return read_table_file(path, _COLUMNS)[0]


def check_writable(path: Path) -> None:
    """Stop at a write-protected table, which an atomic write would replace all the same."""
    if path.exists() and not os.access(path, os.W_OK):
        raise RegraftError(f"{path} is write-protected. Allow writing to it, or choose another --out.")


def sorted_labels(names: list[str]) -> tuple[str, ...]:
    """Return the distinct names in natural order, each in the spelling under which labels are kept."""
    return tuple(sorted({label_text(name) for name in names} - {""}, key=natural_order))


def _is_unclear_tags(cells: Sequence[str]) -> bool:
    """Return whether `fit` would cut these cells at their commas or spaces, for want of any other separator."""
    has_separator = any(re.search(TAG_SEPARATOR, cell) or listed_tags(cell) for cell in cells)
    return not has_separator and any(set(cell) & set(", ") for cell in cells)


def _stamp_of(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _text_above(path: Path, header: Sequence[str]) -> str:
    """Return the lines above the header, with the byte order mark by which Excel knows UTF-8."""
    text = path.read_text(encoding="utf-8")
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    lines = text.removeprefix(mark).splitlines(keepends=True)
    position = next((number for number, line in enumerate(lines) if all(name in line for name in header)), 0)
    return mark + "".join(line for line in lines[:position] if not line.startswith("sep="))
