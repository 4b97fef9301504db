"""The interface of a layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.data.image_set import Splits
from regraft.data.tables.columns import Columns


@dataclass(frozen=True)
class Request:
    """A file or folder that is to be read."""

    path: Path
    columns: Columns
    read: Callable[["Request"], Splits]  # tries every layout, for those that hold others
    known_classes: frozenset[str] = frozenset()  # folder names that other splits show to be classes
    depth: int = 0  # how many folders were looked through to get here

    def read_inside(self, folder: Path) -> Splits:
        """Return the splits in a folder below `path`."""
        return self.read(replace(self, path=folder, depth=self.depth + 1))


Layout = Callable[[Request], Splits | None]
