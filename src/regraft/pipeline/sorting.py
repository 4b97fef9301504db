"""`predict --sort-into`: a copy of each image, in a folder for each answer."""

import filecmp
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike, moved_if_free, staging_in, writing_errors_named
from regraft.core.progress import say
from regraft.core.text import counted
from regraft.data.images.items import FileItem
from regraft.data.sources import Data, open_images
from regraft.tasks.task import Task

Row = TypeVar("Row")

_NO_ANSWER = "no tags"
_FORBIDDEN = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|\A[. ]|[. ]\Z')  # a leading dot would hide a folder, or lead up
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MOST_NAME_BYTES = 200


class Sorter:
    """Copies images into a folder. It changes no file that is there, and sorting again adds only what is new."""

    def __init__(self, folder: PathLike, images: Data, task: Task[Any]) -> None:
        self.images = open_images(images)  # listed once, so that the rows are sure to be in this order
        self._folder = Path(folder).expanduser()
        self._task = task
        self._files = [Path(item.path) for item in self.images.items if isinstance(item, FileItem)]
        self._folder_names = folder_names([*task.classes, _NO_ANSWER])
        self._taken: set[Path] = set()  # by this run, so that two equal images with one name still give two copies
        if len(self._files) < len(self.images):
            raise RegraftError(
                f"Only image files can be sorted, and {self.images.origin} holds others. Leave --sort-into out."
            )
        if self._folder.is_file():
            raise RegraftError(f"{self._folder} is a file. Name a folder for --sort-into.")

    def copying(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the row of each image once that image has been copied. An unreadable one is not."""
        count = 0
        for position, row in enumerate(rows):
            fields: Any = SimpleNamespace(**row) if isinstance(row, dict) else row  # as with --probabilities
            if not fields.error:
                for answer in self._task.answers(fields) or [_NO_ANSWER]:
                    self._copy(self._files[position], self._folder / self._folder_names[answer])
                count += 1
            yield row
        say(f"Sorted {counted(count, 'image')} into {self._folder}.")

    def _copy(self, source: Path, folder: Path) -> None:
        if folder.is_symlink():
            raise RegraftError(f"{folder} is a link, which may lead anywhere. Choose a new folder for --sort-into.")
        if folder.is_dir() and os.path.samefile(source.parent, folder):  # a copy from an earlier run, among the images
            return
        with writing_errors_named(folder / source.name), staging_in(folder) as staging:
            for stem in _numbered(source.stem):
                target = folder / f"{stem}{source.suffix}"
                if target not in self._taken and _copied_unless_another_is_there(source, target, staging):
                    self._taken.add(target)
                    return


def folder_names(answers: Iterable[str]) -> dict[str, str]:
    """Return, for each answer, a name that is one folder on every system, and that no other answer has.

    >>> folder_names(["cat", "Cat", "../up"])
    {'cat': 'cat', 'Cat': 'Cat (2)', '../up': '_._up'}
    """
    names: dict[str, str] = {}
    taken: set[str] = set()
    for answer in dict.fromkeys(answers):
        shortened = answer.encode(errors="replace")[:_MOST_NAME_BYTES].decode(errors="ignore")
        safe = _FORBIDDEN.sub("_", shortened)
        if not safe or _WINDOWS_DEVICE.fullmatch(safe):
            safe = f"_{safe}"
        names[answer] = next(name for name in _numbered(safe) if name.casefold() not in taken)
        taken.add(names[answer].casefold())
    return names


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in itertools.count(2))


def _copied_unless_another_is_there(source: Path, target: Path, staging: Path) -> bool:
    """Return whether `target` now holds the image, because it was free or held the same bytes already."""
    if not os.path.lexists(target):
        copy, status = shutil.copyfile(source, staging / source.name), source.stat()
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        with suppress(OSError):  # some file systems have no permissions
            copy.chmod(copy.stat().st_mode & (status.st_mode | stat.S_IRWXU))  # a private photo stays private
        if moved_if_free(copy, target):
            return True
    return target.is_file() and filecmp.cmp(source, target, shallow=False)
