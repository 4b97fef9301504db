"""How a small anomaly model is made from a large one.

The student's encoder learns the teacher's features patch by patch, on crops of the same frames. It is shown half of the
normal images and any unlabelled ones, but no label. Then an anomaly head is fitted on it as `fit` would, and only the
images that it was never shown set the threshold and give the stated figures.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from regraft.core.budget import Budget
from regraft.core.processes import broadcast
from regraft.core.progress import progress
from regraft.data.image_set import ImageSet
from regraft.networks.augment.views import as_images, pinned, sent
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.distillation import Counts
from regraft.train.distillation import principal_components

MOST_FRAMES = 300
_MOST_PATCHES = 300_000
_COMPONENTS = 96
_CROP_PATCHES = 12  # along a crop's side
_CROPS_A_FRAME = 8  # in an epoch
_LEAST_FRAMES = 2


@dataclass(frozen=True, eq=False)
class PatchTargets:
    """Frames at the teacher's resolution, each with the teacher's features as (rows, columns, components)."""

    frames: list[np.ndarray]
    features: list[Tensor]
    stride: int
    counts: Counts


def patch_targets(teacher: AnomalyModel, images: ImageSet, labelled: int, budget: Budget | None) -> PatchTargets:
    """Show the teacher the images in turn, until the budget or the room for their patches is used up.

    The first `labelled` of them are training images.
    """
    branch, frames, patches = teacher.network.branch, [], list[Tensor]()
    with progress("Showing the teacher images", len(images)) as advance:
        for result in branch.each_frame(images, teacher.scale, teacher.inference, branch, branch):
            if not isinstance(result, str):
                frames.append(result[0].pixels)
                patches.append(result[1][0].half().cpu())
            advance(1)
            is_late = budget is not None and len(frames) >= _LEAST_FRAMES and broadcast(budget.left <= 0)
            if is_late or sum(map(len, patches)) >= _MOST_PATCHES:
                break
    stride = branch.tiling.stride
    components = principal_components(torch.cat(patches).float(), _COMPONENTS).split([len(own) for own in patches])
    features = [own.unflatten(0, (len(frame) // stride, -1)) for frame, own in zip(frames, components, strict=True)]
    labelled = min(labelled, len(frames))
    return PatchTargets(frames, features, stride, Counts(labelled, len(frames) - labelled, 0))


class PatchCrops:
    """Batches of square crops along the teacher's patches, with the teacher's features for them.

    A crop is resized by about `zoom`, to a whole number of the student's patches, which are `stride` pixels wide.
    """

    def __init__(self, targets: PatchTargets, zoom: float, stride: int, seed: int, device: torch.device) -> None:
        self.targets, self.seed, self.device = targets, seed, device
        self.patches = min(_CROP_PATCHES, *(side for own in targets.features for side in own.shape[:2]))
        self.side = 2 * stride * max(1, round(zoom * self.patches * targets.stride / (2 * stride)))
        self.labels = np.zeros(_CROPS_A_FRAME * len(targets.frames), np.int64)

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        crops, features = zip(*(self._crop(row, epoch) for row in rows.tolist()), strict=True)
        ready = [pinned(np.stack(each), self.device) for each in (crops, features)]
        return lambda: [as_images(sent(ready[0], self.device)), sent(ready[1], self.device)]

    def _crop(self, row: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        frame, features = self.targets.frames[row // _CROPS_A_FRAME], self.targets.features[row // _CROPS_A_FRAME]
        random = np.random.default_rng([self.seed, epoch, row])
        top, left = (int(random.integers(side - self.patches + 1)) for side in features.shape[:2])
        box = np.array([left, top, left + self.patches, top + self.patches]) * self.targets.stride
        crop = Image.fromarray(frame).crop(tuple(box)).resize((self.side, self.side), Image.Resampling.BICUBIC)
        return np.asarray(crop), features[top : top + self.patches, left : left + self.patches].numpy()
