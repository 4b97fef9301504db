"""Whatever people call their data, told apart and opened as splits."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.base.errors import RegraftError, some
from regraft.base.progress import say
from regraft.data.folders import read_class_folders, split_folders, walk
from regraft.data.image_set import ImageSet
from regraft.data.items import FileItem
from regraft.data.matching import read_table
from regraft.data.memory import read_memory
from regraft.data.parquet import read_shards
from regraft.data.reader import is_image
from regraft.data.tables import ONE_HOT_TABLE, SPREADSHEET_SUFFIXES, Columns

Data = Any  # a path, a list of paths, arrays, tensors, PIL images or a torch Dataset
Splits = dict[str, ImageSet]  # by "train", "validation", "test" and "unlabelled"
_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", *SPREADSHEET_SUFFIXES}
_ANY_COLUMNS = Columns()


def open_splits(data: Data, labels: Any = None, columns: Columns = _ANY_COLUMNS) -> Splits:
    """Data that states no splits is the training split."""
    if isinstance(data, ImageSet):
        return {"train": data}
    if not isinstance(data, str | os.PathLike):
        if isinstance(labels, str | os.PathLike):
            raise RegraftError("A table labels the images of a folder. Pass that folder, or a list of labels.")
        return {"train": read_memory(data, labels, need_labels=True)}
    path = _existing(data)
    if labels is not None:
        if not isinstance(labels, str | os.PathLike) or not path.is_dir():
            raise RegraftError(f"Labels for {path} must be a table, and {path} the folder of its images.")
        return _table_splits(_existing(labels), path, columns)
    if shards := _parquet_files(path):
        return read_shards(path, shards, columns)
    if path.suffix.lower() in _TABLE_SUFFIXES and path.is_file():
        return _table_splits(path, path.parent, columns)
    if path.is_file():
        if not is_image(str(path)):
            raise RegraftError(
                f"{path} is not an image, a CSV table or a Parquet file. If it is an archive, unpack it."
            )
        return {"train": ImageSet.of(path, [FileItem(str(path))], [None])}
    folders = split_folders(path) or {"train": path}
    return {split: _read_folder(folder, columns) for split, folder in folders.items()}


def training_split(splits: Splits) -> ImageSet:
    if "train" not in splits:
        origin = next(iter(splits.values())).origin
        raise RegraftError(f"The data has the splits {some(splits)}, but no train. Add it, or name {origin} itself.")
    return splits["train"]


def open_for_scoring(data: Data, labels: Any = None, columns: Columns = _ANY_COLUMNS) -> ImageSet:
    """The labelled images to score a model on: of several splits, the one furthest from training."""
    splits = open_splits(data, labels, columns)
    usable = [name for name in ("test", "validation", "train") if name in splits and splits[name].classes]
    name = usable[0] if usable else next(iter(splits))
    if len(splits) > 1:
        say(f"Scoring the {name} split.")
    return splits[name].labelled()


def open_images(data: Data) -> ImageSet:
    """Every image there is, whatever its split or label."""
    paths = data if isinstance(data, list | tuple) else [data]
    if not (paths and all(isinstance(each, str | os.PathLike) for each in paths)):
        images = read_memory(data, None, need_labels=False)
    elif len(paths) == 1:
        images = _images_at(_existing(paths[0]))
    else:  # one missing file among many keeps its row
        images = ImageSet.joined([_images_at(Path(each).expanduser()) for each in paths], some(paths))
    return images.not_empty()


def _images_at(path: Path) -> ImageSet:
    if shards := _parquet_files(path):
        return ImageSet.joined(list(read_shards(path, shards, _ANY_COLUMNS, labelled=False).values()), path)
    if path.is_dir():
        return read_class_folders(path, labelled=False)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return ImageSet.joined(list(open_splits(path).values()), path)
    return ImageSet.of(path, [FileItem(str(path))], [None])


def _existing(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not os.fspath(name) or not os.path.exists(path):
        raise RegraftError(f"'{name}' does not exist. Check the path.")
    return path


def _parquet_files(path: Path) -> list[Path]:
    """The shards of a data set. A Parquet file that lies among image files does not make a folder one."""
    shards = []
    for file in walk(path) if path.is_dir() else [str(path)]:
        if file.lower().endswith(".parquet"):
            shards.append(Path(file))
        elif not shards and os.path.dirname(file) != str(path) and is_image(file):
            break
    return shards


def _read_folder(folder: Path, columns: Columns) -> ImageSet:
    if (folder / ONE_HOT_TABLE).is_file():
        return read_table(folder / ONE_HOT_TABLE, folder, columns)
    return read_class_folders(folder)


def _table_splits(table: Path, folder: Path, columns: Columns) -> Splits:
    """A table may label several splits at once. Its test images must stay test images."""
    images = read_table(table, folder, columns)
    held_apart = {path: split for split, path in split_folders(folder).items() if split in ("validation", "test")}
    rows: dict[str, list[int]] = {}
    for row, item in enumerate(images.items):
        parents = Path(item.content()).parents
        rows.setdefault(next((held_apart[p] for p in parents if p in held_apart), "train"), []).append(row)
    names = images.class_names()
    splits = {
        split: ImageSet.of(folder, [images.items[row] for row in own], [names[row] for row in own])
        for split, own in rows.items()
    }
    first = "train" if "train" in splits else next(iter(splits), "train")
    return {**splits, first: replace(splits.get(first, images), skipped=images.skipped)}
