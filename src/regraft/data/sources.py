"""Opening whatever people give as their data, and saying what was understood."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError, some
from regraft.core.extras import require_extra
from regraft.core.text import counted
from regraft.data.frames import as_frames, has_clips
from regraft.data.image_set import UNLABELLED, ImageSet, Splits, with_groups
from regraft.data.images.clips import SECONDS_BETWEEN_EXAMPLES, is_clip
from regraft.data.images.items import ClipItem, FileItem
from regraft.data.layouts import read_path, read_unlabelled
from regraft.data.layouts.label_tables import NO_ROW, read_tables
from regraft.data.memory import is_data_frame, is_hugging_face_dataset, read_data_frame, read_hugging_face, read_memory
from regraft.data.split_names import SPLITS, split_in
from regraft.data.tables.arrow_tables import frame_table
from regraft.data.tables.columns import ANY_COLUMNS, Columns, Table
from regraft.data.tables.table_files import read_table_file

__all__ = [
    "Data",
    "Splits",
    "describe",
    "open_examples",
    "open_images",
    "open_splits",
    "training_split",
    "with_groups",
]

Data = Any  # a path, a list of paths, arrays, tensors, PIL images, a Dataset or a DataFrame


def open_splits(
    data: Data, labels: Any = None, columns: Columns = ANY_COLUMNS, *, unlabelled_too: bool = False
) -> Splits:
    """Return the data by split. Data that states no splits is the training split.

    `unlabelled_too` says that the images without a row or a label are used as unlabelled images, and not skipped.
    """
    if isinstance(data, ImageSet):
        splits = {"train": data}
    elif not _is_path(data):
        splits = _read_objects(data, labels, columns)
    elif labels is None:
        splits = read_path(existing_path(data), columns)
    else:
        folder = existing_path(data)
        splits = read_tables(_label_tables(folder, labels, columns), folder, columns)
    splits = {split: splits[split] for split in SPLITS if split in splits}
    if not unlabelled_too:
        return splits
    return {
        split: replace(
            images,
            skipped=tuple(skip for skip in images.skipped if not skip.reason.startswith(NO_ROW)),
            unlabelled_expected=True,
        )
        for split, images in splits.items()
    }


def describe(splits: Splits, with_labels: bool = True) -> str:
    """Return a line on how the data was read and how large each split is, and a second on what was not used.

    `with_labels` is False for work that needs no label of each image, so that missing ones go unmentioned.
    """
    layout = next((images.layout for images in splits.values() if images.layout), "images")
    sizes = []
    for split, images in splits.items():
        size = counted(len(images), f"{'training' if split == 'train' else split} image")
        without = int((images.labels == UNLABELLED).sum())
        if with_labels and without and split != "unlabelled":
            size += " without labels" if without == len(images) else f" ({without:,} of them without a label)"
        sizes.append(size)
    text = f"Read as {layout}: {', '.join(sizes)}."
    unused = dict.fromkeys(name for images in splits.values() for name in images.unused)
    return f"{text}\nNot used: {some(unused, 8)}." if unused else text


def training_split(splits: Splits) -> ImageSet:
    """Return the training split, or stop if the data has only others."""
    if "train" not in splits:
        origin = next(iter(splits.values())).origin
        raise RegraftError(
            f"The data has the splits {some(splits)}, but no train. Add it, or name {origin} itself. "
            "In a table, write train in the rows to learn from."
        )
    return splits["train"]


def open_images(data: Data, clips_too: bool = False) -> ImageSet:
    """Return every image in the data, whatever its split, and without labels. A clip is one item.

    The clips in a folder of photos are skipped, unless `clips_too` asks for them.
    """
    paths = data if isinstance(data, list | tuple) else [data]
    if isinstance(data, ImageSet):
        images = data
    elif is_data_frame(data):
        images = read_data_frame(data, ANY_COLUMNS, labelled=False)["train"]
    elif is_hugging_face_dataset(data):
        images = read_hugging_face(data, ANY_COLUMNS, labelled=False)["train"]
    elif _is_mapping_of_splits(data):
        images = ImageSet.joined([open_images(part) for part in data.values()], f"the given {type(data).__name__}")
    elif not (paths and all(map(_is_path, paths))):
        images = read_memory(data, None, need_labels=False)
    elif len(paths) == 1:
        images = _images_at(existing_path(paths[0]), clips_too)
    else:  # one missing file among many keeps its row
        images = ImageSet.joined([_images_at(Path(each).expanduser(), clips_too) for each in paths], some(paths))
    if has_clips(images):
        require_extra("video")
    return images.not_empty()


def open_examples(data: Data, every: float = SECONDS_BETWEEN_EXAMPLES) -> ImageSet:
    """Return the images to label or to learn from: the photos, and a frame for every so many seconds of each clip."""
    return as_frames(open_images(data, clips_too=True), every)


def _images_at(path: Path, clips_too: bool) -> ImageSet:
    if is_clip(str(path)):
        return ImageSet.of(path, [ClipItem(str(path))], [None])
    splits = read_unlabelled(path, clips_too)
    if splits is None:
        return ImageSet.of(path, [FileItem(str(path))], [None])
    return ImageSet.joined(list(splits.values()), path)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def existing_path(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if not os.fspath(name) or not os.path.exists(path):
        raise RegraftError(f"'{name}' does not exist. Check the path.")
    return path


def _is_mapping_of_splits(data: Any) -> bool:
    """Return whether this is a dictionary from the names of splits to their data, as a DatasetDict is."""
    return isinstance(data, Mapping) and bool(data) and all(isinstance(key, str) and split_in(key) for key in data)


def _read_objects(data: Any, labels: Any, columns: Columns) -> Splits:
    if _is_path(labels):
        raise RegraftError("A table labels the images of a folder. Pass that folder, or a list of labels.")
    if labels is None and _is_mapping_of_splits(data):
        splits = {str(split_in(key)): training_split(open_splits(part, None, columns)) for key, part in data.items()}
        if len(splits) < len(data):
            raise RegraftError(f"Two of {some(data)} are the same split. Pass only one of them.")
        return splits
    if not (is_data_frame(data) or is_hugging_face_dataset(data)):
        return {"train": read_memory(data, labels, need_labels=True, columns=columns)}
    read = read_data_frame if is_data_frame(data) else read_hugging_face
    if labels is None:
        return read(data, columns)
    images = read(data, columns, labelled=False)["train"]
    labelled = read_memory(images.items, labels, need_labels=True, columns=columns)
    return {"train": replace(images, labels=labelled.labels, classes=labelled.classes, cells=labelled.cells)}


def _label_tables(folder: Path, labels: Any, columns: Columns) -> list[Table]:
    """Return the labels of a folder as tables. They may be a file, a DataFrame, or a Series or dict by file name."""
    if folder.is_dir() or is_clip(str(folder)):
        if _is_path(labels):
            return read_table_file(existing_path(labels), columns)
        if is_data_frame(labels):
            return [frame_table(labels)]
        pairs = list(labels.items()) if hasattr(labels, "items") else []
        if pairs and all(_is_path(name) for name, _ in pairs):
            records = [{"file": name, "label": label} for name, label in pairs]
            return [Table.of_records(f"the given {type(labels).__name__}", records)]
    raise RegraftError(
        f"Labels for {folder} must be a table with a column of file names, and {folder} the folder of its images."
    )
