"""Tables written as CSV whose text stays text in a spreadsheet and in a terminal."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TextIO

from regraft.core.files import atomic
from regraft.core.text import printable, shield_cell

Cell = str | float | bool | None


def write_table(header: Sequence[str], rows: Iterable[Sequence[Cell]], out: TextIO) -> None:
    for row in chain([header], rows):
        line = io.StringIO()
        csv.writer(line).writerow(_cell(value, out.isatty()) for value in row)
        # The writer quotes only the line breaks that its own line ending holds, so it is left with both.
        out.write(line.getvalue().removesuffix("\r\n") + "\n")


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
