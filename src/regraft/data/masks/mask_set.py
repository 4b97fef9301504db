"""Images with a class for each of their pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from regraft.core.errors import RegraftError, some
from regraft.data.image_set import ImageSet
from regraft.data.images.files import UnreadableError
from regraft.data.masks.codes import Mask, runs
from regraft.data.masks.legends import Legend
from regraft.data.masks.meanings import meanings_of
from regraft.data.sources import describe

NO_LABEL = 255  # in place of a pixel's class
MOSTLY_LABELLED = 0.5  # of an image's pixels. A mask with fewer counts as strokes.


@dataclass(frozen=True, eq=False)
class MaskSet:
    """The images of one split, and a mask for each. A split without labels has no masks at all."""

    images: ImageSet
    masks: Sequence[Mask]
    legend: Legend | None
    classes: tuple[str, ...]
    places: dict[int, int]  # of each code among the classes, or NO_LABEL

    @classmethod
    def of(cls, images: ImageSet, masks: Sequence[Mask], legend: Legend | None, known: Sequence[str] = ()) -> "MaskSet":
        """Return the set under its own classes, or under a model's `known` ones, followed by any that those lack."""
        own, names = meanings_of(masks, legend, known)
        classes = tuple(dict.fromkeys([*known, *(name for name in own if not known or name in names.values())]))
        places = {name: place for place, name in enumerate(classes)}
        return cls(
            images, masks, legend, classes, {code: places.get(name or "", NO_LABEL) for code, name in names.items()}
        )

    def __len__(self) -> int:
        return len(self.images)

    def subset(self, rows: np.ndarray) -> "MaskSet":
        return replace(self, images=self.images.subset(rows), masks=[self.masks[row] for row in rows if self.masks])

    @cached_property
    def shares(self) -> np.ndarray:
        """The share of each image that each class covers, as (images, classes). The rest is unlabelled."""
        shares = np.zeros((len(self.masks), NO_LABEL + 1))
        for own, mask in zip(shares, self.masks, strict=True):
            np.add.at(own, [self.places[code] for code in mask.pixels], list(mask.pixels.values()))
        return (shares / shares.sum(axis=1, keepdims=True))[:, : len(self.classes)]

    @property
    def are_strokes(self) -> bool:
        return bool(self.shares.sum(axis=1).mean() < MOSTLY_LABELLED)

    def labels(self, row: int, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return each pixel's class as (height, width) bytes, at that width and height or else at the photo's."""
        mask = self.masks[row]
        try:
            codes = np.asarray(Image.fromarray(mask.read()).resize(size or mask.size, Image.Resampling.NEAREST))
            values, lengths = runs(codes)
            distinct, indices = np.unique(values, return_inverse=True)
            places = np.array([self.places[code] for code in distinct.tolist()], np.uint8)
        except (UnreadableError, KeyError):
            raise RegraftError(f"{mask.name} changed during the run. Restore it.") from None
        return np.repeat(places[indices], lengths).reshape(codes.shape)


def describe_masks(splits: Mapping[str, MaskSet], unlabelled: ImageSet | None) -> str:
    """Return a line on the layout, the size of each split and the classes, and a second on what was not used."""
    images = {name: own.images for name, own in splits.items()} | ({"unlabelled": unlabelled} if unlabelled else {})
    line, end, unused = describe(images, with_labels=False).partition("\n")
    first = next(iter(splits.values()))
    line += f" The classes are {some(first.classes, 12)}{f', from {first.legend.origin}' if first.legend else ''}."
    if first.masks and (share := 1 - first.shares.sum(axis=1).mean()) > 1e-6:
        codes = [code for code, place in first.places.items() if place == NO_LABEL and 0 <= code < 2**16]
        line += f" {share:.1%} of the pixels are unlabelled{f' (value {some(codes)})' if codes else ''}."
    return line + end + unused
