"""The user's cache folder. Everything in it can be made again, so it may be deleted between runs."""

import hashlib
import math
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from regraft.base.errors import RegraftError

KEPT_BYTES = 20_000_000_000
_IN_USE_SECONDS = 24 * 3600
_IN_MEMORY_BYTES = 256_000_000
_SYSTEM_FOLDERS = {"darwin": "Library/Caches", "win32": "AppData/Local"}
_CURE = "Free some space, or set XDG_CACHE_HOME to another folder."


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / _SYSTEM_FOLDERS.get(sys.platform, ".cache")
    folder = Path(home) / "regraft"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RegraftError(f"Cannot make the cache folder {folder}: {error.strerror}. {_CURE}") from error
    return folder


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def entry(key: str, suffix: str) -> Path:
    """Where an entry belongs. Asking marks it as in use, and makes room if it is new."""
    path = cache_folder() / f"{key}{suffix}"
    try:
        os.utime(path)
    except FileNotFoundError:
        _drop_oldest()
    return path


def _drop_oldest() -> None:
    with suppress(OSError):  # another run may be tidying too
        files = sorted(((path.stat(), path) for path in cache_folder().iterdir()), key=lambda f: f[0].st_mtime)
        total = sum(status.st_size for status, _ in files)
        for status, path in files:
            if total > KEPT_BYTES and time.time() - status.st_mtime > _IN_USE_SECONDS:
                path.unlink()
                total -= status.st_size


def cached_bytes() -> int:
    return sum(path.stat().st_size for path in cache_folder().iterdir())


def clear_cache() -> None:
    for path in cache_folder().iterdir():
        if not path.is_dir():  # regraft makes no folders here
            path.unlink(missing_ok=True)


def free_bytes() -> int:
    """What the cache may take of its disk. A tenth is left for checkpoints and other programs."""
    return shutil.disk_usage(cache_folder()).free * 9 // 10


def require_space(needed: int, what: str) -> None:
    if needed > (free := free_bytes()):
        raise RegraftError(
            f"{what} would take {needed / 1e9:.1f} GB in {cache_folder()}, where {free / 1e9:.1f} GB are free. {_CURE}"
        )


def scratch_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array. A large one lies in a nameless file, so that memory does not grow with the data."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= _IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    require_space(size, "The features")
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.memmap(file, dtype, "w+", shape=shape)
