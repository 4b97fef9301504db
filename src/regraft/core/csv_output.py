"""Tables written as CSV whose text stays text in a spreadsheet and in a terminal."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from regraft.core.files import atomic
from regraft.core.text import printable, shield_cell

Cell = str | float | bool | None


def write_table(header: Sequence[str], rows: Iterable[Sequence[Cell]], out: TextIO) -> None:
    table = csv.writer(out, lineterminator="\n")
    table.writerow([_cell(name, out.isatty()) for name in header])
    table.writerows([_cell(value, out.isatty()) for value in row] for row in rows)


def save_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        write_table(header, rows, file)


def _cell(value: Cell, to_terminal: bool) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return shield_cell(printable(value) if to_terminal else value)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4f}"
