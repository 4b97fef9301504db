"""The images that are being labelled: their names, their random order, and their pictures for the page."""

import hashlib
import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike
from regraft.core.text import canonical
from regraft.data.images.clips import SECONDS_BETWEEN_EXAMPLES, clip_and_time, is_clip
from regraft.data.images.depth import DepthScale
from regraft.data.images.items import ClipItem, FileItem
from regraft.data.images.reader import Decoded, UnreadableError, read_all, read_image
from regraft.data.sources import open_examples
from regraft.data.split_names import split_named

_RESERVED_SHARE = 0.15
_LEAST_RESERVED = 10  # that a figure needs; fewer if they would be over a third of the images
_MOST_RESERVED = 300
_SCALE_SAMPLE = 12  # images from which the brightness of 16-bit and float images is set
_JPEG_QUALITY = 88


class ImageFolder:
    """The photos and frames in a folder or a clip. Throughout this package, an image is its position in `names`.

    Attributes:
        names: Each image's path below the folder, as the table spells it.
        shuffled: All images in a random order. It follows from their names, so it is the same after a restart.
        reserved: The last images of that order. They are set aside before anything is labelled, so that they stay a
            random sample however many of the easy images are accepted from the model's offers. A clip is set
            aside whole, or not at all.
        has_few_clips: Whether there are too few for any to be set aside.
        folder_splits: "validation" or "test" for each image that lies in a folder of that name.
        unreadable: The reason for each image that has turned out to be unreadable.
    """

    def __init__(self, folder: PathLike, every: float = SECONDS_BETWEEN_EXAMPLES) -> None:
        path = Path(folder).expanduser()
        if path.is_file() and not is_clip(str(path)):
            raise RegraftError(f"{path} is a file. Name the folder that holds the images.")
        self.path = path.parent if path.is_file() else path
        self.images = open_examples(folder, every)
        self.images.warn_of_skipped()
        self.files = [item.path for item in self.images.items if isinstance(item, FileItem | ClipItem)]
        if len(self.files) < len(self.images):
            raise RegraftError(f"{self.path} holds Parquet files, which cannot be labelled. Name a folder of images.")
        self.names = [canonical(os.path.relpath(file, self.path).replace(os.sep, "/")) for file in self.files]
        self.positions = {name: image for image, name in enumerate(self.names)}
        self.shuffled = np.argsort(list(map(_random_key, self.names)))
        sources = [clip_and_time(name)[0] for name in self.names]  # each image's clip, or else the photo itself
        self.has_few_clips = sources != self.names and len(set(sources)) < 3 * _LEAST_RESERVED
        drawn = set() if self.has_few_clips else _drawn(set(sources))
        self.reserved = np.array([image for image in self.shuffled[::-1] if sources[image] in drawn], np.int64)
        self.folder_splits = _held_out_by_folder(self.names)
        self.unreadable = {
            image: "its name has a line break, which a table cannot hold"
            for image, name in enumerate(self.names)
            if "\n" in name or "\r" in name
        }
        self.scale = self._fitted_scale()

    def __len__(self) -> int:
        return len(self.names)

    def usual_split(self, name: str) -> str:
        """Return the split that `fit` gives a labelled image whose row states none."""
        return self.folder_splits.get(self.positions.get(name, -1), "train")

    def jpeg(self, image: int, side: int) -> bytes | None:
        """Return the image as regraft reads it, with a longer side of `side` pixels, or None if it is unreadable."""
        try:
            pixels = read_image(self.images.items[image].content(), side, self.scale, keep_aspect=True).pixels
        except UnreadableError as error:
            self.unreadable[image] = str(error)
            return None
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "JPEG", quality=_JPEG_QUALITY)
        return encoded.getvalue()

    def _fitted_scale(self) -> DepthScale:
        """Return a depth scale from the first few images that can be read, or stop if none can."""
        for start in range(0, len(self), _SCALE_SAMPLE):
            sample = self.shuffled[start : start + _SCALE_SAMPLE].tolist()
            results = list(read_all([self.images.items[image] for image in sample], 8, DepthScale()))
            self.unreadable |= {image: why for image, why in zip(sample, results, strict=True) if isinstance(why, str)}
            decoded = [result for result in results if isinstance(result, Decoded)]
            if decoded:
                return DepthScale.holding([result.extent for result in decoded if result.extent])
        raise RegraftError(
            f"No image in {self.path} can be read, starting with {self.names[0]} ({self.unreadable[0]}). "
            "Check the files."
        )


def _random_key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()


def _drawn(names: set[str]) -> set[str]:
    count = min(_MOST_RESERVED, len(names) // 3, max(_LEAST_RESERVED, int(_RESERVED_SHARE * len(names))))
    return set(sorted(names, key=_random_key, reverse=True)[:count])


def _held_out_by_folder(names: list[str]) -> dict[int, str]:
    folders = [name.rpartition("/")[0] for name in names]
    splits = {folder: next(filter(None, map(split_named, folder.split("/"))), "") for folder in set(folders)}
    return {image: splits[folder] for image, folder in enumerate(folders) if splits[folder] in ("validation", "test")}
