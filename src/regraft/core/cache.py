"""The user's cache folder. Everything in it can be made again, so it may be deleted between runs.

It holds copies of their images, so nobody else may enter it.
"""

import hashlib
import math
import os
import shutil
import stat
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from regraft.core.errors import RegraftError
from regraft.core.files import PARTIAL, delete_abandoned
from regraft.core.progress import say_once

KEPT_BYTES = 20_000_000_000
_IN_USE_SECONDS = 24 * 3600
_IN_MEMORY_BYTES = 256_000_000
_SYSTEM_FOLDERS = {"darwin": "Library/Caches", "win32": "AppData/Local"}
_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_CURE = "Free some space, or set XDG_CACHE_HOME to another folder."


def cache_folder() -> Path:
    """Return the user's cache folder, or a temporary one if that cannot be used, as in many containers."""
    home = os.environ.get("XDG_CACHE_HOME") or Path(
        os.path.expanduser("~"), _SYSTEM_FOLDERS.get(sys.platform, ".cache")
    )
    usual = Path(home) / "regraft"
    if not str(home).startswith("~") and _made_private(usual):  # the ~ stays if the user has no home
        return usual
    with suppress(OSError):
        temporary = Path(tempfile.gettempdir()) / f"regraft-{_user()}"
        if not temporary.is_symlink() and _made_private(temporary):  # anyone may make something of that name
            say_once(
                f"{usual} cannot be written or kept private, so the cache is in {temporary}. "
                "Set XDG_CACHE_HOME to choose another place."
            )
            return temporary
    raise RegraftError(f"Cannot write to the cache folder {usual}, nor to a temporary folder. {_CURE}")


def _user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0


def _made_private(folder: Path) -> bool:
    """Make a folder, or close an existing one to others, and return whether this user alone can now use it."""
    if not is_usable_folder(folder):
        return False
    if os.name == "nt":  # where a user's folders are private, and modes mean nothing
        return True
    status = folder.stat()
    if status.st_uid != _user():
        return False
    if status.st_mode & _OTHERS:
        with suppress(OSError):
            folder.chmod(stat.S_IRWXU)
    return not folder.stat().st_mode & _OTHERS


def is_usable_folder(folder: Path) -> bool:
    """Make the folder if it is missing, and return whether files can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def fingerprint(*parts: object) -> str:
    """Return a short hash of the parts' representations."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def entry(key: str, suffix: str) -> Path:
    """Return the path of a cache entry. An existing entry is marked as in use, and room is made for a new one."""
    path = cache_folder() / f"{key}{suffix}"
    try:
        os.utime(path)
    except FileNotFoundError:
        _drop_oldest()
    return path


def _entries() -> list[Path]:
    return [path for path in cache_folder().iterdir() if not (path.is_dir() or path.suffix == PARTIAL)]


def _drop_oldest() -> None:
    with suppress(OSError):  # another run may be tidying too
        statuses = {path: path.stat() for path in _entries()}
        total = sum(status.st_size for status in statuses.values())
        for path, status in sorted(statuses.items(), key=lambda pair: pair[1].st_mtime):
            if total > KEPT_BYTES and time.time() - status.st_mtime > _IN_USE_SECONDS:
                path.unlink()
                total -= status.st_size


def cached_bytes() -> int:
    return sum(path.stat().st_size for path in _entries())


def clear_cache() -> None:
    delete_abandoned(cache_folder())
    for path in _entries():
        path.unlink(missing_ok=True)


def free_bytes() -> int:
    """Return how many bytes the cache may still take. A tenth is left for checkpoints and other programs."""
    return shutil.disk_usage(cache_folder()).free * 9 // 10


def require_space(needed: int, what: str) -> None:
    free = free_bytes()
    if needed > free:
        raise RegraftError(
            f"{what} would take {needed / 1e9:.1f} GB in {cache_folder()}, where {free / 1e9:.1f} GB are free. {_CURE}"
        )


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialised array. A large one is mapped from a temporary file, to spare memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= _IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    require_space(size, "The features")
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.memmap(file, dtype, "w+", shape=shape)
