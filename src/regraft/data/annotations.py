"""Images with the objects in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regraft.data.image_set import ImageSet
from regraft.data.masks import RLE


class Annotation(NamedTuple):
    """An annotated or a detected object, in the pixels of the original image."""

    label: str
    box: tuple[float, float, float, float]  # x, y, width, height
    mask: RLE | None = None
    score: float = 1.0
    is_crowd: bool = False


class Scene(NamedTuple):
    id: Any
    size: tuple[int, int]  # width, height
    annotations: Sequence[Annotation]

    @property
    def targets(self) -> list[Annotation]:
        return [thing for thing in self.annotations if not thing.is_crowd]


@dataclass(frozen=True, eq=False)
class SceneSet:
    images: ImageSet
    scenes: Sequence[Scene]
    category_ids: dict[str, Any]  # what the file calls each class, those without objects included
    has_masks: bool

    def __len__(self) -> int:
        return len(self.scenes)

    def subset(self, rows: np.ndarray) -> "SceneSet":
        return replace(self, images=self.images.subset(rows), scenes=[self.scenes[row] for row in rows])

    @property
    def most_objects(self) -> int:
        return max(len(scene.annotations) for scene in self.scenes)
