"""Images that a Python program already holds: arrays, tensors, PIL images, lists of paths and torch Datasets."""

import os
from collections.abc import Iterable, Mapping
from threading import Lock
from typing import Any

import numpy as np
from PIL import Image

from regraft.base.errors import RegraftError, some
from regraft.data.image_set import ImageSet, class_name
from regraft.data.items import FileItem, Item, MemoryItem


def read_memory(data: Any, labels: Iterable[Any] | None, need_labels: bool) -> ImageSet:
    """`data` holds images, or pairs of image and label, or mappings with the keys `image` and `label`."""
    origin = f"the given {type(data).__name__}"
    if isinstance(data, Image.Image | bytes) or _is_one_image(data):
        data = [data]
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or hasattr(data, "iloc"):
        if not isinstance(data, Iterable):
            raise RegraftError(f"Cannot read images from {origin}. Pass a path, arrays, PIL images or a Dataset.")
        data = list(data)
    lock = Lock()

    def fetch(index: int) -> Any:
        with lock:  # a Dataset need not be safe for threads
            return _image_and_label(data[index])[0]

    listed = isinstance(data, list | tuple)
    items: list[Item] = [
        FileItem(os.fspath(fetch(i))) if listed and isinstance(fetch(i), str | os.PathLike) else MemoryItem(fetch, i)
        for i in range(len(data))
    ]
    if labels is not None:
        names = [_class_name(label, None) for label in labels]
    elif need_labels:
        classes = getattr(getattr(data, "dataset", data), "classes", None)  # a Subset keeps them in its dataset
        names = [_class_name(_image_and_label(data[i])[1], classes) for i in range(len(data))]
    else:
        names = [None] * len(items)
    if len(names) != len(items):
        raise RegraftError(f"There are {len(items):,} images and {len(names):,} labels. Pass one label for each image.")
    return ImageSet.of(origin, items, names)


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


def _class_name(label: Any, classes: Any) -> str | None:
    if np.prod(np.shape(label)) != 1:
        raise RegraftError(f"A label has the shape {tuple(np.shape(label))}. Pass one name or number for each image.")
    return class_name(label.item() if hasattr(label, "item") else label, classes, "The Dataset")
