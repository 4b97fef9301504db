"""Finding the file that a row of a label table means."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from regraft.core.text import canonical, plain_spaces
from regraft.data.folders import files_in
from regraft.data.images.clips import clip_and_time, frame_path, is_clip
from regraft.data.images.reader import is_image

_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")  # as `canonical` writes a byte that is not UTF-8
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-(.+)")  # Label Studio puts it before the name of each uploaded file


class Match(NamedTuple):
    """The files that a name may mean."""

    files: list[str]
    is_exact: bool  # if not, only the end of the written path agrees


class FileFinder:
    """Looks for names among the images under a folder, and then from other folders, such as the table's."""

    def __init__(self, folder: Path, files: Sequence[str]) -> None:
        self._under_folder = _Index(folder, dict.fromkeys(clip_and_time(file)[0] for file in files))
        self._elsewhere: dict[tuple[Path, str], _Index] = {}

    def find(self, name: str, bases: Sequence[Path]) -> Match:
        """Return the files that a cell may mean. `bases` are the other folders that a relative path may start from."""
        clip, time = clip_and_time(name)
        if time is not None:
            files, is_exact = self.find(clip, bases)
            return Match([frame_path(file, time) for file in files], is_exact)
        spellings = _spellings(name)
        for written in spellings:
            if files := self._under_folder.find(written):
                return Match(files, is_exact=True)
            parent, last = str(written.parent), PurePosixPath(written.name)
            for base in bases:
                if files := self._listing(base, parent).find(last):
                    return Match(files, is_exact=True)
        for written in spellings:
            files = self._under_folder.find_moved(written)
            if files:
                return Match(files, is_exact=False)
        return Match(self._under_folder.find_uploaded(spellings[-1]), is_exact=False)

    def _listing(self, base: Path, parent: str) -> "_Index":
        if (base, parent) not in self._elsewhere:
            folder = base / parent
            files = files_in(folder) if os.path.isdir(folder) else []
            usable = [file for file in files if os.path.isfile(file) and (is_image(file) or is_clip(file))]
            self._elsewhere[base, parent] = _Index(folder, usable)
        return self._elsewhere[base, parent]


def _spellings(name: str) -> list[PurePosixPath]:
    """Return the paths that a cell may stand for: as regraft writes it, with Windows's slashes, or as an address."""
    with_bytes = _ESCAPED_BYTE.sub(lambda found: chr(0xDC00 + int(found[1], 16)), name)
    address = name.partition("?d=")[2] or (name.partition("?")[0] if "://" in name else name)
    spellings = [with_bytes, with_bytes.replace("\\", "/"), name.replace("\\", "/").strip()]
    spellings.append(unquote(address).replace("\\", "/"))
    return [PurePosixPath(spelling) for spelling in dict.fromkeys(spellings)]


def _folded(text: str) -> str:
    return plain_spaces(text).casefold()


def _as_uploaded(name: str) -> str:
    """Return a file name as a web server stores it: with underscores for spaces, and without other punctuation."""
    return re.sub(r"[^-\w.]", "", _folded(name).replace(" ", "_"))


class _Index:
    """The files under one folder by their last name, with and without its extension."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self._by_name: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        self._folder_names: set[str] = set()
        prefix = os.path.join(root, "")
        for path in files:
            relative = path.removeprefix(prefix) if path.startswith(prefix) else os.path.relpath(path, root)
            relative = canonical(relative.replace(os.sep, "/"))
            self._folder_names.update(_folded(relative).split("/")[:-1])
            for form in {relative, os.path.splitext(relative)[0]}:
                self._by_name[_folded(form.rpartition("/")[2])].append((form, path))
        self._root_name = canonical(os.path.basename(os.path.abspath(root)))

    def find(self, written: PurePosixPath) -> list[str]:
        """Return the files with this very path, else those that end in it, else those it reaches through the root."""
        name = canonical(written.as_posix())
        candidates = self._by_name.get(_folded(name.rpartition("/")[2]), [])
        if not candidates:
            return []
        folds: tuple[Callable[[str], str], ...] = (str, _folded)  # Windows and macOS find files in any case
        for fold in folds:
            wanted = fold(f"/{name}")
            forms = [(fold(f"/{form}"), path) for form, path in candidates]
            found = (
                [path for form, path in forms if form == wanted]
                or [path for form, path in forms if form.endswith(wanted)]
                or [path for form, path in forms if wanted.endswith(fold(f"/{self._root_name}") + form)]
            )
            if found:
                return found
        return []

    def find_moved(self, written: PurePosixPath) -> list[str]:
        """Return the files whose paths share the longest ending with a path from another machine."""
        parts = _folded(canonical(written.as_posix())).split("/")
        by_length = defaultdict(list)
        for form, path in self._by_name.get(parts[-1], []):
            own = _folded(form).split("/")
            shared = max(n for n in range(1, min(len(parts), len(own)) + 1) if parts[-n:] == own[-n:])
            # A missing dog/1.jpg must not be taken for cat/1.jpg.
            names_another_folder = shared < min(len(parts), len(own)) and parts[-shared - 1] in self._folder_names
            if not names_another_folder:
                by_length[shared].append(path)
        return by_length[max(by_length)] if by_length else []

    def find_uploaded(self, written: PurePosixPath) -> list[str]:
        """Return the files that Label Studio would have stored under this name."""
        match = _UPLOAD_PREFIX.fullmatch(canonical(written.name))
        if not match:
            return []
        candidates = self._by_name.get(_folded(match[1])) or self._by_uploaded_name.get(_as_uploaded(match[1]), [])
        return [path for _, path in candidates]

    @cached_property
    def _by_uploaded_name(self) -> dict[str, list[tuple[str, str]]]:
        found: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, candidates in self._by_name.items():
            found[_as_uploaded(name)] += candidates
        return found
