"""Learning which patches matter from the labels of whole images, which is multiple-instance learning.

An image is a bag of patches. Those of a class that are unlike any patch of the other classes are the first suspects. A
matched filter is fitted to them, picks better ones, and is fitted again (MI-SMF; Zare, Jiao and Glenn, 2018). All is in
closed form, and the background's covariance comes from thousands of patches, so three examples can be enough.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.core import cache
from regraft.networks.patches import squared_distances, top_count

MEMORY_SIZE = 6144
SAMPLED_PATCHES = 48_000
_SKETCH_CHANNELS = 96
_MEMORY_ROUNDS = 24
_SHRINKAGE = 0.2  # of the covariance towards its mean variance
_FILTER_ROUNDS = 6
_NOVELTY_WEIGHT = 0.5  # in picking a bag's patches, beside the filter's response; both are in standard deviations
_SUSPECTS = 256  # the patches of a bag that the filter picks among
_PATCHES_AT_ONCE = 2048


class Bags:
    """The patches of some images, in half precision, and on the disk if they are many.

    They are given out scaled, so that each stage varies as much as any other.
    """

    def __init__(self, images: Iterable[Tensor], counts: Sequence[int], stage_widths: Sequence[int]) -> None:
        self.counts = np.array(counts)
        self._starts = np.concatenate([[0], self.counts.cumsum()])
        self.values = cache.scratch_array((self.counts.sum(), sum(stage_widths)), np.float16)  # not scaled
        self._values = torch.from_numpy(self.values)
        for start, patches in zip(self._starts[:-1], images, strict=True):
            self._values[start : start + len(patches)] = patches
        variances = self._values[:: len(self._values) // 5000 + 1].float().var(dim=0, correction=0)
        self.scales = torch.cat(
            [(own.sum() + 1e-8).rsqrt().expand(len(own)) for own in variances.split([*stage_widths])]
        )

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, row: int) -> Tensor:
        return self._values[self._starts[row] : self._starts[row + 1]] * self.scales

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def sample(self, rows: np.ndarray, seed: int) -> "Sample":
        """Return a bounded number of patches from those images, at random."""
        owners = np.repeat(np.arange(len(self)), self.counts)
        among = np.flatnonzero(np.isin(owners, rows))
        places = np.sort(np.random.default_rng(seed).permutation(among)[:SAMPLED_PATCHES])
        weights = torch.full((len(places),), len(among) / len(places))
        return Sample(self._values[places] * self.scales, owners[places], weights)


class Sample(NamedTuple):
    patches: Tensor
    owners: np.ndarray  # the row of each patch's image
    weights: Tensor  # how many patches each stands for

    def with_images(self, images: Sequence[Tensor], rows: np.ndarray) -> "Sample":
        """Return these patches, and all those of some more images."""
        owners = np.repeat(rows, [len(patches) for patches in images])
        weights = torch.cat([self.weights, torch.ones(len(owners))])
        return Sample(torch.cat([self.patches, *images]), np.append(self.owners, owners), weights)

    def subset(self, places: np.ndarray) -> "Sample":
        return Sample(self.patches[torch.tensor(places)], self.owners[places], self.weights[torch.tensor(places)])

    def joined(self, other: "Sample") -> "Sample":
        patches, weights = torch.cat([self.patches, other.patches]), torch.cat([self.weights, other.weights])
        return Sample(patches, np.append(self.owners, other.owners), weights)

    def coreset(self, seed: int, size: int = MEMORY_SIZE) -> "Sample":
        """Return a memory that covers these patches, rare ones too.

        Each round draws patches in proportion to their squared distance from those so far, as k-means|| does. Each
        that is kept takes over the weight of those nearest to it, so a coreset of a coreset and further patches is
        drawn much as one of all patches at once would be, which is known as merge and reduce.
        """
        if len(self.patches) <= size:
            return self
        generator = torch.Generator().manual_seed(seed)
        sketch = self.patches @ torch.randn(self.patches.shape[1], _SKETCH_CHANNELS, generator=generator)
        distances, nearest = torch.full((len(sketch),), 1e9), torch.zeros(len(sketch), dtype=torch.int64)
        chosen = []
        for _ in range(_MEMORY_ROUNDS):
            odds = (distances + 1e-9) * self.weights
            chosen.append(torch.multinomial(odds, size // _MEMORY_ROUNDS, generator=generator))
            least, which = squared_distances(sketch, sketch[chosen[-1]]).min(dim=1)
            nearest = chosen[-1][which].where(least < distances, nearest)
            distances = distances.minimum(least.clamp(min=0))
        places = torch.cat(chosen).unique()
        nearest[places] = places
        weights = torch.zeros(len(sketch)).index_add(0, nearest, self.weights)
        return Sample(self.patches[places], self.owners[places.numpy()], weights[places])

    def nearest_by_image(self, patches: Tensor, images: int) -> Tensor:
        """Return each patch's squared distance from the nearest of each image, or infinity, as (patches, images).

        The owners must be in order, as `Bags.sample` gives them.
        """
        owners, counts = np.unique(self.owners, return_counts=True)
        nearest = torch.full((len(patches), images), torch.inf)
        for part, out in zip(patches.split(_PATCHES_AT_ONCE), nearest.split(_PATCHES_AT_ONCE), strict=True):
            by_owner = squared_distances(part, self.patches).split(counts.tolist(), dim=1)
            out[:, owners] = torch.stack([own.amin(dim=1) for own in by_owner], dim=1)
        return nearest


class Background(NamedTuple):
    """The moments of some patches, which add and subtract."""

    size: int
    total: Tensor
    products: Tensor

    @classmethod
    def of(cls, patches: Tensor) -> "Background":
        return cls(len(patches), patches.sum(dim=0).double(), (patches.T @ patches).double())

    def less(self, patches: Tensor) -> "Background":
        other = Background.of(patches)
        return Background(self.size - other.size, self.total - other.total, self.products - other.products)


class MatchedFilters:
    """Filters that respond to a target against one background. On that, their responses have mean 0 and spread 1."""

    def __init__(self, background: Background) -> None:
        mean = background.total / max(1, background.size)
        covariance = background.products / max(1, background.size) - torch.outer(mean, mean)
        floor = _SHRINKAGE * covariance.diagonal().mean().clamp(min=0) + 1e-6
        self._factor = torch.linalg.cholesky(covariance + floor * torch.eye(len(mean))).float()
        self._mean, self._covariance = mean.float(), covariance.float()

    def fit(self, bags: Iterable[Tensor], novelties: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of a filter for what the bags have in common. Novelties are for each patch."""
        spread, mean = torch.std_mean(torch.cat(list(novelties)), correction=0)
        suspects, priors, counts = [], [], []
        for bag, novelty in zip(bags, novelties, strict=True):
            highest = novelty.topk(min(_SUSPECTS, len(novelty)))
            suspects.append(bag[highest.indices] - self._mean)
            priors.append(_NOVELTY_WEIGHT * (highest.values - mean) / (spread + 1e-9))
            counts.append(-(-top_count(len(bag)) // 2))  # half as many as are scored, so that few are background

        of_others = torch.zeros(len(suspects), len(self._mean))
        for _ in range(_FILTER_ROUNDS + 1):
            targets = [
                patches[(patches @ weight + prior).topk(count).indices].mean(dim=0)
                for patches, weight, prior, count in zip(suspects, of_others, priors, counts, strict=True)
            ]
            filters = self._unit(torch.cholesky_solve(torch.stack(targets).T, self._factor).T)
            # A bag's patches are picked by the other bags' filters, so that a wrong pick cannot confirm itself.
            of_others = self._unit(filters.sum(dim=0) - filters)
        weight = self._unit(filters.mean(dim=0))
        return weight, -weight @ self._mean

    def _unit(self, weights: Tensor) -> Tensor:
        variances = (weights @ self._covariance * weights).sum(dim=-1, keepdim=True)
        return weights * (variances + 1e-6 * weights.square().sum(dim=-1, keepdim=True)).clamp(min=1e-12).rsqrt()
