"""One image, wherever it lies: in a file, in memory or in a torch Dataset."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from regraft.core.text import canonical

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
    """An image file."""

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
            status = os.stat(self.path)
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


def ways_picked(items: Iterable[Item]) -> list[str]:
    """Return how each image was picked for labelling, or an empty string where nothing says."""
    return [getattr(item, "picked", "") for item in items]
