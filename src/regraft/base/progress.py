"""What regraft tells people while it works. All of it goes to stderr, from the first process only."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from regraft.base.text import printable

_LINE_EVERY_SECONDS = 20
_log = logging.getLogger("regraft")
_heard: list[list[str]] = []
_bars_open = 0


def is_first_process() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def say(text: str) -> None:
    if is_first_process():
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    for warnings in _heard:
        if text not in warnings:
            warnings.append(text)
    if is_first_process():
        _log.warning("Warning: %s", printable(text))


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """The warnings given inside the block, for a report to repeat."""
    _heard.append([])
    try:
        yield _heard[-1]
    finally:
        _heard.pop()


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """A bar in a terminal, a line now and then in a log.

    Yields a function to call with each amount of work done, and with the total if that changes.
    """
    global _bars_open
    console = Console(stderr=True)
    if _bars_open or not (console.is_terminal and is_first_process()):
        yield _ProgressLines(title, total, done).advance
        return
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    _bars_open += 1
    try:
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount, total=None: bar.update(task, advance=amount, total=total)
    finally:
        _bars_open -= 1


class _ProgressLines:
    def __init__(self, title: str, total: int, done: int) -> None:
        self.title, self.total, self.done, self.done_before = title, total, done, done
        self.started = self.shown = time.monotonic()

    def advance(self, amount: int, total: int | None = None) -> None:
        self.done, self.total = self.done + amount, total or self.total
        now = time.monotonic()
        if amount and now - self.shown > _LINE_EVERY_SECONDS:
            left = (now - self.started) * (self.total - self.done) / (self.done - self.done_before)
            say(f"{self.title}: {self.done:,} of {self.total:,}, {timedelta(seconds=round(left))} left")
            self.shown = now
