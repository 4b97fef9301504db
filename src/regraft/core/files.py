"""Reading text, and the one way of writing: in a hidden folder beside the result, which then gets its name by a rename.

So a failure or a kill leaves the old file or the new one, never a part. Each hidden folder has a lock, which the
system frees when its process dies. That is how the next write there tells what is abandoned from what is under way.
"""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from regraft.core.errors import RegraftError
from regraft.core.limits import CONFIG_BYTES, Limit

PathLike = str | os.PathLike[str]
HIDDEN_PREFIX = ".regraft-"
PARTIAL = ".partial"
_PARTIAL_NAME = re.compile(rf"\{HIDDEN_PREFIX}(?:files|lock)\.([0-9a-f]{{8}})\{PARTIAL}")
_CROWDED = 1000  # names. Listing more before each write would take quadratic time, so such a folder is tidied once.
_crowded_folders: set[Path] = set()
_CLOSE_IT = "If a program such as Excel has it open, close it there. Otherwise"


@contextmanager
def writing_errors_named(path: Path) -> Iterator[None]:
    """Turn a failure of the file system into a message with its cure."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cure = "Free some space, or choose another place."
        elif isinstance(error, PermissionError) and os.path.isfile(path):  # also how Windows refuses an open file
            cure = f"{_CLOSE_IT} allow writing to it, or choose another place."
        else:
            cure = "Choose another place."
        shown = Path(*(part for part in path.parts if not part.startswith(HIDDEN_PREFIX)))
        raise RegraftError(f"Cannot write {shown}: {error.strerror or error}. {cure}") from error


@contextmanager
def held_lock(path: Path, timeout: float = 0) -> Iterator[None]:
    """Hold a lock file, and delete it afterwards. If another holds it, raise `TimeoutError`."""
    with FileLock(path, timeout=timeout, thread_local=False):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file; there, releasing the lock deletes it
                path.unlink()


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Yield a new, hidden and private subfolder. It is deleted afterwards, with whatever has not been moved out."""
    folder.mkdir(parents=True, exist_ok=True)
    delete_abandoned(folder)
    staging, lock = _staging_and_lock(folder, uuid.uuid4().hex[:8])
    with ExitStack() as stack:
        try:
            stack.enter_context(held_lock(lock, timeout=-1))
        except (OSError, NotImplementedError):  # some network drives have no locks; what a kill leaves there stays
            lock.unlink(missing_ok=True)
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        # What replaces a private file is private from the start. On Windows, files would keep that mode.
        staging.mkdir(0o777 if os.name == "nt" else 0o700)
        yield staging


def delete_abandoned(folder: Path) -> None:
    """Delete what killed processes were writing in a folder."""
    names = []
    if folder not in _crowded_folders:
        with suppress(OSError):
            names = os.listdir(folder)
    if len(names) > _CROWDED:
        _crowded_folders.add(folder)
    for match in filter(None, map(_PARTIAL_NAME.fullmatch, names)):
        staging, lock = _staging_and_lock(folder, match[1])
        with suppress(OSError, NotImplementedError), held_lock(lock):  # it may be under way, or another user's
            shutil.rmtree(staging)


def _staging_and_lock(folder: Path, number: str) -> tuple[Path, Path]:
    return folder / f"{HIDDEN_PREFIX}files.{number}{PARTIAL}", folder / f"{HIDDEN_PREFIX}lock.{number}{PARTIAL}"


def move_over(written: Path, path: Path) -> None:
    """Give a finished file or folder its name. A file that it replaces hands on its owner and permissions."""
    if written.is_file():
        _sync(written)
        _copy_permissions(path, written)
    written.replace(path)


def moved_if_free(written: Path, path: Path) -> bool:
    """Give a finished file its name unless that is taken, and return whether it was free."""
    _sync(written)
    try:
        os.link(written, path)  # unlike a rename, this fails rather than replace, even if two runs come at once
    except OSError:
        if os.path.lexists(path):
            return False
        written.rename(path)  # memory cards and some network drives have no links
    return True


def _sync(path: Path) -> None:
    """Wait until a file is on the disk, or a power cut could leave its new name on an empty one."""
    with suppress(PermissionError), path.open("rb+") as file:  # a write-protected one was synced before it became so
        os.fsync(file.fileno())


def _copy_permissions(old: Path, new: Path) -> None:
    if os.name == "nt" or not old.is_file():  # on Windows, permissions come from the folder
        return
    status = old.stat()
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)  # only root may
    with suppress(OSError):  # some file systems have no permissions
        shutil.copystat(old, new)  # unlike chmod, this copies Linux's access control lists
    os.utime(new)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, which becomes `path` if the block ends without an error."""
    with writing_errors_named(path), staging_in(path.parent) as staging:
        yield staging / path.name
        move_over(staging / path.name, path)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, _json_bytes(content))


def write_with_description(
    path: Path, content: bytes, description_path: Path, description: Mapping[str, Any] | None
) -> None:
    """Write a file and the JSON that describes it, so that neither ever lies beside another version of the other.

    A failure leaves the old pair. No call renames two files at once, so a kill may leave one without a description.
    With no `description`, the old one is deleted.
    """
    with writing_errors_named(path), staging_in(path.parent) as staging:
        written, described, old_description = staging / "file", staging / "description", staging / "old"
        written.write_bytes(content)
        _sync(written)  # here rather than between the renames, which should follow each other at once
        if description is not None:
            described.write_bytes(_json_bytes(description))
            _sync(described)
            _copy_permissions(description_path, described)
        try:
            if description_path.is_file():
                with writing_errors_named(description_path):
                    description_path.rename(old_description)
            move_over(written, path)
        finally:
            matching = old_description if written.exists() else described
            if matching.exists():
                matching.rename(description_path)


def _json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def new_file(name: PathLike, suffixes: Collection[str], overwrite: bool) -> Path:
    """Return the path of an output file, once its suffix is checked and it is known to be free or replaceable."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise RegraftError(f"Cannot write to {path}. Name a file that ends in {' or '.join(suffixes)}.")
    delete_abandoned(path.parent)
    if path.exists() and not overwrite:
        raise RegraftError(f"{path} already exists. Choose another --out, or replace it with --overwrite.")
    return path


def read_text(path: Path, limit: Limit, kind: str) -> str:
    """Return a UTF-8 file's text. `kind` names its file type in the advice on saving it."""
    try:
        limit.check(path.stat().st_size, path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RegraftError(f"{path} is not UTF-8 text. Open it, and save as {kind} UTF-8.") from None
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> RegraftError:
    """Return the error for a file that the system would not let be read."""
    cure = f"{_CLOSE_IT} allow reading it." if isinstance(error, PermissionError) else "Check the path."
    return RegraftError(f"Cannot read {path}: {error.strerror}. {cure}")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Return a JSON object that regraft wrote, unless its format is newer than `newest`."""
    try:
        content = json.loads(read_text(path, CONFIG_BYTES, "JSON"))
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    check_format(content.get("format") if isinstance(content, dict) else None, newest, path)
    return content


def check_format(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise RegraftError(f"{path} states no regraft format. Check that it is the file that you meant.")
    if found > newest:
        raise RegraftError(f"{path} has format {found}, and this release reads up to {newest}. Upgrade regraft.")
