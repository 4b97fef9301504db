"""Background work. It runs in threads: they need no shared memory, no `__main__` guard and no fork."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def core_count() -> int:
    """Return this process's share of the cores, which it splits with the run's other processes on the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(32, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def map_ahead(work: Callable[[In], Out], inputs: Iterable[In], threads: int) -> Generator[Out, None, None]:
    """Yield `work` of each input, in order. Only a few results are made ahead of their use, so memory stays flat."""
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Out]] = deque()
    try:
        for value in inputs:
            waiting.append(pool.submit(copy_context().run, work, value))  # so that its warnings reach the report
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
