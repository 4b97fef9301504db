"""Tuning the C library's memory allocator for large tensors."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1  # the numbers of mallopt's options, from glibc's malloc.h
_M_MMAP_THRESHOLD = -3
_GIBIBYTE = 1 << 30


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory. On other systems this does nothing.

    By default glibc returns each large tensor to the system, and the next step pays to fault it in again. The change
    cannot be undone, so only a program that owns its process makes it: the command line and the benchmarks.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_THRESHOLD, _GIBIBYTE)
        libc.mallopt(_M_TRIM_THRESHOLD, _GIBIBYTE)
