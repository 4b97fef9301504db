"""Background work. It runs in threads: they need no shared memory, no `__main__` guard and no fork."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def core_count() -> int:
    """The cores that this process may use, shared fairly with its siblings on the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(32, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def map_ahead(work: Callable[[In], Out], inputs: Iterable[In], threads: int) -> Generator[Out, None, None]:
    """`map`, in order, with only a few results made ahead of their use, so that memory stays flat."""
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Out]] = deque()
    try:
        for value in inputs:
            waiting.append(pool.submit(work, value))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
