"""What the training loop needs to train a detector: batches of annotated images, and the loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from regraft.core.errors import RegraftError
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import UnreadableError, read_image
from regraft.data.objects import masks
from regraft.data.objects.annotations import Annotation, SceneSet
from regraft.networks.augment.views import as_images, pinned, sent
from regraft.tasks.detection.entry import AUGMENTATIONS
from regraft.tasks.detection.rcnn.design import DetectorDesign
from regraft.tasks.detection.settings import DetectSettings
from regraft.train.objective import Objective

_BOX_UNITS_A_PIXEL = 4096  # boxes are passed as integers, because mixed precision would round floats
_SMALLEST_BOX_SIDE = 0.01  # in pixels: torchvision refuses a box without width or height


class _Example(NamedTuple):
    """One augmented image with its objects."""

    pixels: np.ndarray  # (height, width, 3)
    extent: np.ndarray  # the height, the width and the number of objects, before any padding
    boxes: np.ndarray  # (objects, 4): left, top, right and bottom
    classes: np.ndarray  # counted from 1, as 0 is the background
    masks: np.ndarray  # (objects, height, width), or empty for a detector without masks


class SceneBatches:
    """A batch has one tensor for each field of `_Example`, padded to the largest example."""

    def __init__(
        self,
        train: SceneSet,
        classes: Sequence[str],
        design: DetectorDesign,
        scale: DepthScale,
        settings: DetectSettings,
        device: torch.device,
    ) -> None:
        self.train = train
        self.design = design
        self.scale = scale
        self.seed = settings.seed
        self.short_sides = settings.training_short_sides or (design.short_side,)
        self.device = device
        self.augmentation = AUGMENTATIONS[settings.augment]
        self.class_numbers = {name: number for number, name in enumerate(classes, start=1)}
        self.labels = np.zeros(len(train), np.int64)  # the loop expects them, and the loss does not read them

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        zoom = np.random.default_rng([self.seed, epoch, rows[0], 1]).choice(self.augmentation.zooms)
        examples = [self._example(row, epoch, zoom) for row in rows]
        batch = [pinned(_padded_stack(field), self.device) for field in zip(*examples, strict=True)]
        return lambda: [sent(field, self.device) for field in batch]

    def _example(self, row: int, epoch: int, zoom: float) -> _Example:
        scene = self.train.scenes[row]
        item = self.train.images.items[row]
        short_side = int(np.random.default_rng([self.seed, epoch, row, 2]).choice(self.short_sides))
        long_side = round(zoom * replace(self.design, short_side=short_side).long_side(scene.size))
        try:
            pixels = read_image(item.content(), long_side, self.scale, keep_aspect=True).pixels
        except UnreadableError as error:
            raise RegraftError(f"{item.name} changed during the run ({error}). Restore it.") from None
        height, width = pixels.shape[:2]
        objects = scene.targets
        # COCO gives a corner and a size. Their running sum is the two corners, (objects, 2, 2).
        corners = np.array([each.box for each in objects], np.float32).reshape(-1, 2, 2).cumsum(axis=1)
        corners *= np.array([width, height]) / scene.size
        object_masks = self._resized_masks(objects, width, height)
        if np.random.default_rng([self.seed, epoch, row]).random() < self.augmentation.flip_chance:
            pixels = pixels[:, ::-1]
            object_masks = object_masks[..., ::-1]
            corners[..., 0] = width - corners[:, ::-1, 0]
        corners[:, 1] = np.maximum(corners[:, 1], corners[:, 0] + _SMALLEST_BOX_SIDE)
        return _Example(
            pixels=pixels,
            extent=np.array([height, width, len(objects)]),
            boxes=(corners.reshape(-1, 4) * _BOX_UNITS_A_PIXEL).astype(np.int32),
            classes=np.array([self.class_numbers[each.label] for each in objects], np.int64),
            masks=object_masks,
        )

    def _resized_masks(self, objects: Sequence[Annotation], width: int, height: int) -> np.ndarray:
        if self.design.head != "mask-rcnn":
            return np.zeros((0, 1, 1), np.uint8)
        resized = np.zeros((len(objects), height, width), np.uint8)
        for index, each in enumerate(objects):
            assert each.mask is not None
            mask = Image.fromarray(masks.decoded(each.mask))
            resized[index] = np.asarray(mask.resize((width, height), Image.Resampling.NEAREST))
        return resized


def _padded_stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the arrays as one, each padded with zeros at the end of every axis."""
    stack = np.zeros((len(arrays), *np.max([array.shape for array in arrays], axis=0)), arrays[0].dtype)
    for padded, array in zip(stack, arrays, strict=True):
        padded[tuple(map(slice, array.shape))] = array
    return stack


class DetectionLoss(Objective):
    """The sum of the losses of torchvision's R-CNN."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, views: Sequence[Tensor], labels: Tensor) -> Tensor:
        pixels, extents, boxes, classes, object_masks = views
        boxes = boxes / _BOX_UNITS_A_PIXEL
        sizes = extents.tolist()
        images, targets = [], []
        for row, image in enumerate(as_images(pixels)):
            height, width, count = sizes[row]
            images.append(image[:, :height, :width])
            targets.append(
                {"boxes": boxes[row, :count], "labels": classes[row, :count], "masks": object_masks[row, :count]}
            )
        return torch.stack([loss.float() for loss in self.network(images, targets).values()]).sum()
