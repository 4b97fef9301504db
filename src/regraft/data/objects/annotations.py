"""Images with the objects in them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import some
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.data.names import known_spellings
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
    layout: str = "COCO"  # the name of the format

    def __len__(self) -> int:
        return len(self.scenes)

    def subset(self, rows: np.ndarray) -> "SceneSet":
        return replace(self, images=self.images.subset(rows), scenes=[self.scenes[row] for row in rows])

    def spelt_as(self, known: Collection[str]) -> "SceneSet":
        """Return the set with each class under its spelling among a model's `known` classes, where it has one."""
        spelt = known_spellings(self.category_ids, known)
        scenes = [
            scene._replace(
                annotations=[own._replace(label=spelt.get(own.label, own.label)) for own in scene.annotations]
            )
            for scene in self.scenes
        ]
        return replace(self, scenes=scenes, category_ids={spelt.get(n, n): i for n, i in self.category_ids.items()})

    @property
    def most_objects(self) -> int:
        """The largest number of objects in one image."""
        return max(len(scene.annotations) for scene in self.scenes)


def describe_scenes(splits: Mapping[str, SceneSet]) -> str:
    """Return a line on the format, the classes and the size of each split, and a second on what was not used."""
    first = splits.get("train") or next(iter(splits.values()))
    classes = {target.label for scene in first.scenes for target in scene.targets}
    sizes = []
    for name, own in splits.items():
        objects = sum(len(scene.targets) for scene in own.scenes)
        sizes.append(f"{name} has {counted(len(own), 'image')} with {counted(objects, 'object')}")
    shapes = "boxes and masks" if first.has_masks else "boxes"
    text = f"Read {first.layout} {shapes} of {counted(len(classes), 'class')}: {', '.join(sizes)}."
    return f"{text}\nNot used: {some(first.images.unused, 8)}." if first.images.unused else text
