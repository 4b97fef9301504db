"""What the loop needs to train a detector: batches of scenes, and the loss."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from regraft.augment.views import as_images, pinned, sent
from regraft.base.errors import RegraftError, look_up
from regraft.base.settings import DetectSettings
from regraft.data import masks
from regraft.data.annotations import SceneSet
from regraft.data.depth import DepthScale
from regraft.data.reader import UnreadableError, read_image
from regraft.networks.detector_design import DetectorDesign
from regraft.objectives.objective import Objective

_PARTS = 4096  # boxes travel as integers, in these parts of a pixel, so that mixed precision does not round them
_ZOOMS = 5 / 6, 1.0, 7 / 6  # a few fixed ones let the device keep its tuned kernels
# The chance of a flip, and the zooms.
AUGMENTATIONS: dict[str, tuple[float, tuple[float, ...]]] = {
    "none": (0, (1,)),
    "flip": (0.5, (1,)),
    "scale": (0, _ZOOMS),
    "flip-scale": (0.5, _ZOOMS),
}


class SceneBatches:
    """A batch is five tensors: images, their sizes, boxes, classes and masks, each padded to the batch's largest."""

    def __init__(
        self,
        train: SceneSet,
        classes: Sequence[str],
        design: DetectorDesign,
        scale: DepthScale,
        settings: DetectSettings,
        device: torch.device,
    ) -> None:
        self.train, self.design, self.scale, self.seed, self.device = train, design, scale, settings.seed, device
        self.flip_chance, self.zooms = look_up("augmentation for a detector", settings.augment, AUGMENTATIONS)
        self.numbers = {name: number for number, name in enumerate(classes, start=1)}
        self.labels = np.zeros(len(train), np.int64)

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        zoom = np.random.default_rng([self.seed, epoch, rows[0], 1]).choice(self.zooms)
        examples = [self.example(row, epoch, zoom) for row in rows]
        ready = [pinned(_stacked(part), self.device) for part in zip(*examples, strict=True)]
        return lambda: [sent(part, self.device) for part in ready]

    def example(self, row: int, epoch: int, zoom: float) -> tuple[np.ndarray, ...]:
        scene, item = self.train.scenes[row], self.train.images.items[row]
        try:
            side = round(zoom * self.design.long_side(scene.size))
            pixels = read_image(item.content(), side, self.scale, keep_aspect=True).pixels
        except UnreadableError as error:
            raise RegraftError(f"{item.name} changed during the run ({error}). Restore it.") from None
        (height, width), targets = pixels.shape[:2], scene.targets
        boxes = np.array([each.box for each in targets], np.float32).reshape(-1, 2, 2).cumsum(axis=1)
        boxes *= np.array([width, height]) / scene.size
        drawn = np.zeros((len(targets), height, width) if self.design.head == "mask-rcnn" else (0, 1, 1), np.uint8)
        for place, each in zip(range(len(drawn)), targets, strict=False):
            assert each.mask is not None
            mask = Image.fromarray(masks.decoded(each.mask))
            drawn[place] = np.asarray(mask.resize((width, height), Image.Resampling.NEAREST))
        if np.random.default_rng([self.seed, epoch, row]).random() < self.flip_chance:
            pixels, drawn = pixels[:, ::-1], drawn[..., ::-1]
            boxes[..., 0] = width - boxes[:, ::-1, 0]
        # torchvision refuses a box that has shrunk to noeach.
        boxes[:, 1] = np.maximum(boxes[:, 1], boxes[:, 0] + 0.01)
        numbers = np.array([self.numbers[each.label] for each in targets], np.int64)
        return (
            pixels,
            np.array([height, width, len(targets)]),
            (boxes.reshape(-1, 4) * _PARTS).astype(np.int32),
            numbers,
            drawn,
        )


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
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
        pixels, extents, boxes, classes, drawn = views
        images, targets, boxes = [], [], boxes / _PARTS
        for row, (image, (height, width, count)) in enumerate(zip(as_images(pixels), extents.tolist(), strict=True)):
            images.append(image[:, :height, :width])
            targets.append({"boxes": boxes[row, :count], "labels": classes[row, :count], "masks": drawn[row, :count]})
        return torch.stack([loss.float() for loss in self.network(images, targets).values()]).sum()
