"""Filling an image in from a few strokes, by kernel ridge regression, which has a closed form and so answers at once.

The patches say what a place shows, and its colours place the edges. With a fitted model, the regression learns only
what the strokes change about that model's answer.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from regraft.core.settings import FitSettings
from regraft.data.images.files import UnreadableError
from regraft.data.masks.mask_set import NO_LABEL
from regraft.features.tiling import Tiling
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.fitted_model import FittedModel, readable_outputs
from regraft.tasks.segmentation.task import mask_from
from regraft.web.labelling.drawing.frames import KEPT_FRAMES, Frames, set_of
from regraft.web.labelling.drawing.mask_folder import MaskFolder

_USUAL_SIZE = 448
_CELL = 3  # the side of the cells that are classified, in pixels of the frame
_COMPONENTS = 24  # of the patches
_SAMPLES = 400  # pixels of this image's strokes, and as many of the other images'
_MOST_IMAGES = 12  # whose strokes count: those that were painted last
_PENALTY, _OTHERS_PENALTY, _MODELS_PENALTY = 0.1, 0.5, 1.0  # the larger, the more readily a sample is overruled
_KERNEL_WIDTH = 2.0  # in spreads of the features
_CELLS_AT_ONCE = 2048
_FILL_SIDE = 1280


class _Maps(NamedTuple):
    """What is known of an image before any stroke. Each is (channels, rows, columns)."""

    patches: Tensor
    colours: Tensor
    prior: Tensor  # the probability of each of the model's classes


class _Samples(NamedTuple):
    """The maps at some pixels, as (pixels, channels), and the class number of each."""

    patches: Tensor
    colours: Tensor
    prior: Tensor
    numbers: Tensor


class Filler:
    def __init__(self, masks: MaskFolder, settings: FitSettings, model: FittedModel[Any, Any] | None) -> None:
        self._masks, self._settings, self._model = masks, settings, model
        self._frames: Frames | None = None
        self._maps = lru_cache(maxsize=KEPT_FRAMES)(self._mapped)
        self._learnt: dict[int, tuple[str, _Samples]] = {}  # by image, with the revision that they are of

    def prepare(self, image: int) -> None:
        self._maps(image)

    def learn(self, pause: Callable[[], None]) -> bool:
        masks, before = self._masks, {image: revision for image, (revision, _) in self._learnt.items()}
        with masks.lock:
            latest = [image for image in masks.done if image not in masks.held_out][-_MOST_IMAGES:]
        self._learnt = {image: own for image, own in self._learnt.items() if image in latest}
        for image in reversed(latest):
            with suppress(UnreadableError):
                self._samples(image)
            pause()
        return before != {image: revision for image, (revision, _) in self._learnt.items()}

    def offer(self, image: int) -> dict[str, Any] | None:
        masks, maps = self._masks, self._maps(image)
        revision, own = self._samples(image)
        with masks.lock:
            names, size = masks.numbered, masks.shown_size(image, _FILL_SIDE)
            models = [masks.number_of(masks.add_class(name)) for name in self._model.classes] if self._model else []
            others = [samples for other, (_, samples) in self._learnt.items() if other != image and other in masks.done]
        parts = [(own, _PENALTY)]
        if others:
            joined = _Samples(*map(torch.cat, zip(*others, strict=True)))
            rows = torch.from_numpy(_balanced(joined.numbers.numpy()))
            parts.append((_Samples(*(each[rows] for each in joined)), _OTHERS_PENALTY))
        if models:  # where nothing is painted, the model's answer should stay
            parts.append((_sampled(maps, np.array(models)[maps.prior.argmax(dim=0).numpy()]), _MODELS_PENALTY))
        samples = _Samples(*map(torch.cat, zip(*(part for part, _ in parts), strict=True)))
        numbers = sorted({*samples.numbers.tolist(), *models})
        if len(numbers) < 2:
            return None
        of_model = (torch.tensor(models)[:, None] == torch.tensor(numbers)).float()
        residuals = (samples.numbers[:, None] == torch.tensor(numbers)).float() - samples.prior @ of_model
        if models:
            residuals[-len(parts[-1][0].numbers) :] = 0
        penalties = torch.cat([penalty * _commonness(part.numbers) for part, penalty in parts])
        scores = _regressed(maps, samples, residuals, penalties) + torch.einsum("mhw,mc->chw", maps.prior, of_model)
        fill = np.array(numbers, np.uint8)[mask_from((scores - scores.min()).numpy(), size)]
        with masks.lock:
            return {"layer": masks.layer(fill), "names": names, "revision": revision}

    def _mapped(self, image: int) -> _Maps:
        masks = self._masks
        with masks.lock:
            item, (width, height) = masks.item(image), masks.size(image)
        size = self._settings.size or _USUAL_SIZE
        self._frames = self._frames or Frames(
            self._settings, masks.folder.scale, lambda stride: Tiling.planned(size, width / height, stride)
        )
        pixels, patches = (each[0].cpu() for each in self._frames.of(item))
        cells = F.adaptive_avg_pool2d(pixels, (max(1, pixels.shape[1] // _CELL), max(1, pixels.shape[2] // _CELL)))
        near, far = (F.avg_pool2d(cells, side, 1, side // 2, count_include_pad=False) for side in (3, 15))
        prior = cells[:0]
        if self._model:
            (outputs,) = self._model.run(set_of(item))
            prior = torch.from_numpy(readable_outputs(item.name, outputs)["probabilities"])
            prior = F.adaptive_avg_pool2d(prior, (cells.shape[1], cells.shape[2]))
        return _Maps(patches, torch.cat([cells, near, cells - far]), prior)

    def _samples(self, image: int) -> tuple[str, _Samples]:
        with self._masks.lock:
            revision = self._masks.revision(image)
            if image in self._learnt and self._learnt[image][0] == revision:
                return self._learnt[image]
            labels = self._masks.labels(image)
        self._learnt[image] = revision, _sampled(self._maps(image), labels)
        return self._learnt[image]


def _balanced(numbers: np.ndarray) -> np.ndarray:
    """Return the places of at most `_SAMPLES` labelled numbers, equally many of each class that has enough."""
    random, labelled = np.random.default_rng(0), np.flatnonzero(numbers != NO_LABEL)
    found = numbers[labelled]
    present = np.flatnonzero(np.bincount(found))
    each = [labelled[found == number] for number in present]
    chosen = [random.choice(own, min(len(own), 1 + _SAMPLES // len(present)), replace=False) for own in each]
    return np.concatenate([labelled[:0], *chosen])


def _sampled(maps: _Maps, labels: np.ndarray) -> _Samples:
    places = _balanced(labels.ravel())
    shares = (np.stack(np.unravel_index(places, labels.shape), axis=1) + 0.5) / labels.shape
    grid = torch.from_numpy(2 * shares - 1).flip(1).float()[None, None]
    patches, colours, prior = (
        F.grid_sample(each[None], grid, padding_mode="border", align_corners=False)[0, :, 0].T for each in maps
    )
    return _Samples(patches, colours, prior, torch.from_numpy(labels.ravel()[places]).long())


def _commonness(numbers: Tensor) -> Tensor:
    """Return a factor for each sample's penalty, so that a class with few pixels is not outvoted."""
    counts = numbers.bincount()[numbers].float()
    return (counts / counts.mean()).sqrt()


def _regressed(maps: _Maps, samples: _Samples, targets: Tensor, penalties: Tensor) -> Tensor:
    """Return the regression onto the samples' (samples, classes) targets at every cell, with an exponential kernel."""
    patches, cells = maps.patches.flatten(1).T, maps.colours.shape[1:]
    with seeded(0):
        every = torch.cat([patches, samples.patches[::4]])
        axes = torch.pca_lowrank(every, min(_COMPONENTS, *every.shape), niter=1)[2]
    axes = axes / _spread(every @ axes)
    reduced = F.interpolate((patches @ axes).T.reshape(1, -1, *maps.patches.shape[1:]), cells, mode="bilinear")[0]
    colour_spread = _spread(maps.colours.flatten(1).T)
    known = torch.cat([samples.patches @ axes, samples.colours / colour_spread], dim=1) / _KERNEL_WIDTH
    asked = torch.cat([reduced, maps.colours / colour_spread]).flatten(1).T / _KERNEL_WIDTH

    def kernel(rows: Tensor) -> Tensor:
        return torch.cdist(rows, known).neg_().exp_()

    weights = torch.linalg.solve(kernel(known) + torch.diag(penalties), targets)
    return torch.cat([kernel(rows) @ weights for rows in asked.split(_CELLS_AT_ONCE)]).T.reshape(-1, *cells)


def _spread(rows: Tensor) -> Tensor:
    return rows.var(dim=0, correction=0).sum().sqrt().clamp(min=0.01)  # a flat image has none
