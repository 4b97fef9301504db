"""One image, wherever it lies: in a file, in memory or in a torch Dataset."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from regraft.base.text import canonical


class Item(Protocol):
    @property
    def name(self) -> str:
        """What to call the image in messages and tables."""

    def content(self) -> Any:
        """A path, encoded bytes, a PIL image, an array or a tensor."""

    def stamp(self) -> str | None:
        """Text that changes when the content does, or None if there is no telling."""


@dataclass(frozen=True, slots=True)
class FileItem:
    path: str
    group: str = ""  # the patient or part that it shows, if a table says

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
    fetch: Callable[[int], Any]
    index: int

    @property
    def name(self) -> str:
        return f"#{self.index}"

    def content(self) -> Any:
        return self.fetch(self.index)

    def stamp(self) -> None:
        return None
