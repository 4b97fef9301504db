"""How well maps of anomaly scores agree with the masks of the defects. Masks are only scored, never learnt from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regraft.core.errors import some
from regraft.core.progress import warn
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import UnreadableError, read_image
from regraft.data.mask_files import masks_of
from regraft.tasks.heat_maps import enlarged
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
    pairs = [(path, own) for path, own in zip(masks_of(defects), maps, strict=True) if path]
    stride = 1 + len(pairs) * _SIDE**2 // _MOST_RANKED_PIXELS
    hits, scores, truths, unusable = [], [], [], []
    for path, patch_scores in pairs:
        mask = _read_mask(path)
        if mask is None or not mask.any():
            unusable.append(path)
            continue
        pixel_scores = enlarged(patch_scores, (mask.shape[1], mask.shape[0]))
        peak = np.unravel_index(pixel_scores.argmax(), mask.shape)
        hits.append(np.linalg.norm(np.argwhere(mask) - peak, axis=1).min() <= _NEAR * math.hypot(*mask.shape))
        scores.append(pixel_scores.ravel()[::stride])
        truths.append(mask.ravel()[::stride])
    if unusable:
        warn(f"These masks are empty or unreadable, so they are not used: {some(unusable, 3)}.")
    if not hits:
        return Localisation()
    return Localisation(len(hits), float(np.mean(hits)), auroc(np.concatenate(scores), np.concatenate(truths)))


def _read_mask(path: str) -> np.ndarray | None:
    """Return where the mask is set, be its values 0 and 1 or 0 and 255."""
    try:
        values = read_image(path, _SIDE, DepthScale(), keep_aspect=True).pixels.max(axis=2)
    except UnreadableError:
        return None
    return values > values.max() // 4
