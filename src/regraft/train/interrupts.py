"""Ctrl-C and a scheduler's SIGTERM, held back until the current step is done and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second Ctrl-C stops at once."""
    asked = threading.Event()

    def handle(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if may_handle}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
