"""Segmentation: a class for each pixel, and from that each class's share of the image."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from regraft.core.errors import some
from regraft.core.files import write_bytes
from regraft.core.keywords import ClassWeight
from regraft.data.images.clips import frame_path
from regraft.data.masks.mask_set import NO_LABEL, MaskSet
from regraft.tasks.drawing import free_path
from regraft.tasks.segmentation.drawing import in_colours, is_background
from regraft.tasks.segmentation.entry import SEGMENTATION
from regraft.tasks.segmentation.scores import SegmentationScores, counts_of, pixels_of_classes, score
from regraft.tasks.task import Outputs, Task

_VALUES_A_STRIP = 2**22
_LEAST_AGREEMENT = 0.995  # of an image's pixels, for two masks to be the same answer


@dataclass(frozen=True)
class MaskPrediction:
    """A segmenter's answer for one image. One that cannot be read has only its `file` and the `error`."""

    file: str
    areas: dict[str, float] | None = None  # each class's share of the image, from 0 to 1
    # (height, width) bytes at the image's upright size: the place of each pixel's class in the model's `classes`.
    mask: np.ndarray | None = field(default=None, compare=False, repr=False)
    error: str | None = None


class Segmentation(Task[MaskSet]):
    """Its output is each class's `probabilities`, as (classes, rows, columns) on a grid over the whole image."""

    entry = SEGMENTATION
    row_type = MaskPrediction
    scores_type = SegmentationScores
    output_names = ("probabilities",)

    def __init__(self, classes: Iterable[str]) -> None:
        self.classes = tuple(classes)

    @classmethod
    def of(cls, train: MaskSet, settings: Any, class_weight: ClassWeight | None = None) -> Self:
        return cls(train.classes)

    def strata(self, labelled: MaskSet) -> np.ndarray:
        return np.zeros(len(labelled), np.int64)

    def metrics(self, labelled: MaskSet, outputs: Outputs, groups: np.ndarray) -> SegmentationScores:
        masks = (mask_from(own, mask.size) for own, mask in zip(outputs["probabilities"], labelled.masks, strict=True))
        counts = [counts_of(labelled.labels(row), mask, len(labelled.classes)) for row, mask in enumerate(masks)]
        return score(labelled, np.stack(counts), groups, len(self.classes))

    def row(self, file: str, outputs: Outputs) -> MaskPrediction:
        mask = outputs["mask"]
        areas = pixels_of_classes(mask, len(self.classes)) / mask.size
        return MaskPrediction(file, dict(zip(self.classes, areas.round(8).tolist(), strict=True)), mask)

    def answer_text(self, outputs: Outputs) -> str:
        """Return the names of the largest classes."""
        areas = pixels_of_classes(outputs["probabilities"].argmax(axis=0).astype(np.uint8), len(self.classes))
        names = [self.classes[place] for place in np.argsort(-areas) if areas[place]]
        return some([name for name in names if not is_background(name)] or names, 3)

    def fields(self, row: MaskPrediction) -> dict[str, Any]:
        areas = {f"area_{name}": row.areas and row.areas[name] for name in self.classes}
        return {"file": row.file, **areas, "error": row.error}

    def save_mask(self, row: MaskPrediction, folder: Path) -> None:
        if row.mask is not None:
            in_colours(row.mask, self.classes).save(encoded := io.BytesIO(), "PNG")
            name = row.file if (time := getattr(row, "time", None)) is None else frame_path(row.file, time)
            write_bytes(free_path(folder, name, ".png"), encoded.getvalue())

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        pairs = zip(first["probabilities"], second["probabilities"], strict=True)
        return np.array([(own.argmax(0) == other.argmax(0)).mean() >= _LEAST_AGREEMENT for own, other in pairs])

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> Self:
        if not 2 <= len(config["classes"]) <= NO_LABEL:
            raise ValueError(f"a segmenter cannot have {len(config['classes'])} classes")
        return cls(config["classes"])


def mask_from(probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the likeliest class of each pixel of an image of that width and height.

    The enlarging is bilinear. It goes down first, and then across in strips, so that it takes little memory.
    """
    (width, height), grid = size, torch.from_numpy(probabilities)[None].contiguous(memory_format=torch.channels_last)
    tall = F.interpolate(grid, (height, grid.shape[3]), mode="bilinear")
    mask, step = np.empty((height, width), np.uint8), max(1, _VALUES_A_STRIP // (width * len(probabilities)))
    for top in range(0, height, step):
        strip = tall[:, :, top : top + step]
        mask[top : top + step] = F.interpolate(strip, (strip.shape[2], width), mode="bilinear")[0].argmax(dim=0)
    return mask
