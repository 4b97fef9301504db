"""One image, wherever it lies: in a file, in memory or in a torch Dataset."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from regraft.core.text import canonical
from regraft.data.images.clips import clip_and_time
from regraft.data.images.files import UnreadableError

RANDOM, TYPICAL = "random", "typical"  # how an image was picked for labelling


class Item(Protocol):
    """An image that has not been decoded yet. Every kind of item is a frozen dataclass with a `group` field."""

    @property
    def name(self) -> str:
        """Return what the image is called in messages and tables."""

    @property
    def group(self) -> str:
        """Return the patient, part or scene that the image shows, or "" if none was stated."""

    def content(self) -> Any:
        """Return a path, encoded bytes, a PIL image, an array or a tensor."""

    def stamp(self) -> str | None:
        """Return a cache key that changes when the content does, or None if the image cannot be cached."""


@dataclass(frozen=True, slots=True)
class FileItem:
    """An image file, or one frame of a clip, as `clip.mp4#t=12.5`."""

    path: str
    group: str = ""
    picked: str = ""  # RANDOM or TYPICAL, if its table says

    @property
    def name(self) -> str:
        return canonical(self.path)

    def content(self) -> Any:
        return self.path

    def stamp(self) -> str:
        try:
            status = os.stat(clip_and_time(self.path)[0])
        except (OSError, ValueError):
            return f"{self.path} missing"
        return f"{os.path.abspath(self.path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass(frozen=True, slots=True)
class UnturnedItem(FileItem):
    """A file to be read as it is stored, whatever its EXIF orientation says."""

    def content(self) -> "UnturnedItem":
        return self

    def stamp(self) -> str:
        return f"{FileItem.stamp(self)} unturned"


@dataclass(frozen=True, slots=True)
class ClipItem:
    """A whole clip, which stands for its frames until they are listed or predicted."""

    path: str
    every: float | None = None  # the seconds between the frames to predict; None for all
    fault: str = "it is a clip, and only images can be used here"
    group: str = ""

    @property
    def name(self) -> str:
        return canonical(self.path)

    def content(self) -> Any:
        raise UnreadableError(self.fault)

    def stamp(self) -> str:
        return f"{FileItem(self.path).stamp()} {self.fault}"


@dataclass(frozen=True, slots=True, eq=False)
class HeldItem:
    """An image that passes through once, and has a name: a decoded frame, or the bytes of a request."""

    name: str
    held: Any
    group: str = ""

    def content(self) -> Any:
        return self.held

    def stamp(self) -> None:
        return None


@dataclass(frozen=True, slots=True)
class MemoryItem:
    """An image that a Python program holds, and that `fetch(index)` returns."""

    fetch: Callable[[int], Any]
    index: int
    group: str = ""

    @property
    def name(self) -> str:
        return f"#{self.index}"

    def content(self) -> Any:
        return self.fetch(self.index)

    def stamp(self) -> None:
        return None


@dataclass(frozen=True, slots=True, eq=False)
class LearntItem:
    """A stand-in for an image that a model has learnt from, with what it takes to know that image and its copies."""

    name: str
    group: str
    clip: str
    picked: str
    digest: bytes
    aspect: float
    signature: np.void  # a record of `copies.signatures.SIGNATURE`

    def content(self) -> Image.Image:
        """Return the signature as a blurred picture. It serves a report, and must never reach an encoder."""
        grey = Image.fromarray(self.signature["grey"])
        colours = [Image.fromarray(self.signature["colour"][..., band]).resize(grey.size) for band in (0, 1)]
        return Image.merge("YCbCr", (grey, *colours)).convert("RGB")

    def stamp(self) -> None:
        return None


def are_learnt(items: Iterable[Item]) -> np.ndarray:
    """Return whether each item is only a stand-in."""
    return np.array([isinstance(item, LearntItem) for item in items], bool)


def ways_picked(items: Iterable[Item]) -> list[str]:
    """Return how each image was picked for labelling, or an empty string where nothing says."""
    return [getattr(item, "picked", "") for item in items]


def clip_of(item: Item) -> str:
    """Return the whole path of the clip that an item is a frame of, or "" for a photo."""
    if isinstance(item, LearntItem):
        return item.clip
    clip, time = clip_and_time(item.path) if isinstance(item, FileItem) else ("", None)
    return "" if time is None else os.path.abspath(clip)
