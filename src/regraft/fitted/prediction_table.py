"""Predictions as CSV or as JSON lines."""

import csv
import json
from collections.abc import Iterable
from dataclasses import fields
from typing import TextIO

from regraft.base.text import printable, shield_cell
from regraft.fitted.model import Prediction

_COLUMNS = [column.name for column in fields(Prediction)]


def write_csv(predictions: Iterable[Prediction], out: TextIO) -> None:
    table = csv.writer(out, lineterminator="\n")
    table.writerow(_COLUMNS)
    table.writerows([_cell(getattr(row, column), out.isatty()) for column in _COLUMNS] for row in predictions)


def write_json_lines(predictions: Iterable[Prediction], out: TextIO) -> None:
    out.writelines(json.dumps({column: getattr(row, column) for column in _COLUMNS}) + "\n" for row in predictions)


def _cell(value: str | float | bool | None, to_terminal: bool) -> str:
    if isinstance(value, str):
        return shield_cell(printable(value) if to_terminal else value)
    return "" if value is None else str(value).lower() if isinstance(value, bool) else f"{value:.4f}"
