"""Data that a Python program already holds: arrays, tensors, PIL images, paths, Datasets and DataFrames."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from threading import Lock
from typing import Any

from PIL import Image

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.data.image_set import ImageSet, Splits, divided
from regraft.data.images.items import FileItem, Item, MemoryItem
from regraft.data.layouts.label_tables import read_tables
from regraft.data.tables.arrow_tables import frame_table
from regraft.data.tables.columns import ANY_COLUMNS, Columns, Table, image_column, read_labelling, without_labels
from regraft.data.tables.label_cells import label_cells, one_hot_cells, plain_value, without_minus_one, yes_or_no


def is_data_frame(data: Any) -> bool:
    """Return whether this is a DataFrame of pandas or polars, or an Arrow table."""
    return hasattr(data, "columns") and (hasattr(data, "__arrow_c_stream__") or hasattr(data, "iloc"))


def is_hugging_face_dataset(data: Any) -> bool:
    """Return whether this is a `datasets.Dataset`, or behaves like one."""
    return isinstance(getattr(data, "features", None), Mapping) and hasattr(data, "__len__")


def read_memory(data: Any, labels: Iterable[Any] | None, need_labels: bool, columns: Columns = ANY_COLUMNS) -> ImageSet:
    """Return the images in `data`: images, pairs of image and label, or mappings with the keys `image` and `label`."""
    origin = f"the given {type(data).__name__}"
    if isinstance(data, Image.Image | bytes) or _is_one_image(data):
        data = [data]
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or hasattr(data, "to_list"):
        if not isinstance(data, Iterable):
            raise RegraftError(f"Cannot read images from {origin}. Pass a path, arrays, PIL images or a Dataset.")
        data = list(data)  # a generator, or a Series, whose index need not count from 0
    limits.IMAGES.check(len(data), origin)
    items = _items(lambda index: _image_and_label(data[index])[0], len(data), isinstance(data, list | tuple))

    names: Sequence[str | None] = [None] * len(items)
    if labels is not None:
        names = given_labels(labels, columns)
    elif need_labels:
        classes = getattr(getattr(data, "dataset", data), "classes", None)  # a Subset keeps them in its dataset
        values = [_image_and_label(data[index])[1] for index in range(len(data))]
        names = _cells(values, origin, classes, columns)
    if len(names) != len(items):
        raise RegraftError(f"There are {len(items):,} images and {len(names):,} labels. Pass one label for each image.")
    return replace(ImageSet.of(origin, items, names), layout="images in memory")


def given_labels(labels: Any, columns: Columns) -> list[str]:
    """Return the cells of labels that are given in the order of the images."""
    if is_data_frame(labels):
        table = frame_table(labels)
        if len(table.header) == 1:
            return _cells(table.column(0), table.origin, None, columns)
        rows = list(zip(*map(table.column, range(len(table.header))), strict=True))
        if any(yes_or_no(value) is None for row in rows for value in row):
            raise RegraftError(
                f"The labels have the columns {some(table.header)}. Pass the one that holds the labels, "
                "or only columns of 0 and 1."
            )
        return one_hot_cells(rows, table.header, columns.several_labels)
    if not isinstance(labels, Iterable):
        raise RegraftError(f"Cannot read labels from the given {type(labels).__name__}. Pass one for each image.")
    return _cells(labels, "The list of labels", None, columns)


def read_data_frame(frame: Any, columns: Columns, labelled: bool = True) -> Splits:
    """Return the splits of a DataFrame whose image column holds paths, or the images themselves."""
    table = frame_table(frame)
    image = image_column(table, columns)
    cells = table.column(image)
    if not all(cell is None or isinstance(cell, str | os.PathLike | float | int) for cell in cells):
        return _read_rows(table, image, lambda row: _unwrapped(cells[row]), columns, labelled)
    if labelled:
        return read_tables([table], None, columns)
    return {"train": read_memory(table.texts(image), None, need_labels=False)}  # a row of results for each row


def read_hugging_face(dataset: Any, columns: Columns, labelled: bool = True) -> Splits:
    """Return the splits of a Hugging Face dataset. Labels are read by column, so that no image is decoded."""
    features = dataset.features
    header = list(features)
    kinds = [type(feature).__name__ for feature in features.values()]
    names = {name: _class_names(feature) for name, feature in features.items()}

    @cache
    def column(position: int) -> list[Any]:
        return list(dataset[header[position]])

    images = [i for i, kind in enumerate(kinds) if kind == "Image"]
    table = Table(
        origin=f"the given {type(dataset).__name__}",
        header=header,
        column=column,
        row_numbers=range(len(dataset)),
        kind="a Hugging Face dataset",
        class_names={name: own for name, own in names.items() if own},
        bulky=frozenset(i for i, kind in enumerate(kinds) if kind not in ("Value", "ClassLabel")),
        marks_unlabelled_by_minus_one=True,
    )
    limits.IMAGES.check(len(dataset), table.origin)
    image = images[0] if len(images) == 1 and columns.image is None else image_column(table, columns)
    return _read_rows(table, image, lambda row: _unwrapped(dataset[row][header[image]]), columns, labelled)


def _class_names(feature: Any) -> Sequence[object] | None:
    """Return the names of a ClassLabel, or of a list of them."""
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    return getattr(inner, "names", None)


def _unwrapped(cell: Any) -> Any:
    """Return the image in a cell. Hugging Face keeps an image that is not decoded as its bytes and its path."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell


def _read_rows(table: Table, image: int, fetch: Callable[[int], Any], columns: Columns, labelled: bool) -> Splits:
    labelling = read_labelling(table, image, columns, labels_optional=True) if labelled else without_labels(table)
    items: list[Any] = _items(fetch, len(table.row_numbers), may_be_paths=False)
    grouped = [replace(item, group=group) for item, group in zip(items, labelling.groups, strict=True)]
    images = replace(
        ImageSet.of(table.origin, grouped, labelling.labels),
        layout=f"{table.kind} ({labelling.columns_used})",
        unused=labelling.unused,
    )
    return divided(images, [split or "train" for split in labelling.splits])


def _items(fetch: Callable[[int], Any], count: int, may_be_paths: bool) -> list[Item]:
    lock = Lock()

    def fetch_alone(index: int) -> Any:
        with lock:  # a Dataset need not be safe for threads
            return fetch(index)

    items: list[Item] = []
    for index in range(count):
        is_path = may_be_paths and isinstance(fetch(index), str | os.PathLike)
        items.append(FileItem(os.fspath(fetch(index))) if is_path else MemoryItem(fetch_alone, index))
    return items


def _cells(values: Iterable[Any], origin: str, class_names: Any, columns: Columns) -> list[str]:
    labels = [plain_value(value) for value in values]
    if not columns.several_labels and all(isinstance(label, list) and len(label) == 1 for label in labels):
        labels = [label[0] for label in labels]  # a column of shape (images, 1)
    if not columns.holds_numbers:
        labels = without_minus_one(labels)
    return label_cells(labels, origin, class_names, columns.several_labels)


def _is_one_image(data: Any) -> bool:
    shape = tuple(getattr(data, "shape", ()))
    if len(shape) == 2 and not hasattr(data, "column_names"):
        raise RegraftError(
            f"An array of shape {shape} could be one grey image or rows of flattened ones. "
            "Reshape it to (images, height, width)."
        )
    return len(shape) == 3 and shape[2] in (1, 3, 4)


def _image_and_label(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        if "image" not in sample:
            raise RegraftError(f"The samples have the keys {some(sample)}. Name them 'image' and 'label'.")
        return sample["image"], sample.get("label")
    if isinstance(sample, tuple | list) and sample:
        return sample[0], sample[1] if len(sample) > 1 else None
    return sample, None
