"""Images with the objects in them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.data.objects.masks import RLE


class Annotation(NamedTuple):
    """An annotated or a detected object, in the pixels of the original image."""

    label: str
    box: tuple[float, float, float, float]  # x, y, width, height
    mask: RLE | None = None
    score: float = 1.0
    is_crowd: bool = False


class Scene(NamedTuple):
    """The objects in one image."""

    id: Any
    size: tuple[int, int]  # width, height
    annotations: Sequence[Annotation]

    @property
    def targets(self) -> list[Annotation]:
        """The objects to learn from: all but the crowds."""
        return [annotation for annotation in self.annotations if not annotation.is_crowd]


@dataclass(frozen=True, eq=False)
class SceneSet:
    """The images of one split, and a scene for each."""

    images: ImageSet
    scenes: Sequence[Scene]
    category_ids: dict[str, Any]  # the file's id for each class name, including classes without objects
    has_masks: bool
    layout: str = "COCO"  # or "YOLO"

    def __len__(self) -> int:
        return len(self.scenes)

    def subset(self, rows: np.ndarray) -> "SceneSet":
        return replace(self, images=self.images.subset(rows), scenes=[self.scenes[row] for row in rows])

    @property
    def most_objects(self) -> int:
        """The largest number of objects in one image."""
        return max(len(scene.annotations) for scene in self.scenes)


def describe_scenes(splits: Mapping[str, SceneSet]) -> str:
    """Return one sentence on what was read: the layout, the classes, and the size of each split."""
    first = splits.get("train") or next(iter(splits.values()))
    classes = {target.label for scene in first.scenes for target in scene.targets}
    sizes = []
    for name, own in splits.items():
        objects = sum(len(scene.targets) for scene in own.scenes)
        sizes.append(f"{name} has {counted(len(own), 'image')} with {counted(objects, 'object')}")
    shapes = "boxes and masks" if first.has_masks else "boxes"
    return f"Read {first.layout} {shapes} of {counted(len(classes), 'class')}: {', '.join(sizes)}."
