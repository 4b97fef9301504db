"""Opening annotated objects, whatever their format."""

from typing import Any

from regraft.data.objects.annotations import SceneSet
from regraft.data.objects.coco import read_coco
from regraft.data.objects.coco_layout import coco_files, coco_for_scoring


def holds_objects(data: Any, labels: Any = None) -> bool:
    """Return whether the data has annotated objects. It reads no image."""
    return bool(coco_files(data, labels))


def open_objects(data: Any, labels: Any = None) -> dict[str, SceneSet]:
    """Return the images of each split with their objects, train first, or nothing if the data is of another kind."""
    return {split: read_coco(file) for split, file in coco_files(data, labels).items()}


def open_objects_for_scoring(data: Any, labels: Any = None) -> SceneSet:
    """Return the split to score: test, else validation, else the only one."""
    return read_coco(coco_for_scoring(coco_files(data, labels)))
