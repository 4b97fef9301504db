"""How much memory there is, and tuning how it is allocated and collected.

Neither change can be undone, so only a program that owns its process makes them: the command line, the benchmarks and
the tests.
"""

import atexit
import ctypes
import gc
import os
import platform
import sys

_M_TRIM_THRESHOLD = -1  # the numbers of mallopt's options, from glibc's malloc.h
_M_MMAP_THRESHOLD = -3
_GIBIBYTE = 1 << 30


def machine_memory() -> int:
    """Return the bytes of physical memory that this machine has."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]  # ullTotalPhys
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory. On other systems this does nothing.

    By default glibc returns each large tensor to the system, and the next step pays to fault it in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_THRESHOLD, _GIBIBYTE)
        libc.mallopt(_M_TRIM_THRESHOLD, _GIBIBYTE)


def collect_garbage_less_often() -> None:
    """Spare Python's collector most of its passes over torch's million objects, which add seconds to every command."""
    gc.set_threshold(50_000, 10, 10)
    atexit.register(gc.freeze)  # the last pass would only free what the system is about to
