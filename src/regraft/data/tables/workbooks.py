"""The cells of an Excel workbook, read without letting a small file fill the memory."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.extras import require_extra
from regraft.core.files import unreadable
from regraft.data.tables.label_cells import cell_text

Rows = dict[int, dict[int, str]]  # the text of each filled cell, by its row from 1 and its column from 0

_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_BYTES_A_CELL = 40  # about what a cell takes in a sheet's XML
_ALWAYS_UNPACKED = 20_000_000  # bytes; a smaller workbook may be packed as tightly as it likes


def read_sheets(path: Path) -> list[tuple[str, Rows]]:
    """Return the name and the rows of each sheet. A merged cell's value holds for every row that it spans."""
    require_extra("excel")
    from openpyxl.reader.excel import ExcelReader

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it cannot keep
            reader = ExcelReader(file, read_only=True, data_only=True)
            unpacked = sum(part.file_size for part in reader.archive.infolist() if "/media/" not in part.filename)
            limits.WORKBOOK_BYTES.check(unpacked, path)
            if unpacked > _ALWAYS_UNPACKED:
                limits.WORKBOOK_PACKING.check(unpacked // path.stat().st_size, path)
            reader.read()
            return list(_sheets(reader, path))
    except RegraftError:
        raise
    except PermissionError as error:
        raise unreadable(path, error) from None
    except Exception as error:  # a damaged workbook raises errors of every kind
        raise RegraftError(f"{path} cannot be read as a workbook ({error}). Open it, and save as CSV UTF-8.") from None


def _sheets(reader: Any, path: Path) -> Iterator[tuple[str, Rows]]:
    from openpyxl.utils import range_boundaries

    parts = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
    size = 0  # shared texts, far-off cells and merged ranges all take more room than the file gives them
    for sheet in reader.wb.worksheets:
        sheet.reset_dimensions()  # some programs state them wrongly
        rows: Rows = defaultdict(dict)
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            if texts := {i: cell_text(value) for i, value in enumerate(values) if value is not None}:
                rows[number] = texts
            size += _BYTES_A_CELL * (1 + (len(values) if texts else len(values) // 8)) + sum(map(len, texts.values()))
            limits.WORKBOOK_BYTES.check(size, path)
        last = max(rows, default=0)
        for merged in _MERGED.findall(reader.archive.read(parts[sheet.title])):  # read-only sheets do not list them
            left, top, _, bottom = range_boundaries(merged.decode())
            spanned = range(top + 1, min(bottom, last) + 1)
            text = rows.get(top, {}).get(left - 1, "")
            size += len(spanned) * (_BYTES_A_CELL * left + len(text))
            limits.WORKBOOK_BYTES.check(size, path)
            for number in filter(rows.__contains__, spanned):
                rows[number][left - 1] = text
        yield sheet.title, rows
