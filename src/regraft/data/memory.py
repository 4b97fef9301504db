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
from regraft.data.image_set import ImageSet, Splits
from regraft.data.images.items import FileItem, Item, MemoryItem
from regraft.data.layouts.label_tables import read_held_images, read_tables
from regraft.data.tables.arrow_tables import frame_table
from regraft.data.tables.columns import ANY_COLUMNS, Columns, Table, image_column
from regraft.data.tables.label_cells import cell_text, mark_in, plain_value
from regraft.data.tables.label_values import Labels, column_labels, one_hot_labels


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

    found = Labels([""] * len(items), are_cells=False)
    if labels is not None:
        found = _given_labels(labels, columns)
    elif need_labels:
        classes = getattr(getattr(data, "dataset", data), "classes", None)  # a Subset keeps them in its dataset
        found = _labels_in([_image_and_label(data[index])[1] for index in range(len(data))], origin, classes, columns)
    if len(found.texts) != len(items):
        raise RegraftError(f"There are {len(items):,} images and {len(found.texts):,} labels. Pass one for each image.")
    images = replace(ImageSet.of(origin, items, found.texts), layout="images in memory")
    return images.as_cells() if found.are_cells else images


def _given_labels(labels: Any, columns: Columns) -> Labels:
    """Return the labels that are given in the order of the images."""
    if not isinstance(labels, Iterable) and not is_data_frame(labels):
        raise RegraftError(f"Cannot read labels from the given {type(labels).__name__}. Pass one for each image.")
    if not is_data_frame(labels):
        return _labels_in(labels, "the list of labels", None, columns)
    table = frame_table(labels)
    if len(table.header) == 1:
        return _labels_in(table.column(0), table.origin, None, columns)
    rows = list(zip(*map(table.column, range(len(table.header))), strict=True))
    if any(mark_in(cell_text(value)) not in (-1, 0, 1) for row in rows for value in row):
        raise RegraftError(
            f"The labels have the columns {some(table.header)}. Pass the one that holds the labels, "
            "or only columns of 0 and 1."
        )
    return one_hot_labels(table, table.header, rows, columns.several_labels)


def read_data_frame(frame: Any, columns: Columns, labelled: bool = True) -> Splits:
    """Return the splits of a DataFrame whose image column holds paths, or the images themselves."""
    table = frame_table(frame)
    image = image_column(table, columns)
    cells = table.column(image)
    if not all(cell is None or isinstance(cell, str | os.PathLike | float | int) for cell in cells):
        return read_held_images(table, image, _items(lambda row: _unwrapped(cells[row]), len(cells)), columns, labelled)
    if labelled:
        return read_tables([table], None, columns)
    return {"train": read_memory(table.texts(image), None, need_labels=False)}  # a row of results for each row


def read_hugging_face(dataset: Any, columns: Columns, labelled: bool = True) -> Splits:
    """Return the splits of a Hugging Face dataset. Labels are read by column, so that no image is decoded."""
    features = dataset.features
    header = list(features)
    kinds = [type(feature).__name__ for feature in features.values()]
    names = {name: _class_names(feature) for name, feature in features.items()}
    images = [i for i, kind in enumerate(kinds) if kind == "Image"]
    table = Table(
        origin=f"the given {type(dataset).__name__}",
        header=header,
        column=cache(lambda position: list(dataset[header[position]])),
        row_numbers=range(len(dataset)),
        kind="a Hugging Face dataset",
        class_names={name: own for name, own in names.items() if own},
        bulky=frozenset(i for i, kind in enumerate(kinds) if kind not in ("Value", "ClassLabel")),
        marks_unlabelled_by_minus_one=True,
    )
    limits.IMAGES.check(len(dataset), table.origin)
    image = images[0] if len(images) == 1 and columns.image is None else image_column(table, columns)
    items = _items(lambda row: _unwrapped(dataset[row][header[image]]), len(dataset))
    return read_held_images(table, image, items, columns, labelled)


def _class_names(feature: Any) -> Sequence[object] | None:
    """Return the names of a ClassLabel, or of a list of them."""
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
    return getattr(inner, "names", None)


def _unwrapped(cell: Any) -> Any:
    """Return the image in a cell. Hugging Face keeps an image that is not decoded as its bytes and its path."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell


def _items(fetch: Callable[[int], Any], count: int, may_be_paths: bool = False) -> list[Item]:
    lock = Lock()

    def fetch_alone(index: int) -> Any:
        with lock:  # a Dataset need not be safe for threads
            return fetch(index)

    items: list[Item] = []
    for index in range(count):
        is_path = may_be_paths and isinstance(fetch(index), str | os.PathLike)
        items.append(FileItem(os.fspath(fetch(index))) if is_path else MemoryItem(fetch_alone, index))
    return items


def _labels_in(values: Iterable[Any], origin: str, class_names: Any, columns: Columns) -> Labels:
    labels = [plain_value(value) for value in values]
    if not columns.several_labels and all(isinstance(label, list) and len(label) == 1 for label in labels):
        labels = [label[0] for label in labels]  # a column of shape (images, 1)
    names = {} if class_names is None else {"label": list(class_names)}
    rows = range(len(labels))
    table = Table(origin, ["label"], lambda _: labels, rows, class_names=names, marks_unlabelled_by_minus_one=True)
    return column_labels(table, 0, columns)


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
