"""How well maps of anomaly scores agree with the masks of the defects. Masks are only scored, never learnt from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regraft.core.errors import some
from regraft.core.progress import warn
from regraft.data.image_set import ImageSet
from regraft.data.images.masks import read_mask
from regraft.data.images.reader import UnreadableError
from regraft.data.mask_files import masks_of
from regraft.tasks.drawing import enlarged
from regraft.tasks.statistics.ranking import auroc

_SIDE = 512
_NEAR = 0.02  # of the image's diagonal
_MOST_RANKED_PIXELS = 1_000_000


class Localisation(NamedTuple):
    masks: int = 0
    peak_on_mask: float | None = None
    pixel_auroc: float | None = None


def localisation(defects: ImageSet, maps: Sequence[np.ndarray]) -> Localisation:
    """Score the maps of those defects that have a mask."""
    found = zip(defects.items, masks_of(defects).of_images, maps, strict=True)
    pairs = [(item, paths, own) for item, paths, own in found if paths]
    stride = 1 + len(pairs) * _SIDE**2 // _MOST_RANKED_PIXELS
    hits, scores, truths, unusable = [], [], [], []
    for item, paths, patch_scores in pairs:
        try:
            mask = read_mask(paths, item.content(), _SIDE)
        except UnreadableError as error:
            unusable.append(f"{paths[0]} ({error})")
            continue
        pixel_scores = enlarged(patch_scores, (mask.shape[1], mask.shape[0]))
        peak = np.unravel_index(pixel_scores.argmax(), mask.shape)
        hits.append(np.linalg.norm(np.argwhere(mask) - peak, axis=1).min() <= _NEAR * math.hypot(*mask.shape))
        scores.append(pixel_scores.ravel()[::stride])
        truths.append(mask.ravel()[::stride])
    if unusable:
        warn(f"These masks are not used: {some(unusable, 3)}.")
    if not hits:
        return Localisation()
    return Localisation(len(hits), float(np.mean(hits)), auroc(np.concatenate(scores), np.concatenate(truths)))
