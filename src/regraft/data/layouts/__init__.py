"""The ways in which data may lie on disk. Each layout is a reader that returns the splits, or None for other data.

Every reader follows three rules. It accounts for each folder, file and column: as used, skipped or unused. It says
what it understood, in `ImageSet.layout`. And where it stops, it names a cure that works.
"""

from pathlib import Path

from regraft.data.image_set import ImageSet, Splits
from regraft.data.images.items import FileItem
from regraft.data.layouts import class_folders, label_tables, parquet, side_tables, split_folders
from regraft.data.layouts.request import Layout, Request
from regraft.data.tables.columns import Columns

# The first layout that recognises the data reads it.
_SELF_DESCRIBING: tuple[Layout, ...] = (
    parquet.read_shards,
    label_tables.read_table_alone,
    class_folders.read_one_image,
    side_tables.read_standard_table,
)
_FOLDERS: tuple[Layout, ...] = (
    split_folders.read_splits,
    split_folders.read_splits_inside_classes,
    class_folders.read_wrapper,
)


def read_path(path: Path, columns: Columns) -> Splits:
    """Return the splits of the data in a file or folder, whatever its layout."""
    return _read(Request(path=path, columns=columns, read=_read))


def read_unlabelled(path: Path) -> Splits | None:
    """Return the images in a folder, a table or Parquet files, without reading any labels. None for any other file."""
    request = Request(path=path, columns=Columns(), read=_read)
    listed = parquet.read_shards(request, labelled=False) or label_tables.read_table_alone(request, labelled=False)
    if listed or not path.is_dir():
        return listed
    files, skipped = class_folders.images_under(path)
    skipped = [skip for skip in skipped if Path(skip.file).name not in side_tables.STANDARD_TABLES]
    return {"train": ImageSet.of(path, [FileItem(file) for file in files], [None] * len(files), skipped)}


def _read(request: Request) -> Splits:
    splits = _first_match(_SELF_DESCRIBING, request)
    if splits:
        return splits
    by_folders = _first_match(_FOLDERS, request) or class_folders.read_classes(request)
    return side_tables.with_side_tables(request, by_folders)


def _first_match(layouts: tuple[Layout, ...], request: Request) -> Splits | None:
    return next(filter(None, (layout(request) for layout in layouts)), None)
