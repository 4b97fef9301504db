"""A CSV file's text, in which a cell can be replaced while every other character stays as it is.

Python's `csv` forgets how a cell was quoted and padded, so it cannot write a file back unchanged.
"""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from regraft.core.errors import RegraftError
from regraft.core.text import unshield_cell
from regraft.data.tables.columns import ANY_COLUMNS, Table
from regraft.data.tables.table_files import read_table_file

_SEPARATORS = ",;\t|"
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_TITLE_LINES = 30


@dataclass(frozen=True)
class Row:
    written: tuple[str, ...] = ()  # each cell with its quotes and padding
    values: tuple[str, ...] = ()  # as `fit` reads them
    after: str = ""  # the line break, and any blank lines or repeats of the header below it
    line: int = 0  # in the file as it was read

    def value(self, column: int) -> str:
        return self.values[column] if column < len(self.values) else ""


@dataclass(frozen=True)
class CsvText:
    above: str  # a byte order mark and a title
    separator: str
    header: Row
    rows: tuple[Row, ...] = ()

    @classmethod
    def new(cls, *names: str) -> Self:
        return cls("", ",", Row(names, names, "\n"))

    @classmethod
    def read(cls, path: Path, text: str) -> Self:
        """Return the table in a file that has this text. `fit`'s reader says where its header and rows are."""
        mark = "\ufeff" if text.startswith("\ufeff") else ""
        text = text.removeprefix(mark)
        top = _LINE_BREAK.split(text.rstrip(",;\t| \r\n"), _TITLE_LINES)
        is_header = [bool(ANY_COLUMNS.image_candidates(re.split('[,;\t|"]', line))) for line in top]
        has_rows = any(is_header[:-1]) or not is_header[-1]
        table = read_table_file(path, ANY_COLUMNS)[0] if has_rows else None
        for separator in sorted(_SEPARATORS, key=top[-1].count, reverse=True):
            rows = _rows(text, separator)
            for position, header in enumerate(rows[: len(top)]):
                names = tuple(unquoted(cell).strip() for cell in header.written)
                if names[: len(table.header)] == tuple(table.header) if table else header.line == len(top):
                    above = mark + "".join(_joined(row, separator) for row in rows[:position])
                    body = [replace(header, values=names), *rows[position + 1 :]]
                    header, *body = _only_rows_of(table, body, separator)
                    return cls(above, separator, header, tuple(body))
        raise RegraftError(f"The page cannot tell the cells of {path} apart. Open it, and save as CSV UTF-8.")

    def text(self) -> str:
        return self.above + "".join(_joined(row, self.separator) for row in (self.header, *self.rows))

    def table(self, path: Path) -> Table:
        rows, lines = self.rows, [row.line for row in self.rows]
        return Table(str(path), self.header.values, lambda i: [row.value(i) for row in rows], lines, "line")

    def with_cell(self, row: Row, column: int, text: str) -> Row:
        """Return the row with another text in one cell, which is quoted if it has to be or was before."""
        blanks = ("",) * len(self.header.written)
        written, values = [*row.written, *blanks[len(row.written) :]], [*row.values, *blanks[len(row.values) :]]
        needs_quotes = written[column].startswith('"') or set(text) & set(f'{self.separator}"\r\n')
        written[column] = '"' + text.replace('"', '""') + '"' if needs_quotes else text
        values[column] = unshield_cell(text.strip())
        return replace(row, written=tuple(written), values=tuple(values))

    def with_column(self, name: str) -> Self:
        width = len(self.header.written) + 1
        header = replace(self.header, written=(*self.header.written, name), values=(*self.header.values, name))
        rows = (replace(row, written=row.written + ("",) * (width - len(row.written))) for row in self.rows)
        return replace(self, header=header, rows=tuple(rows))

    def with_rows(self, rows: list[Row]) -> Self:
        """Return the table with these rows. Each ends its line as the header does, unless it has an end already."""
        line_break = _LINE_BREAK.match(self.header.after)
        end = line_break[0] if line_break else "\n"
        header, *ended = (
            row if row.after.endswith(("\r", "\n")) else replace(row, after=row.after + end)
            for row in (self.header, *rows)
        )
        return replace(self, header=header, rows=tuple(ended))


def unquoted(cell: str) -> str:
    return "".join(next(csv.reader([cell], delimiter="\0", skipinitialspace=True), []))


def _rows(text: str, separator: str) -> list[Row]:
    """Return every row of a text, without values. A row's line is its last one, as `csv` counts them."""
    mark = re.escape(separator)
    rows, cells, line = [], [], 1
    for cell, end in re.findall(rf'((?: *"(?:[^"]|"")*+")?[^{mark}\r\n]*)({mark}|\r\n|\r|\n|\Z)', text):
        cells.append(cell)
        line += len(_LINE_BREAK.findall(cell)) if '"' in cell else 0
        if end != separator:
            rows.append(Row(tuple(cells), (), end, line))
            cells, line = [], line + 1
    return rows


def _only_rows_of(table: Table | None, rows: list[Row], separator: str) -> list[Row]:
    """Return the header and the rows that the table has, with their values. Other lines join the row above them."""
    values = {}
    if table:
        values = dict(
            zip(table.row_numbers, zip(*map(table.texts, range(len(table.header))), strict=True), strict=True)
        )
    kept = rows[:1]
    for row in rows[1:]:
        if row.line in values:
            kept.append(replace(row, values=values[row.line]))
        else:
            kept[-1] = replace(kept[-1], after=kept[-1].after + _joined(row, separator))
    return kept


def _joined(row: Row, separator: str) -> str:
    return separator.join(row.written) + row.after
