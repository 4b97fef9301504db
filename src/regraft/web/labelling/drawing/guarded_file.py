"""A file that other programs may change while the page is open, or between two of its runs."""

import shutil
from collections.abc import Callable
from pathlib import Path

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.files import atomic, unreadable, writing_errors_named
from regraft.web.labelling.table import Question, check_writable, hidden_beside, stamp_of


class GuardedFile:
    """Whenever the file differs from its last good `content`, there is a question, and nothing is written.

    A hidden copy keeps that content across restarts. None stands for no file. `check` raises a RegraftError for a
    content that cannot be used.
    """

    def __init__(self, path: Path, check: Callable[[bytes | None], object] = lambda content: None) -> None:
        self.path = path.resolve()  # so that a link stays a link
        self._check = check
        self._stamp, self._found = stamp_of(self.path), _read(self.path)
        self._copy = hidden_beside(self.path, "copy")
        self.content = _read(self._copy) if self._stamp and self._copy.exists() else self._found

    def question(self) -> Question | None:
        if (stamp := stamp_of(self.path)) != self._stamp:
            self._stamp, self._found = stamp, _read(self.path)
        if self._found == self.content:
            return None
        if not stamp:
            text = f"{self.path.name} has been moved or deleted. Move it back, or:"
            return Question(text, "Write it again", "Go on without it", stamp)
        text = f"Another program has saved {self.path.name}. Which version holds? The other is kept aside."
        return Question(text, "Put mine back", "Use theirs", stamp)

    def answer(self, restores: bool) -> None:
        if restores:
            self._keep("old", self._found)
            self._replace(self.content)
        else:
            self._check(self._found)
            self._keep("old", self.content)
            self._keep("copy", self._found)
            self.content = self._found

    def write(self, content: bytes | None) -> None:
        if self.question():
            raise RegraftError(f"{self.path.name} has changed. Answer the question about it first.")
        if not self._copy.exists():  # the file is as another program has left it
            self._keep("old", self.content)
        self._replace(content)

    def _replace(self, content: bytes | None) -> None:
        check_writable(self.path)
        if content is None:
            with writing_errors_named(self.path):
                self.path.unlink(missing_ok=True)
        else:
            with atomic(self.path) as partial:
                partial.write_bytes(content)
                if stamp_of(self.path) != self._stamp:
                    raise RegraftError(f"Another program has just saved {self.path.name}, so that was not saved.")
        self.content = content
        self._keep("copy", content)

    def _keep(self, kind: str, content: bytes | None) -> None:
        if content is not None:
            with atomic(hidden_beside(self.path, kind)) as partial:
                partial.write_bytes(content)
                if self.path.exists():
                    shutil.copymode(self.path, partial)  # it is as private as the file


def _read(path: Path) -> bytes | None:
    try:
        limits.COCO_BYTES.check(path.stat().st_size, path)
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error
