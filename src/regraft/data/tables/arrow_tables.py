"""Parquet files and DataFrames, each turned into a `Table` through Arrow."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.data.tables.columns import Table

_PANDAS_INDEX = "__index_level_0__"


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    """Turn Arrow's errors inside the block into one that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise RegraftError(f"{path} cannot be read as Parquet ({error}). Download or write it again.") from None


def parquet_table(path: Path) -> Table:
    """Return a Parquet file as a table whose columns are read when they are needed."""
    with reading_parquet(path), pq.ParquetFile(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
    limits.IMAGES.check(rows, path)

    def read(name: str) -> list[Any]:
        with reading_parquet(path), pq.ParquetFile(path) as file:
            return file.read([name]).column(0).to_pylist()

    return replace(_table(str(path), schema, read, rows, kind="Parquet"), marks_unlabelled_by_minus_one=True)


def frame_table(frame: Any) -> Table:
    """Return a DataFrame of pandas or polars, or an Arrow table, as a table."""
    origin = f"the given {type(frame).__name__}"
    limits.IMAGES.check(len(frame), origin)
    try:
        arrow = pa.table(frame)
    except (pa.ArrowException, ValueError):  # Arrow has no type for Path objects, PIL images or mixed columns
        names = list(frame.columns)
        header = [str(name) for name in names]
        return Table(origin, header, cache(lambda i: list(frame[names[i]])), range(len(frame)))
    return _table(origin, arrow.schema, lambda name: arrow[name].to_pylist(), arrow.num_rows, kind="a table")


def is_binary(kind: pa.DataType) -> bool:
    """Return whether the Arrow type holds bytes."""
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def struct_fields(kind: pa.DataType) -> set[str]:
    """Return the names of a struct's fields, and nothing for any other Arrow type."""
    return {field.name for field in kind} if pa.types.is_struct(kind) else set()


def _table(origin: str, schema: pa.Schema, read: Callable[[str], list[Any]], rows: int, kind: str) -> Table:
    fields = [field for field in schema if field.name != _PANDAS_INDEX]
    return Table(
        origin=origin,
        header=[field.name for field in fields],
        column=cache(lambda i: read(fields[i].name)),
        row_numbers=range(rows),
        kind=kind,
        class_names=_class_names(schema),
        bulky=frozenset(i for i, field in enumerate(fields) if pa.types.is_nested(field.type) or is_binary(field.type)),
    )


def _class_names(schema: pa.Schema) -> dict[str, Sequence[object]]:
    """Return the class names that Hugging Face stores with each column of class numbers, or of lists of them."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {name: own[0] if isinstance(own, list) else own.get("feature", own) for name, own in features.items()}
        return {name: feature["names"] for name, feature in inner.items() if "names" in feature}
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}
