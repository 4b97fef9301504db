"""Locking an output folder, and replacing several of its files as one step.

No portable call swaps several files at once, and the folder itself must stay: it may be a mount point, or hold the
user's own files. So new files are first written to a hidden subfolder. Renaming that to `_COMMITTED` is the one step
that makes them the folder's content. They are then moved into place. If that is cut short, `current_file` still finds
each of them, and the next command to take the lock finishes the move.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

from regraft.core.errors import RegraftError
from regraft.core.files import (
    HIDDEN_PREFIX,
    PARTIAL,
    atomic,
    delete_abandoned,
    held_lock,
    move_over,
    staging_in,
    write_json,
    writing_errors_named,
)

_LOCK = f"{HIDDEN_PREFIX}lock"
_COMMITTED = f"{HIDDEN_PREFIX}committed"
_OBSOLETE = f"{HIDDEN_PREFIX}obsolete.json"
# These move last, in this order. Other programs take a config to mean a whole model, and a report a finished run.
_MOVED_LAST = {"config.json": 1, "report.html": 2}
_held_locks: ContextVar[frozenset[Path]] = ContextVar("held_locks", default=frozenset())


def content_names(folder: Path) -> list[str]:
    """Return the names in a folder, without locks, unfinished writes and Finder's litter."""
    names = {path.name for each in (folder, folder / _COMMITTED) for path in each.glob("*")}
    return sorted(
        name for name in names if not (name.startswith(HIDDEN_PREFIX) or name.endswith((PARTIAL, ".DS_Store")))
    )


def current_file(folder: Path, name: str) -> Path:
    """Return where to read one of a folder's files, even if a replacement was cut short."""
    committed = folder / _COMMITTED / name
    return committed if os.path.exists(committed) else folder / name


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands from writing to a folder. The system frees the lock of a process that dies.

    A missing folder is made, and removed again if it stays empty.
    """
    folder = folder.absolute()
    with ExitStack() as stack:
        if not folder.exists():
            stack.callback(_remove_if_empty, folder)
        with writing_errors_named(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(held_lock(folder / _LOCK))
            except TimeoutError:
                raise RegraftError(
                    f"Another regraft command is writing to {folder}. Wait until it ends, or choose another --out."
                ) from None
        stack.callback(_held_locks.reset, _held_locks.set(_held_locks.get() | {folder}))
        _move_into_place(folder)
        delete_abandoned(folder)
        yield


@contextmanager
def written_together(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files all move into `folder` if the block ends without an error."""
    if not os.path.lexists(folder):  # other programs know nothing of `current_file`, so it appears whole if it can
        with atomic(folder) as partial:
            partial.mkdir()
            yield partial
        return
    delete_abandoned(folder.parent)  # of a kill just after that
    is_held = any(folder.absolute().is_relative_to(held) for held in _held_locks.get())
    with nullcontext() if is_held else locked(folder), writing_errors_named(folder), staging_in(folder) as staging:
        _move_into_place(folder)
        (staging / _COMMITTED).mkdir()
        yield staging / _COMMITTED
        commit(staging / _COMMITTED, folder)


def commit(staging: Path, folder: Path, replaced: Collection[Path] = ()) -> None:
    """Move the files of `staging` into the locked `folder`, and delete the `replaced` files that are left over."""
    names = [path.relative_to(folder) for path in replaced]
    write_json(staging / _OBSOLETE, [name.as_posix() for name in names if not (staging / name).exists()])
    with writing_errors_named(folder):
        staging.rename(folder / _COMMITTED)
    _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    """Finish a committed replacement, if there is one. Each step can be repeated after a crash."""
    committed = folder / _COMMITTED
    if not committed.is_dir() or committed.is_symlink():
        return
    with writing_errors_named(folder):
        files = [path for path in committed.rglob("*") if path.is_file() and path.name != _OBSOLETE]
        for path in sorted(files, key=lambda path: _MOVED_LAST.get(path.name, 0)):
            target = folder / path.relative_to(committed)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.parent.is_symlink():  # perhaps to another disk
                shutil.move(path, target)
            else:
                move_over(path, target)
        if (committed / _OBSOLETE).exists():
            for name in json.loads((committed / _OBSOLETE).read_bytes()):
                _delete_inside(folder, Path(name))
        shutil.rmtree(committed)


def _delete_inside(folder: Path, name: Path) -> None:
    """Delete a file and the subfolders that this leaves empty, unless its path leads out of the folder."""
    if not (folder / name).parent.resolve().is_relative_to(folder.resolve()):
        return
    (folder / name).unlink(missing_ok=True)
    for parent in name.parents[:-1]:
        _remove_if_empty(folder / parent)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
