"""Parquet files as the Hugging Face hub lays them out.

Parquet gives up its rows only a group at a time, and training wants them in random order. So the encoded images are
streamed once into a flat file in the cache, where any of them is one slice away.
"""

import json
import mmap
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from regraft.base import cache, limits
from regraft.base.errors import RegraftError
from regraft.base.files import atomic
from regraft.base.text import canonical
from regraft.data.folders import SPLIT_NAMES
from regraft.data.image_set import ImageSet, class_name
from regraft.data.items import FileItem, Item
from regraft.data.tables import Columns, unclear_columns


def read_shards(root: Path, files: list[Path], columns: Columns, labelled: bool = True) -> dict[str, ImageSet]:
    """The splits that the files make up. A file whose name and folders state none is training data."""
    shards = defaultdict(list)
    for file in files:
        words = re.findall("[a-z]+", file.relative_to(root).as_posix().casefold())
        split = next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "train")
        split = split if root.is_dir() else "train"  # a file that is named by itself is the data, whatever its name
        try:
            shards[split].append(_read_shard(file, columns, labelled))
        except (pa.ArrowException, OSError) as error:
            raise RegraftError(f"{file} cannot be read as Parquet ({error}). Download or write it again.") from None
    return {
        split: ImageSet.joined(parts, parts[0].origin if len(parts) == 1 else root) for split, parts in shards.items()
    }


@dataclass(frozen=True)
class _Spool:
    name: str
    key: str
    content: mmap.mmap
    ends: np.ndarray


@dataclass(frozen=True, slots=True)
class _RowItem:
    spool: _Spool
    row: int

    @property
    def name(self) -> str:
        return f"{self.spool.name}#{self.row}"

    def content(self) -> bytes:
        start, end = self.spool.ends[self.row : self.row + 2]
        return self.spool.content[start:end]

    def stamp(self) -> str:
        return f"{self.spool.key} {self.row}"


def _read_shard(file: Path, columns: Columns, labelled: bool) -> ImageSet:
    shard = pq.ParquetFile(file)
    limits.IMAGES.check(shard.metadata.num_rows, file)
    header = shard.schema_arrow.names
    images, labels = columns.image_candidates(header), columns.label_candidates(header) if labelled else []
    if columns.image is None:
        images = [i for i, field in enumerate(shard.schema_arrow) if _fields(field.type) >= {"bytes", "path"}] or images
    unnamed_label = labelled and not labels and (columns.label is not None or _class_label_columns(shard))
    if len(images) != 1 or len(labels) > 1 or unnamed_label:
        raise unclear_columns(file, header)
    items = _items(file, shard, header[images[0]])
    names = _class_names(file, shard, header[labels[0]]) if labels else [None] * len(items)
    return ImageSet.of(file, items, names)


def _fields(kind: pa.DataType) -> set[str]:
    return {field.name for field in kind} if pa.types.is_struct(kind) else set()


def _class_label_columns(shard: pq.ParquetFile) -> dict[str, list[str]]:
    try:
        features = json.loads(shard.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {column: feature["names"] for column, feature in features.items() if "names" in feature}
    except (KeyError, TypeError, ValueError):
        return {}


def _class_names(file: Path, shard: pq.ParquetFile, column: str) -> list[str | None]:
    if pa.types.is_nested(shard.schema_arrow.field(column).type):
        raise RegraftError(f"The column '{column}' of {file} holds lists. Multi-label data is unsupported: keep one.")
    names = _class_label_columns(shard).get(column)
    return [class_name(value, names, file) for value in shard.read([column])[column].to_pylist()]


def _items(file: Path, shard: pq.ParquetFile, column: str) -> list[Item]:
    kind = shard.schema_arrow.field(column).type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if not (is_text or pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or "bytes" in _fields(kind)):
        raise unclear_columns(file, shard.schema_arrow.names)
    paths = [None] * shard.metadata.num_rows
    if is_text:
        paths = shard.read([column])[column].to_pylist()
    elif "path" in _fields(kind):
        paths = shard.read([f"{column}.path"]).flatten().column(0).to_pylist()
    spool = _spool(file, shard, column)
    return [
        FileItem(str(file.parent / path)) if path and spool.ends[row] == spool.ends[row + 1] else _RowItem(spool, row)
        for row, path in enumerate(paths)
    ]


def _spool(file: Path, shard: pq.ParquetFile, column: str) -> _Spool:
    """The images end to end, then where each of them ends."""
    key = cache.fingerprint(FileItem(str(file)).stamp(), column)
    path, table_bytes = cache.entry(key, ".rows"), 8 * (shard.metadata.num_rows + 1)
    if not _is_whole(path, table_bytes):
        cache.require_space(file.stat().st_size, f"The images of {file}")
        ends = [0]
        with atomic(path) as partial, partial.open("wb") as out:
            for batch in shard.iter_batches(256, columns=[column]):
                for cell in batch[column].to_pylist():
                    content = cell["bytes"] if isinstance(cell, dict) else cell
                    ends.append(ends[-1] + (out.write(content) if isinstance(content, bytes) else 0))
            out.write(np.array(ends, np.int64).tobytes())
    with path.open("rb") as spooled:
        mapped = mmap.mmap(spooled.fileno(), 0, access=mmap.ACCESS_READ)
    return _Spool(canonical(str(file)), key, mapped, np.frombuffer(mapped[-table_bytes:], np.int64))


def _is_whole(path: Path, table_bytes: int) -> bool:
    size = path.stat().st_size if path.exists() else 0
    return size >= table_bytes and np.fromfile(path, np.int64, offset=size - 8)[0] == size - table_bytes
