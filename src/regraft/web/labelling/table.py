"""The CSV table that holds the labels. It is the only record of them, and other programs may edit it meanwhile.

The page changes only the cells that it sets. It takes in what others save, unless that looks like a loss: then it
saves nothing until the person has said which version holds.
"""

import os
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted, some
from regraft.core.files import atomic, read_text, read_versioned, write_json
from regraft.core.text import counted, natural_order, shield_cell
from regraft.data.images.items import RANDOM, TYPICAL
from regraft.data.tables.columns import ANY_COLUMNS, Columns, UnclearColumnsError, columns_called, image_column
from regraft.data.tables.label_cells import (
    NO_TAGS,
    TAG_SEPARATOR,
    label_text,
    listed_tags,
    separator_of,
    tags_cell,
    tags_in,
)
from regraft.data.tables.labelling import RegionsOnlyError, read_labelling
from regraft.data.tables.matching import FileFinder
from regraft.web.labelling.csv_text import CsvText, Row, unquoted
from regraft.web.labelling.images import ImageFolder

_FORMAT = 1
_QUIET_SECONDS = 1.0  # for which another program must have left the table alone before the page writes to it


class Entry(NamedTuple):
    """What the table says of one image."""

    labels: tuple[str, ...] | None = None  # None if nobody has labelled it; empty if it is confirmed to have no tags
    split: str = ""


NO_ENTRY = Entry()
Changes = dict[str, tuple[Entry, Entry]]  # the entry before and after, by the image's name


class Question(NamedTuple):
    """What the person must decide before anything more is saved. The answers are the words on two buttons."""

    text: str
    restore: str
    accept: str
    about: str  # the state of the file, so that an answer cannot apply to a later one


class _Version(NamedTuple):
    """The table at one time. An image goes by its name in the folder, or as it is written if it is not there."""

    csv: CsvText
    names: list[str]  # of each row's image
    entries: dict[str, Entry]
    drawn: Collection[str] = ()  # the images that are marked as picked at random


class LabelTable:
    """A table on disk, and its last good version, which a hidden copy keeps across restarts."""

    def __init__(self, path: Path, folder: ImageFolder, is_tags: bool) -> None:
        self.path = path
        self.is_tags = is_tags
        self.question: Question | None = None
        self._folder = folder
        self._names: dict[str, str] = {}  # by what a cell says
        self._empty = _Version(CsvText.new("file", "labels" if is_tags else "label", "split", "picked"), [], {})
        self._good = self._found = self._empty  # the second is the file's, while there is a question about it
        self._added: set[str] = set()  # the images whose rows the page has made
        self._replaced: dict[str, list[list[str] | None]] = {}  # the labels that an image had before the page's
        self._stamp = ""
        self._quiet_at = 0.0
        if path.exists() and (copy := hidden_beside(path, "copy")).exists():
            with suppress(RegraftError):  # there may be no history yet
                self._good = self._read(copy)
                self._replaced = read_versioned(hidden_beside(path, "history"), _FORMAT)["replaced"]
        self.refresh()

    @property
    def entries(self) -> dict[str, Entry]:
        return self._good.entries

    @property
    def drawn(self) -> Collection[str]:
        return self._good.drawn

    def refresh(self) -> None:
        """Take in what another program has saved, or raise a `question` about it."""
        while (stamp := stamp_of(self.path)) != self._stamp:
            self.question, self._stamp = None, "unread"
            found = self._read(self.path) if stamp else self._empty
            if stamp != stamp_of(self.path):
                continue
            self._found, self.question = found, self._question_on(found, stamp)
            if stamp:
                self._quiet_at = min(time.time(), int(stamp.split()[-1]) / 1e9) + _QUIET_SECONDS
            if self.question is None:
                self._good = found
                self._keep_copy("copy", found)
            self._stamp = stamp

    def settle(self) -> None:
        """Refresh, and wait for a program that is still writing. Stop if the person has a question to answer."""
        self.refresh()
        while (seconds := self._quiet_at - time.time()) > 0:
            time.sleep(seconds)
            self.refresh()
        if self.question:
            raise RegraftError(f"{self.path.name} has changed. Answer the question about it first.")

    def answer(self, about: str, restores: bool) -> None:
        """Put back what the question named, or accept the file as it is. The version that loses is kept aside."""
        self.refresh()
        if not self.question or self.question.about != about:
            raise RegraftError(f"{self.path.name} has changed again since that question.")
        good, found = self._good, self._found
        self._keep_copy("old", found if restores else good)
        if restores:
            self._save(self._restored(found) if found.names else good)
        else:
            self._good = found
            self._keep_copy("copy", found)
        self.question = None

    def change(self, entries: Mapping[str, Entry]) -> Changes:
        """Save new entries for some images, and return what has changed. Call `settle` before choosing them."""
        old = self._good
        entries = {name: entry for name, entry in entries.items() if entry != old.entries.get(name, NO_ENTRY)}
        if not entries:
            return {}
        new, had_row = self._with_entries(old, entries), set(old.names)
        self._save(new)
        self._added |= entries.keys() - had_row
        changes = {name: (old.entries.get(name, NO_ENTRY), new.entries.get(name, NO_ENTRY)) for name in entries}
        replaced = {name: _listed(before) for name, (before, _) in changes.items() if name in had_row}
        for name, labels in replaced.items():
            self._replaced[name] = [*(own for own in self._replaced.get(name, []) if own != labels), labels]
        if replaced:
            write_json(hidden_beside(self.path, "history"), {"format": _FORMAT, "replaced": self._replaced})
        return changes

    def _question_on(self, found: _Version, stamp: str) -> Question | None:
        name, (missing, reverted) = self.path.name, self._losses(found)
        if not missing and not reverted:
            return None
        if not stamp:
            return Question(f"{name} has been moved or deleted. Move it back, or:", "Write it again", "", stamp)
        losses = [f"lacks {counted(len(missing), 'row')} ({some(missing, 3)})"] if missing else []
        if reverted:
            losses.append(f"has the earlier label of {counted(len(reverted), 'image')} ({some(reverted, 3)})")
        text = (
            f"Another program has saved {name}, which now {' and '.join(losses)}. It may still be writing, or have "
            "saved an old copy. Its other edits are kept either way."
        )
        return Question(text, "Put mine back", "I meant that", stamp)

    def _losses(self, found: _Version) -> tuple[list[str], list[str]]:
        """Return the images whose rows have gone, and those that have a label again which the page had replaced."""
        present = set(found.names)
        missing = [name for name in dict.fromkeys(self._good.names) if name not in present]
        reverted = [
            name
            for name, earlier in self._replaced.items()
            if name in present
            and (labels := _listed(found.entries.get(name, NO_ENTRY))) in earlier
            and labels != _listed(self.entries.get(name, NO_ENTRY))
        ]
        return missing, reverted

    def _restored(self, found: _Version) -> _Version:
        """Return what another program has saved, with the rows and labels that it has lost."""
        good, csv = self._good, found.csv
        last = csv.rows[-1]
        if not last.after and any(_starts_with(row, last) for row in good.csv.rows):  # the writer stopped inside a row
            found = self._version(csv.with_rows(list(csv.rows[:-1])))
        missing, reverted = map(set, self._losses(found))
        rows = list(found.csv.rows)
        for name, old in zip(good.names, good.csv.rows, strict=True):
            if name in missing:
                row = Row()
                for column, cell in zip(good.csv.header.values, old.written, strict=False):
                    for position in columns_called(csv.header.values, column):
                        row = csv.with_cell(row, position, unquoted(cell))
                rows.append(row)
        wanted = {name: good.entries.get(name, NO_ENTRY) for name in missing | reverted}
        return self._with_entries(self._version(csv.with_rows(rows)), wanted)

    def _read(self, path: Path) -> _Version:
        if not read_text(path, limits.TABLE_BYTES, "CSV").strip():
            return self._empty
        try:  # the reader's own cures name flags of `fit`
            return self._version(CsvText.read(path, path.read_bytes().decode(errors="replace")))
        except UnclearColumnsError:
            raise RegraftError(f"{path} needs a first row with one column called file, and one called label.") from None
        except RegionsOnlyError:
            raise RegraftError(
                f"{path} holds boxes, which the page cannot draw in a table. Choose another --out."
            ) from None

    def _version(self, csv: CsvText) -> _Version:
        """Return what `fit` would read in a table."""
        table = csv.table(self.path)
        image, header = image_column(table, ANY_COLUMNS), csv.header.values
        label = ANY_COLUMNS.label_candidates(header)
        if not label and len(header) > 1:
            raise RegraftError(f"{self.path} has no column called label. Give that name to its column of labels.")
        read = read_labelling(table, image, Columns(several_labels=self.is_tags), labels_optional=True)
        if any(read.splits) and not columns_called(header, "split"):
            raise RegraftError(
                f"{self.path} states its splits in a column that is not called split. "
                "Give it that name, and write train, validation or test in it."
            )
        names = [self._name_of(row.value(image)) for row in csv.rows]
        # `fit` passes over a split in which no image has a tag yet, but the person has answered for these images.
        cells = [
            NO_TAGS if label and row.value(label[0]) == NO_TAGS else cell
            for row, cell in zip(csv.rows, read.labels, strict=True)
        ]
        separator = separator_of(set(cells), self.path) if self.is_tags else TAG_SEPARATOR
        labels_in = {cell: self._labels_in(cell, separator) for cell in set(cells)}
        entries: dict[str, Entry] = {}
        for name, cell, split in zip(names, cells, read.splits, strict=True):
            labels, first = labels_in[cell], entries.get(name, NO_ENTRY)
            if split == "unlabelled":
                continue
            if first.labels is not None:  # an image may have several rows
                if labels not in (None, first.labels) and not self.is_tags:
                    raise RegraftError(
                        f"{self.path} gives {quoted(name)} a second label. "
                        "Keep one of them, or add --task multilabel if an image can have several labels."
                    )
                labels = sorted_labels([*first.labels, *(labels or ())])
            split = split or first.split or ("" if labels is None else self._folder.usual_split(name))
            if labels is not None or split:
                entries[name] = Entry(labels, split)
        return _Version(csv, names, entries, [own for own, way in zip(names, read.picks, strict=True) if way == RANDOM])

    def _labels_in(self, cell: str, separator: str) -> tuple[str, ...] | None:
        if self.is_tags:
            return sorted_labels(tags_in(cell, separator)) if cell else None
        if listed_tags(cell):
            raise RegraftError(f"{self.path} holds lists of labels, such as {cell}. Add --task multilabel.")
        return None if cell in ("", NO_TAGS) else (cell,)

    @cached_property
    def _finder(self) -> FileFinder:
        return FileFinder(self._folder.path, self._folder.files)

    @cached_property
    def _names_by_file(self) -> dict[str, str]:
        return dict(zip(map(os.path.abspath, self._folder.files), self._folder.names, strict=True))

    def _name_of(self, written: str) -> str:
        if written in self._folder.positions or not written.strip("./\\"):
            return written
        if written not in self._names:
            files = self._finder.find(written, [self.path.parent, Path()]).files
            if len(files) > 1:
                raise RegraftError(f"{quoted(written)} in {self.path} could mean several images. Write its whole path.")
            self._names[written] = self._names_by_file.get(os.path.abspath(files[0]), written) if files else written
        return self._names[written]

    def _with_entries(self, old: _Version, entries: Mapping[str, Entry]) -> _Version:
        """Return the table with new entries, written such that no other row comes to mean something else.

        With tags, one cell can change how the whole column is read. So the ways of joining them are tried in turn.
        """
        wanted, misread = old.entries | dict(entries), list[str]()
        for joint in (";", "|", ",", " ", "") if self.is_tags else (";",):
            try:
                new = self._version(self._edited(old, entries, joint))
            except RegraftError:
                if not self.is_tags or not joint:
                    raise
                continue
            misread = [name for name, own in wanted.items() if new.entries.get(name, NO_ENTRY).labels != own.labels]
            misread += [name for name, own in new.entries.items() if name not in wanted and own.labels is not None]
            if not misread:
                return new
        if not self.is_tags:
            raise RegraftError(f"That would change how {self.path} is read for {some(misread)}. Choose another name.")
        spelt_out = {name: wanted.get(name, NO_ENTRY) for name in [*entries, *misread]}
        spelt_out |= {name: Entry(None, "unlabelled") for name, own in spelt_out.items() if own.labels is None}
        return self._version(self._edited(old, spelt_out, "", rewritten=misread))

    def _edited(
        self, old: _Version, entries: Mapping[str, Entry], joint: str, rewritten: Collection[str] = ()
    ) -> CsvText:
        """Return the text with the cells set that differ from the entries. Without a `joint`, tags are a list."""
        csv = old.csv
        image = image_column(csv.table(self.path), ANY_COLUMNS)
        if not ANY_COLUMNS.label_candidates(csv.header.values):
            csv = csv.with_column("labels" if self.is_tags else "label")
        needs_split = any(own.split not in ("", self._folder.usual_split(name)) for name, own in entries.items())
        if needs_split and not columns_called(csv.header.values, "split"):
            csv = csv.with_column("split")
        label, splits = ANY_COLUMNS.label_candidates(csv.header.values)[0], columns_called(csv.header.values, "split")

        picked = columns_called(csv.header.values, "picked")

        def new_row(name: str) -> Row:
            """Accepted offers are the easy images. The mark keeps `fit` from stating its figure from them."""
            row = csv.with_cell(Row(), image, shield_cell(name))
            is_drawn = entries[name].split == "validation" != self._folder.usual_split(name)
            return csv.with_cell(row, picked[0], RANDOM if is_drawn else TYPICAL) if is_marked else row

        had_row = set(old.names)
        is_marked = picked and all(row.value(picked[0]).casefold() in ("", RANDOM, TYPICAL) for row in csv.rows)
        added = [(name, new_row(name)) for name in entries if name not in had_row]
        rows = []
        for name, row in [*zip(old.names, csv.rows, strict=True), *added]:
            if name in entries:
                before, after = old.entries.get(name, NO_ENTRY), entries[name]
                others = (row.value(i) for i in range(len(row.values)) if i not in (image, label, *splits, *picked))
                if after.labels is None and (name in self._added or name not in had_row) and not any(others):
                    continue
                if after.labels != before.labels or name in rewritten:
                    row = csv.with_cell(row, label, shield_cell(self._cell(after.labels, joint)))
                for split in splits if after.split != before.split else ():
                    is_implied = name in had_row and after.split == self._folder.usual_split(name)
                    row = csv.with_cell(row, split, "" if is_implied and not row.value(split) else after.split)
            rows.append(row)
        return csv.with_rows(rows)

    def _cell(self, labels: tuple[str, ...] | None, joint: str) -> str:
        if labels is None or not self.is_tags:
            return "".join(labels or ())
        if not joint or (not labels and joint == ";"):
            return tags_cell(labels)
        could_be_cut = joint == ";" and len(labels) == 1 and set(labels[0]) & set(", ")
        return joint.join(labels) + (joint if could_be_cut else "")

    def _save(self, version: _Version) -> None:
        check_writable(self.path)
        with atomic(self.path) as partial:
            partial.write_bytes(version.csv.text().encode())
            if stamp_of(self.path) != self._stamp:
                raise RegraftError(f"Another program has just saved {self.path.name}. Do that again.")
        self._good, self._stamp = version, stamp_of(self.path)
        self._keep_copy("copy", version)

    def _keep_copy(self, kind: str, version: _Version) -> None:
        if self.path.exists():
            with atomic(hidden_beside(self.path, kind)) as partial:
                partial.write_bytes(version.csv.text().encode())
                shutil.copymode(self.path, partial)  # it is as private as the table


def hidden_beside(table: Path, kind: str) -> Path:
    return table.with_name(f".{table.name}.{kind}")


def check_writable(path: Path) -> None:
    """Stop at a write-protected table, which an atomic write would replace all the same."""
    if path.exists() and not os.access(path, os.W_OK):
        raise RegraftError(f"{path} is write-protected. Allow writing to it, or choose another --out.")


def sorted_labels(names: list[str]) -> tuple[str, ...]:
    """Return the distinct names in natural order, each in the spelling under which labels are kept."""
    return tuple(sorted({label_text(name) for name in names} - {""}, key=natural_order))


def _listed(entry: Entry) -> list[str] | None:
    return None if entry.labels is None else list(entry.labels)


def _starts_with(row: Row, part: Row) -> bool:
    return "\0".join(row.values).startswith("\0".join(part.values).rstrip("\0"))


def stamp_of(path: Path) -> str:
    """Return a text that changes whenever the file does, and ends in the time of that. It is empty for no file."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
