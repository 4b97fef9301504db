"""Finding the images that are one picture resized, saved again, brightened, mirrored, turned or barely cropped.

A nearest-neighbour search proposes a few pairs for each image, and each pair is then checked by itself. Both work on
the cosine transform (DCT) of the grey thumbnails, here called their spectra. docs/duplicates.md has the measurements
behind the thresholds.
"""

import numpy as np
import scipy

from regraft.core.cache import scratch_array
from regraft.data.copies.neighbours import neighbour_pairs
from regraft.data.copies.signatures import SIDE, Signatures

_NEIGHBOURS = 3
_BATCH = 256

# A band is the lowest so many frequencies along each axis.
_COARSE_BAND, _MIDDLE_BAND, _FINE_BAND = 12, 16, 24
_NOISE = 8  # a coefficient below this is mostly noise, and counts for less
_COARSE_CORRELATION = 0.6  # a pair below this is not worth aligning
_MIDDLE_CORRELATION, _FINE_CORRELATION = 0.97, 0.86  # either will do: a tiny copy has lost the fine band

_MOST_SHIFT = 1.0  # pixels of the thumbnail, at its edge
_MOST_BRIGHTENING = 0.25  # as a share
_MOST_CONTRAST_RATIO = 1.5
_MOST_COLOUR_DIFFERENCE = 16  # levels of Cb or Cr
# What may differ at any one place, in grey levels. The noise of a large original averages out in its thumbnail, so
# what is left there is a real difference, such as a defect. A small original keeps its noise.
_TOLERANCE_OF_LARGE, _TOLERANCE_OF_SMALL = 3.0, 16.0
_TOLERANCE_TIMES_SIDE = 400  # divided by the original's shorter side, and added to the tolerance of a large one
_TOLERANCE_FOR_CLIPPING = 100  # times the brightening, which clips highlights

_STEPS = np.arange(SIDE, dtype=np.float32)  # both the pixels and the frequencies along an axis
_FROM_CENTRE = (2 * _STEPS + 1) / SIDE - 1
_SQUARED_FREQUENCY = _STEPS[:, None] ** 2 + _STEPS**2
_MIRRORED = (-1) ** _STEPS  # mirroring an image negates its odd frequencies
_INSIDE = slice(2, -2)  # a cropped copy lacks the border


def _waves(positions: np.ndarray, phase: float = 0) -> np.ndarray:
    """Return the orthonormal DCT basis at the positions, (..., positions, frequencies)."""
    amplitudes = np.sqrt(np.where(_STEPS == 0, 1, 2) / SIDE).astype(np.float32)
    return amplitudes * np.cos((positions[..., None] + 0.5) * _STEPS * (np.pi / SIDE) + phase)


_BASIS = _waves(_STEPS)
_BLUR = np.exp(-0.5 * (_STEPS * (np.pi / SIDE)) ** 2)  # a Gaussian of one pixel
_BLURRED = (_BASIS * _BLUR)[_INSIDE]
_BLURRED_SLOPE = (_waves(_STEPS, np.pi / 2) * _STEPS * (np.pi / SIDE) * _BLUR)[_INSIDE]


def near_duplicate_leaders(signatures: Signatures, rows: np.ndarray, turned_too: bool = True) -> np.ndarray:
    """Return, for each of the rows, the place in `rows` of the image that stands for its set of copies."""
    leaders = np.arange(len(rows))
    searched = np.arange(len(rows))
    # An image has few neighbours, so many copies of it first form several sets. Their leaders are compared again.
    while len(searched) > 1:
        local = _star_centres(len(searched), _pairs_of_copies(signatures, rows[searched], turned_too))
        moved = np.arange(len(rows))
        moved[searched] = searched[local]
        leaders = moved[leaders]
        searched = searched[np.bincount(local, minlength=len(local)) > 1]
    return leaders


def _star_centres(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return a centre for each node of a graph, at most two links away, with the best connected nodes as centres.

    Connected components would make one set of a whole video, as each frame passes for a copy of the next.
    """
    links = scipy.sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    graph = (links + links.T).tocsr()
    degrees = np.diff(graph.indptr)
    centres = np.arange(count)
    is_free = degrees > 0
    left_over = []
    for node in np.argsort(-degrees, kind="stable")[: is_free.sum()]:
        if not is_free[node]:
            continue
        adjacent = graph.indices[graph.indptr[node] : graph.indptr[node + 1]]
        free = adjacent[is_free[adjacent]]
        if not len(free):
            left_over.append((node, adjacent[0]))
        centres[free] = node
        is_free[free] = is_free[node] = False
    for node, neighbour in left_over:
        centres[node] = centres[neighbour]
    return centres


def _pairs_of_copies(signatures: Signatures, rows: np.ndarray, turned_too: bool) -> np.ndarray:
    """Return pairs of places in `rows`, (pairs, 2), whose images are copies of each other."""
    width = _descriptors(_spectra(signatures.take(rows[:1]))).shape[1]
    descriptors = scratch_array((len(rows), width), np.float32)
    for start in range(0, len(rows), _BATCH):
        descriptors[start : start + _BATCH] = _descriptors(_spectra(signatures.take(rows[start : start + _BATCH])))
    pairs = neighbour_pairs(descriptors, _NEIGHBOURS)
    batches = np.array_split(pairs, len(pairs) // _BATCH + 1)
    return pairs[np.concatenate([are_copies(signatures, rows[batch], turned_too) for batch in batches])]


def _spectra(signatures: np.ndarray) -> np.ndarray:
    return _BASIS.T @ signatures["grey"].astype(np.float32) @ _BASIS


def _descriptors(spectra: np.ndarray) -> np.ndarray:
    """Return a unit vector for each spectrum that mirroring, quarter turns and contrast leave as it is."""
    band = slice(_COARSE_BAND)
    # Low frequencies are the strongest in every photo. Weighting by frequency lets each count about the same.
    sizes = np.sqrt(np.abs(spectra[:, band, band]) * np.sqrt(_SQUARED_FREQUENCY[band, band]))
    down, across = (places[1:] for places in np.triu_indices(_COARSE_BAND))
    sums = sizes[:, down, across] + sizes[:, across, down]
    gaps = np.abs(sizes[:, down, across] - sizes[:, across, down])[:, down != across]
    signed = sizes * np.sign(spectra[:, band, band])
    even = (signed[:, down, across] + signed[:, across, down])[:, (down % 2 == 0) & (across % 2 == 0)]
    parts = [sums - sums.mean(axis=1, keepdims=True), gaps - gaps.mean(axis=1, keepdims=True), even / 2]
    return _unit(np.concatenate(parts, axis=1))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-3)


def are_copies(signatures: Signatures, pairs: np.ndarray, turned_too: bool) -> np.ndarray:
    """Return whether each pair of rows shows one picture. Each check runs on the pairs that passed the last."""
    firsts, seconds = signatures.take(pairs[:, 0]), signatures.take(pairs[:, 1])
    first, second = _spectra(firsts), _spectra(seconds)
    correlations = _correlations_when_turned(first, second)[:, : None if turned_too else 1]
    turns = correlations.argmax(axis=1)
    brightening = np.abs(first[:, 0, 0] - second[:, 0, 0]) / np.maximum(first[:, 0, 0], second[:, 0, 0]).clip(min=1)
    kept = np.flatnonzero((correlations.max(axis=1) >= _COARSE_CORRELATION) & (brightening <= _MOST_BRIGHTENING))
    are_copies = np.zeros(len(pairs), bool)
    if not len(kept):
        return are_copies

    turned = _turned(seconds[kept], turns[kept])
    first = first[kept]
    second = _aligned(first, _spectra(turned))
    colour_difference = np.abs(firsts["colour"][kept].astype(int) - turned["colour"]).max(axis=(1, 2, 3))
    contrasts = np.stack([_blurred(first), _blurred(second)]).std(axis=(2, 3))
    is_alike = _correlation(first, second, _MIDDLE_BAND) >= _MIDDLE_CORRELATION
    is_alike |= _correlation(first, second, _FINE_BAND) >= _FINE_CORRELATION
    is_alike &= colour_difference <= _MOST_COLOUR_DIFFERENCE
    is_alike &= contrasts.max(axis=0) <= _MOST_CONTRAST_RATIO * contrasts.min(axis=0)
    kept = kept[is_alike]
    if not len(kept):
        return are_copies

    differences = _largest_difference(first[is_alike], second[is_alike]) - _TOLERANCE_FOR_CLIPPING * brightening[kept]
    for place, difference in zip(kept, differences, strict=True):
        if difference <= _TOLERANCE_OF_LARGE:
            are_copies[place] = True
        elif difference <= _TOLERANCE_OF_SMALL:  # only now are the sizes worth decoding the originals for
            side = min(map(signatures.short_side, pairs[place]))
            are_copies[place] = difference <= _TOLERANCE_OF_LARGE + _TOLERANCE_TIMES_SIDE / side
    return are_copies


def _soft_signs(spectra: np.ndarray, band: int) -> np.ndarray:
    """Return a band with its coefficients squashed towards ±1, without the mean, and scaled to a norm of 1.

    Images of one kind share their few strong frequencies. Only copies also share the many weak ones.
    """
    coefficients = spectra[:, :band, :band].reshape(-1, band * band)
    signs = coefficients / np.sqrt(coefficients**2 + _NOISE**2)
    signs[:, 0] = 0
    return _unit(signs).reshape(-1, band, band)


def _correlation(first: np.ndarray, second: np.ndarray, band: int) -> np.ndarray:
    """Return the phase correlation of each pair of spectra, from -1 to 1."""
    return (_soft_signs(first, band) * _soft_signs(second, band)).sum(axis=(1, 2))


def _correlations_when_turned(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the coarse correlations, (pairs, 8), with the second image in each orientation that `_turned` gives."""
    first, second = _soft_signs(first, _COARSE_BAND), _soft_signs(second, _COARSE_BAND)
    mirrors = np.stack([np.ones_like(_MIRRORED), _MIRRORED])[:, :_COARSE_BAND]
    products = np.stack([first * second, first * second.swapaxes(1, 2)], axis=1)
    return (mirrors @ products @ mirrors.T).reshape(-1, 8)


def _turned(signatures: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Return the signatures transposed (bit 4 of the turn), then upside down (bit 2) and mirrored (bit 1)."""
    turned = signatures.copy()
    for images in (turned["grey"], turned["colour"]):
        images[turns & 4 > 0] = images[turns & 4 > 0].swapaxes(1, 2)
        images[turns & 2 > 0] = images[turns & 2 > 0, ::-1]
        images[turns & 1 > 0] = images[turns & 1 > 0, :, ::-1]
    return turned


def _aligned(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the second spectra, slightly shifted and stretched to fit the first (the method of Lucas and Kanade)."""
    # Each axis has a shift at either edge, and the shifts between them are interpolated.
    edges = np.stack([1 - _FROM_CENTRE, 1 + _FROM_CENTRE]) / 2
    shifts = np.zeros((len(first), 4), np.float32)
    aligned = second
    for _ in range(2):
        mean = (first + aligned) / 2
        down, across = _BLURRED_SLOPE @ mean @ _BLURRED.T, _BLURRED @ mean @ _BLURRED_SLOPE.T
        movements = [down * edge[_INSIDE, None] for edge in edges] + [across * edge[_INSIDE] for edge in edges]
        weights, _ = _least_squares(_blurred(first - aligned), movements + _changes_of_tone(mean))
        shifts = (shifts + weights[:, :4]).clip(-_MOST_SHIFT, _MOST_SHIFT).astype(np.float32)
        vertical, horizontal = _waves(_STEPS + shifts[:, :2] @ edges), _waves(_STEPS + shifts[:, 2:] @ edges)
        aligned = _BASIS.T @ vertical @ second @ horizontal.swapaxes(1, 2) @ _BASIS
    return aligned


def _largest_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the largest local difference of each pair, in grey levels, that no change of tone accounts for."""
    _, residuals = _least_squares(_blurred(first - second), _changes_of_tone((first + second) / 2))
    return np.abs(residuals).max(axis=1)


def _blurred(spectra: np.ndarray) -> np.ndarray:
    return _BLURRED @ spectra @ _BLURRED.T


def _changes_of_tone(spectra: np.ndarray) -> list[np.ndarray]:
    """Return what a change of brightness, contrast, gamma and sharpness would each add to the blurred images."""
    images = _blurred(spectra) - spectra[:, :1, :1] / SIDE
    return [np.ones_like(images), images, images**2 / 255, _blurred(spectra * _SQUARED_FREQUENCY / SIDE**2)]


def _least_squares(targets: np.ndarray, terms: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Fit each target image as a weighted sum of its terms. Return the weights and the flattened residuals."""
    design = np.stack(terms, axis=1, dtype=np.float64).reshape(len(targets), len(terms), -1)
    values = targets.reshape(len(targets), -1, 1).astype(np.float64)
    ridge = np.eye(len(terms))  # a term is all zero where an image has no detail along an axis
    weights = np.linalg.solve(design @ design.swapaxes(1, 2) + ridge, design @ values)
    return weights[..., 0], (values - design.swapaxes(1, 2) @ weights)[..., 0]
