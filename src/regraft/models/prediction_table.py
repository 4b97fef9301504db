"""Predictions and other tables as CSV, whose text stays text in a spreadsheet, or as JSON lines."""

import csv
import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import TextIO

from regraft.base.text import printable, shield_cell
from regraft.models.model import Prediction

_COLUMNS = [column.name for column in fields(Prediction)]


def write_csv(predictions: Iterable[Prediction], out: TextIO) -> None:
    write_table(_COLUMNS, ([getattr(row, column) for column in _COLUMNS] for row in predictions), out)


def write_table(header: Sequence[str], rows: Iterable[Sequence[str | float | bool | None]], out: TextIO) -> None:
    table = csv.writer(out, lineterminator="\n")
    table.writerow(header)
    table.writerows([_cell(value, out.isatty()) for value in row] for row in rows)


def write_json_lines(predictions: Iterable[Prediction], out: TextIO) -> None:
    out.writelines(json.dumps({column: getattr(row, column) for column in _COLUMNS}) + "\n" for row in predictions)


def _cell(value: str | float | bool | None, to_terminal: bool) -> str:
    if isinstance(value, str):
        return shield_cell(printable(value) if to_terminal else value)
    return "" if value is None else str(value).lower() if isinstance(value, bool) else f"{value:.4f}"
