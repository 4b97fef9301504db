"""Parquet files as the Hugging Face hub lays them out.

Parquet is read a group of rows at a time, and training wants the rows in random order. So the encoded images are
streamed once into a flat file in the cache, from which any of them can be read directly.
"""

import mmap
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from regraft.core import cache
from regraft.core.errors import RegraftError, some
from regraft.core.files import atomic
from regraft.core.text import canonical
from regraft.data.folders import walk
from regraft.data.image_set import ImageSet, Splits, with_leftovers
from regraft.data.images.items import FileItem, Item
from regraft.data.images.reader import is_image
from regraft.data.layouts.label_tables import read_held_images, read_tables
from regraft.data.layouts.request import Request
from regraft.data.split_names import is_fold, split_in
from regraft.data.tables.arrow_tables import is_binary, parquet_table, reading_parquet, struct_fields
from regraft.data.tables.columns import Columns, Table, UnclearColumnsError, image_column

# Arrow cannot hold over 2 GB of bytes in one batch, and a file's header does not tell how large its images are.
_ROWS_A_BATCH = 16
_READ_BUFFER_BYTES = 1 << 22
_SHARD_NUMBER = re.compile(r"[-_. ]?\d+(-of-\d+)?([-_.][0-9a-f]{8}.*)?(\.[a-z]+)?$")  # perhaps with a hash and a codec


def read_shards(request: Request, labelled: bool = True) -> Splits | None:
    """Return the splits in a Parquet file or a folder of them. Shards that all state no split are for training."""
    root, columns = request.path, request.columns
    shards, others = _shards(root)
    if not shards:
        return None
    tables = {shard: replace(parquet_table(shard), split=_split_of(shard, root)) for shard in shards}
    if labelled:
        _refuse_mixed_shards(root, shards)
    if not any(_embedded_images(shard) for shard in shards):
        return read_tables(list(tables.values()), root if root.is_dir() else root.parent, columns, labelled)

    parts = defaultdict(list)
    for shard, table in tables.items():
        with reading_parquet(shard):
            for split, images in _read_shard(shard, table, columns, labelled).items():
                parts[split].append(images)
    splits = {split: ImageSet.joined(own, own[0].origin if len(own) == 1 else root) for split, own in parts.items()}
    used = {item.path for images in splits.values() for item in images.items if isinstance(item, FileItem)}
    return with_leftovers(splits, unused=[canonical(file) for file in others if str(Path(file)) not in used])


def _shards(root: Path) -> tuple[list[Path], list[str]]:
    """Return the Parquet files and the other files. A table that lies among image folders is no shard."""
    shards: list[Path] = []
    others = []
    for file in walk(root) if root.is_dir() else [str(root)]:
        if file.lower().endswith(".parquet"):
            shards.append(Path(file))
        elif not shards and os.path.dirname(file) != str(root) and is_image(file):
            return [], []
        else:
            others.append(file)
    if root.is_dir() and any(map(is_image, others)) and not any(map(_embedded_images, shards)):
        return [], []
    return shards, others


def _refuse_mixed_shards(root: Path, shards: list[Path]) -> None:
    """Stop unless the shards differ only in their numbers and in the names of known splits."""
    series: dict[tuple[str, ...], Path] = {}
    for shard in shards:
        *folders, name = shard.relative_to(root).with_suffix("").parts if shard != root else [""]
        series.setdefault((*folders, name if is_fold(name) else _SHARD_NUMBER.sub("", name, count=1)), shard)
    configs = {tuple(folder for folder in parts[:-1] if not split_in(folder)) for parts in series}
    splits = {_split_of(shard, root) for shard in series.values()} - {""}
    if len(series) > 1 and (len(configs) > 1 or len(splits) < len(series)):
        first = next(iter(series.values()))
        raise RegraftError(
            f"{root} holds shards of different configs, folds or unknown splits: "
            f"{some((shard.relative_to(root) for shard in series.values()), 8)}. "
            f"Name one, such as {first.parent if len(configs) > 1 else first}. Or put those that you want in one "
            "folder, named like train-0.parquet, train-1.parquet and test-0.parquet."
        )


def _split_of(shard: Path, root: Path) -> str:
    """Return the split in a shard's path below the root. A file that is named by itself states none."""
    return split_in(shard.relative_to(root).as_posix()) or ""


def _embedded_images(shard: Path) -> list[pa.Field]:
    """Return the columns that hold encoded images."""
    with reading_parquet(shard):
        schema = pq.read_schema(shard)
    return [field for field in schema if is_binary(field.type) or "bytes" in struct_fields(field.type)]


@dataclass(frozen=True)
class _ImageFile:
    """A shard's images, end to end in a file of the cache."""

    name: str
    key: str
    content: mmap.mmap
    offsets: np.ndarray  # where each image starts, and where the last one ends


@dataclass(frozen=True, slots=True)
class _RowItem:
    file: _ImageFile
    row: int
    group: str = ""

    @property
    def name(self) -> str:
        return f"{self.file.name}#{self.row}"

    def content(self) -> bytes:
        start, end = self.file.offsets[self.row : self.row + 2]
        return self.file.content[start:end]

    def stamp(self) -> str:
        return f"{self.file.key} {self.row}"


def _read_shard(shard: Path, table: Table, columns: Columns, labelled: bool) -> Splits:
    embedded = {field.name: field for field in _embedded_images(shard)}
    if columns.image is None and len(embedded) == 1:
        image = table.header.index(next(iter(embedded)))
    else:
        image = image_column(table, columns)
    if table.header[image] not in embedded:
        raise UnclearColumnsError(shard, table.header)
    return read_held_images(table, image, _items(shard, embedded[table.header[image]]), columns, labelled)


def _items(shard: Path, column: pa.Field) -> list[Item]:
    """Return an item for each row: its bytes, or the file at its path if it has none."""
    with pq.ParquetFile(shard, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as file:
        paths = [None] * file.metadata.num_rows
        if "path" in struct_fields(column.type):
            paths = file.read([f"{column.name}.path"]).flatten().column(0).to_pylist()
        images = _image_file(shard, file, column.name)
    has_bytes = np.diff(images.offsets) > 0
    return [
        FileItem(str(shard.parent / path)) if path and not has_bytes[row] else _RowItem(images, row)
        for row, path in enumerate(paths)
    ]


def _image_file(shard: Path, file: pq.ParquetFile, column: str) -> _ImageFile:
    """Return the shard's images from the cache, where they are written first if need be, followed by their offsets."""
    key = cache.fingerprint(FileItem(str(shard)).stamp(), column)
    path = cache.entry(key, ".rows")
    offset_bytes = 8 * (file.metadata.num_rows + 1)
    if not _is_whole(path, offset_bytes):
        cache.require_space(shard.stat().st_size, f"The images of {shard}")
        offsets = [0]
        with atomic(path) as partial, partial.open("wb") as out:
            for batch in file.iter_batches(_ROWS_A_BATCH, columns=[column], use_threads=False):
                for cell in batch[column].to_pylist():
                    content = cell["bytes"] if isinstance(cell, dict) else cell
                    offsets.append(offsets[-1] + out.write(content or b""))
            out.write(np.array(offsets, np.int64).tobytes())
    with path.open("rb") as written:
        mapped = mmap.mmap(written.fileno(), 0, access=mmap.ACCESS_READ)
    return _ImageFile(canonical(str(shard)), key, mapped, np.frombuffer(mapped[-offset_bytes:], np.int64))


def _is_whole(path: Path, offset_bytes: int) -> bool:
    """Return whether the cached file is complete: its last offset is then where the offsets begin."""
    size = path.stat().st_size if path.exists() else 0
    return size >= offset_bytes and np.fromfile(path, np.int64, offset=size - 8)[0] == size - offset_bytes
