"""How a small anomaly model is made from a large one.

The student's encoder learns the teacher's features patch by patch, on crops of the same frames. It is shown half of the
normal images and any unlabelled ones. Without real defects, it also learns the teacher's map of copies with made-up
ones. That map comes from a memory of the shown images alone: the teacher's own head has learnt from every image, and
would pass them on. Then a head is fitted as `fit` would, and only the images that the encoder was never shown set the
threshold and give the stated figures.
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
from regraft.data.images.reader import digest
from regraft.networks.augment.views import as_images, pinned, sent
from regraft.tasks.anomaly.made_up_defects import with_made_up_defects
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.distillation import Counts
from regraft.tasks.patch_bags import Bags
from regraft.train.distillation import principal_components

MOST_FRAMES = 300
_MOST_PATCHES = 300_000
_COMPONENTS = 96
_MEMORY_SIZE = 2048
_CROP_PATCHES = 12  # along a crop's side
_CROPS_A_FRAME = 8  # in an epoch, or half as many where there are copies
_LEAST_FRAMES = 2


@dataclass(frozen=True, eq=False)
class PatchTargets:
    """Frames at the teacher's resolution, each with the teacher's features as (rows, columns, components).

    If some have made-up defects, `maps` has the score of each patch, as (rows, columns).
    """

    frames: list[np.ndarray]
    features: list[Tensor]
    maps: list[Tensor]
    stride: int
    counts: Counts


def patch_targets(
    teacher: AnomalyModel, images: ImageSet, labelled: int, copies: int, seed: int, budget: Budget | None
) -> PatchTargets:
    """Show the teacher the images in turn, until the budget or the room for their patches is used up.

    The first `labelled` of them are training images. Each is followed by `copies` of it with made-up defects.
    """
    branch, frames, patches = teacher.network.branch, list[np.ndarray](), list[Tensor]()
    stride, versions = branch.tiling.stride, 1 + copies

    def with_copies(batch: Tensor) -> list[tuple[np.ndarray, Tensor]]:
        frame = (255 * batch[0]).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
        random = np.random.default_rng([seed, *digest(frame)])
        return [
            (own, branch(as_images(torch.from_numpy(own[None]).to(batch.device)))[0].half().cpu())
            for own in (frame, *(with_made_up_defects(frame, stride, random) for _ in range(copies)))
        ]

    with progress("Showing the teacher images", len(images)) as advance:
        for result in branch.each_frame(images, teacher.scale, teacher.inference, branch, with_copies):
            for frame, own in () if isinstance(result, str) else result[1]:
                frames.append(frame)
                patches.append(own)
            advance(1)
            is_late = budget is not None and len(frames) >= _LEAST_FRAMES * versions and broadcast(budget.left <= 0)
            if is_late or sum(map(len, patches)) >= _MOST_PATCHES:
                break

    def by_frame(values: Tensor) -> list[Tensor]:
        parts = values.split([len(own) for own in patches])
        return [own.unflatten(0, (len(frame) // stride, -1)) for frame, own in zip(frames, parts, strict=True)]

    features = by_frame(principal_components(torch.cat(patches).float(), _COMPONENTS))
    maps = by_frame(_novelties(patches, versions, branch.widths, seed)) if copies else []
    count = len(frames) // versions
    return PatchTargets(frames, features, maps, stride, Counts(min(labelled, count), max(0, count - labelled), 0))


def _novelties(patches: list[Tensor], versions: int, widths: list[int], seed: int) -> Tensor:
    """Return each patch's standardised squared distance from the nearest one in the other images, as they came."""
    originals = patches[::versions]
    bags = Bags(originals, [len(own) for own in originals], widths)
    memory, distances = bags.sample(np.arange(len(bags)), seed).coreset(seed, _MEMORY_SIZE), []
    for number, own in enumerate(patches):
        nearest = memory.nearest_by_image(own * bags.scales, len(bags))
        nearest[:, number // versions] = torch.inf
        distances.append(nearest.amin(dim=1).nan_to_num(posinf=0))
    spread, mean = torch.std_mean(torch.cat(distances), correction=0)
    return (torch.cat(distances) - mean) / (spread + 1e-6)


class PatchCrops:
    """Batches of square crops along the teacher's patches, with the teacher's features and any map for them.

    A crop is resized by about `zoom`, to a whole number of the student's patches, which are `stride` pixels wide.
    """

    def __init__(self, targets: PatchTargets, zoom: float, stride: int, seed: int, device: torch.device) -> None:
        self.targets, self.seed, self.device = targets, seed, device
        self.patches = min(_CROP_PATCHES, *(side for own in targets.features for side in own.shape[:2]))
        self.side = 2 * stride * max(1, round(zoom * self.patches * targets.stride / (2 * stride)))
        self.each = _CROPS_A_FRAME // 2 if targets.maps else _CROPS_A_FRAME
        self.labels = np.zeros(self.each * len(targets.frames), np.int64)

    def prepare(self, rows: np.ndarray, epoch: int) -> Callable[[], list[Tensor]]:
        parts = zip(*(self._crop(row, epoch) for row in rows.tolist()), strict=True)
        crops, *targets = (pinned(np.stack(each), self.device) for each in parts)
        return lambda: [as_images(sent(crops, self.device)), *(sent(each, self.device) for each in targets)]

    def _crop(self, row: int, epoch: int) -> list[np.ndarray]:
        targets, number = self.targets, row // self.each
        random = np.random.default_rng([self.seed, epoch, row])
        top, left = (int(random.integers(side - self.patches + 1)) for side in targets.features[number].shape[:2])
        box = np.array([left, top, left + self.patches, top + self.patches]) * targets.stride
        crop = Image.fromarray(targets.frames[number]).crop(tuple(box.tolist()))
        window = np.s_[top : top + self.patches, left : left + self.patches]
        return [
            np.asarray(crop.resize((self.side, self.side), Image.Resampling.BICUBIC)),
            *(each[number][window].numpy() for each in (targets.features, targets.maps) if each),
        ]
