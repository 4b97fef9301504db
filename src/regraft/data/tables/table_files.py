"""Table files as people and programs save them, each read into a `Table`."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.core.files import read_text
from regraft.core.text import unshield_cell
from regraft.data.images.reader import IMAGE_SUFFIXES
from regraft.data.split_names import split_named
from regraft.data.tables.arrow_tables import parquet_table
from regraft.data.tables.columns import Columns, Table, UnclearColumnsError
from regraft.data.tables.exports import cvat_table, json_table
from regraft.data.tables.labelling import RegionsOnlyError
from regraft.data.tables.workbooks import read_sheets

Record = tuple[int, list[str]]  # the number of a line or row, and its cells

CLASS_LIST = "synsets.txt"  # the names of the class numbers in `path label` lines, as CVAT writes them
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30  # how far down the header may stand
_LIST_SUFFIXES = {".txt", ".lst"}
_PATH_AND_LABEL = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE)
_NAME_AND_LABEL = re.compile(r"\S+(\s+\S+|(\s+-?\d+)*)")
_FOUR_NUMBERS = re.compile(r"(?<![\w.])(-?[\d.]++[\s,]++){3}-?[\d.]+")


def is_table_file(path: str | Path) -> bool:
    """Return whether the file's extension is that of a table."""
    return Path(path).suffix.lower() in _READERS


def read_table_file(path: Path, columns: Columns) -> list[Table]:
    """Return the table in a file. A workbook with a sheet for each split gives several."""
    tables = _READERS.get(path.suffix.lower(), _read_csv)(path, columns)
    for table in tables:
        if not table.row_numbers:
            raise RegraftError(f"{path} has no rows under its header. Add a row for each image.")
    return tables


def _read_csv(path: Path, columns: Columns) -> list[Table]:
    text = read_text(path, limits.TABLE_BYTES, "CSV")
    if not text.strip():
        raise RegraftError(f"{path} is empty. Check that it was saved.")
    top = "\n".join(text[:1_000_000].split("\n", _TITLE_LINES)[:_TITLE_LINES])
    readings = [(separator, record) for separator in _SEPARATORS for record in _csv_records(path, top, separator)]
    found = _header_among([record for _, record in readings], columns)
    if (found is None or len(readings[found][1][1]) == 1) and (listed := _path_label_lines(path, text, columns)):
        return [listed]
    if found is None:
        raise UnclearColumnsError(path, max((cells for _, (_, cells) in readings), key=len, default=[]))
    separator, header = readings[found]
    records = list(_csv_records(path, text, separator))
    lines = text.split("\n")
    for (before, _), (line, cells) in pairwise(record for record in records if record[0] >= header[0]):
        if any("\n" in cell for cell in cells):  # an open quote would swallow the rows below it
            list(_csv_records(path, "\n".join(lines[before:line]), separator, strictly_after=before))
        if len(cells) > len(header[1]):
            raise RegraftError(
                f"Line {line} of {path} has {len(cells)} cells under {len(header[1])} column names. "
                f'Put "quotes" around text that contains {separator!r}.'
            )
    return [replace(_under_header(path, header, records, "line"), has_semicolons=separator == ";")]


def _csv_records(path: Path, text: str, separator: str, strictly_after: int = 0) -> Iterator[Record]:
    """Yield the rows that hold anything. Text that is a file's part after some line must have no stray quotes."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=bool(strictly_after))
    line = 0
    try:
        for row in reader:
            line = reader.line_num
            if cells := [unshield_cell(cell) for cell in _trimmed(row)]:
                yield line, cells
    except csv.Error as error:
        place = f"Line {strictly_after + line + 1} of {path}"
        raise RegraftError(f"{place} is not CSV ({error}). Close its quote, or shorten its cell.") from None


def _trimmed(row: Sequence[str]) -> list[str]:
    """Return the cells without their padding, and without the empty ones at the end."""
    cells = [cell.strip("\0\u200b\ufeff").strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _header_among(records: Sequence[Record], columns: Columns) -> int | None:
    """Return the position of the header: the first row that names an image column, at best beside a label column."""

    def rank(position: int) -> tuple[bool, bool, int, int]:
        number, cells = records[position]
        return len(cells) == 1, not columns.label_candidates(cells), number, -len(cells)

    candidates = [i for i, (_, cells) in enumerate(records) if columns.image_candidates(cells)]
    return min(candidates, key=rank, default=None)


def _under_header(path: Path, header: Record, records: Sequence[Record], row_word: str) -> Table:
    """Return the table below the header. Repeats of the header, left by joining files, are dropped."""
    header_number, names = header
    body = [(number, cells) for number, cells in records if number > header_number and cells != names]
    width = max(len(cells) for _, cells in [header, *body])
    return Table(
        origin=str(path),
        header=names + [""] * (width - len(names)),
        column=lambda i: [cells[i] if i < len(cells) else "" for _, cells in body],
        row_numbers=[number for number, _ in body],
        row_word=row_word,
    )


def _path_label_lines(path: Path, text: str, columns: Columns) -> Table | None:
    """Return the table in lines such as `images/1.jpg cat`, or None if the text is of another kind."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    header = lines[0][1].split() if lines else []
    if len(header) > 1 and columns.image_candidates(header):
        starts_with_path = columns.image_candidates(header) == [0]
        records = [(n, _words(line, len(header), starts_with_path)) for n, line in lines[1:]]
    elif path.suffix.lower() in _LIST_SUFFIXES and not columns.image_candidates(header):
        header = [columns.image or "file", columns.label or "label"]
        records = [(number, _words(line, 2, starts_with_path=True)) for number, line in lines]
        if not any(len(cells) > 1 or _PATH_AND_LABEL.fullmatch(cells[0]) for _, cells in records):
            return None
        if not all(_PATH_AND_LABEL.fullmatch(line) or _NAME_AND_LABEL.fullmatch(line) for _, line in lines):
            return None
        records = _with_further_columns(path, records)
    else:
        return None
    table = replace(_under_header(path, (0, header), records, "line"), kind="`path label` lines")
    return _with_class_list(table, path.with_name(CLASS_LIST))


def _words(line: str, most: int, starts_with_path: bool) -> list[str]:
    """Return a line's cells, of which the last may hold spaces, as may a path that ends like an image's."""
    match = _PATH_AND_LABEL.fullmatch(line) if starts_with_path else None
    return [match[1], *(match[2] or "").split(maxsplit=most - 2)] if match else line.split(maxsplit=most - 1)


def _with_further_columns(path: Path, records: list[Record]) -> list[Record]:
    """Return lines without a header, less the box that follows each class in Tiny ImageNet. Other boxes stop."""
    if not all(_FOUR_NUMBERS.search(cells[-1]) for _, cells in records):
        return records
    parted = [
        (n, [cells[0], *(cells[-1].split("\t") if "\t" in cells[-1] else cells[-1].split())]) for n, cells in records
    ]
    has_one_box_each = len({cells[0] for _, cells in parted if len(cells) == 6}) == len(parted)
    if not has_one_box_each or not any(re.search(r"[^\W\d]", cells[1]) for _, cells in parted):
        raise RegionsOnlyError(
            f"{path} has no header, and its lines, such as {quoted(' '.join(parted[0][1]))}, may hold boxes or marks. "
            "Add a first line that names the columns, such as: file label xmin ymin xmax ymax"
        )
    return parted


def _with_class_list(table: Table, class_list: Path) -> Table:
    """Return the table with its class numbers named, if a list of the names lies beside it."""
    numbers = [cell.split() for cell in table.texts(1)]
    if not class_list.is_file() or not all(re.fullmatch(r"-1|\d{1,9}", word) for own in numbers for word in own):
        return table
    names = read_text(class_list, limits.TABLE_BYTES, "text").strip().split("\n")
    labels = [int(own[0]) if len(own) == 1 else list(map(int, own)) for own in numbers]
    return replace(
        table,
        column=lambda i: labels if i == 1 else table.column(i),
        class_names={table.header[1]: names},
        kind=f"{table.kind} with the class names of {CLASS_LIST}",
    )


def _read_workbook(path: Path, columns: Columns) -> list[Table]:
    sheets = {name: own for name, rows in read_sheets(path) if (own := _filled_rows(rows))}
    tables = {}
    for name, records in sheets.items():
        found = _header_among(records[:_TITLE_LINES], columns)
        if found is not None:
            tables[name] = _under_header(path, records[found], records, "row")
    if not tables:
        first = next(iter(sheets.values()), [])
        raise UnclearColumnsError(path, max((cells for _, cells in first[:_TITLE_LINES]), key=len, default=[]))
    used = [name for name in tables if split_named(name)]
    if len(used) > 1:
        tables = {name: replace(tables[name], split=split_named(name) or "") for name in used}
    else:
        used = [next(iter(tables))]
    unused = tuple(f"the sheet {quoted(name)}" for name in sheets if name not in used)
    return [replace(tables[name], unused=unused) for name in used]


def _filled_rows(rows: dict[int, dict[int, str]]) -> list[Record]:
    spread = ((n, _trimmed([cells.get(i, "") for i in range(max(cells) + 1)])) for n, cells in sorted(rows.items()))
    return [(number, cells) for number, cells in spread if cells]


def _refuse_spreadsheet(path: Path, columns: Columns) -> list[Table]:
    raise RegraftError(f"{path} is a kind of spreadsheet that regraft cannot read. Open it, and save as CSV UTF-8.")


def _read_json(path: Path, columns: Columns) -> list[Table]:
    """Return the table in JSON or in JSON Lines, which people save under each other's extensions."""
    text = read_text(path, limits.TABLE_BYTES, "JSON")
    if not re.match(r"\s*\{[^\n]*\}\s*\n\s*\{" if path.suffix.lower() == ".json" else r"\s*(?![\s\[])", text):
        return [json_table(path, _parsed(text, str(path)))]
    lines = enumerate(text.split("\n"), 1)
    records = {number: _parsed(line, f"Line {number} of {path}") for number, line in lines if line.strip()}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise RegraftError(f'Line {number} of {path} is not like {{"file": "a.jpg", "label": "cat"}}. Correct it.')
    return [Table.of_records(path, list(records.values()), row_numbers=list(records), row_word="line")]


def _parsed(text: str, subject: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        for key, value in pairs if len(members) < len(pairs) else ():
            if members[key] != value:
                raise RegraftError(f"{subject} gives {quoted(key)} two different values. Keep one of them.")
        return members

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{subject} is not valid JSON ({error}). Correct it, or export it again.") from None


_READERS: dict[str, Callable[[Path, Columns], list[Table]]] = {
    **dict.fromkeys((".csv", ".tsv", *_LIST_SUFFIXES), _read_csv),
    **dict.fromkeys((".xlsx", ".xlsm"), _read_workbook),
    **dict.fromkeys((".xls", ".ods", ".numbers"), _refuse_spreadsheet),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _read_json),
    ".xml": lambda path, _: [cvat_table(path, read_text(path, limits.TABLE_BYTES, "XML"))],
    ".parquet": lambda path, _: [parquet_table(path)],
}
