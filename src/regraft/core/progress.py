"""Messages, warnings and progress bars. All go to stderr, from the first process only, and none can stop the work."""

import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from regraft.core.text import printable

_LINE_EVERY_SECONDS = 20
_log = logging.getLogger("regraft")
# Context variables, so that calls in different threads do not see each other's warnings and bars.
_warning_lists: ContextVar[tuple[list[str], ...]] = ContextVar("warning_lists", default=())
_is_bar_open: ContextVar[bool] = ContextVar("is_bar_open", default=False)


def is_first_process() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def say(text: str) -> None:
    if is_first_process():
        _Stderr().write(printable(text) + "\n")


def warn(text: str) -> None:
    """Log a warning, and add it to the list of every enclosing `collected_warnings` block."""
    for warnings in _warning_lists.get():
        if text not in warnings:
            warnings.append(text)
    if is_first_process():
        with suppress(ValueError):  # how logging fails on a closed stderr
            _log.warning("Warning: %s", printable(text))
        _Stderr().flush()


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the warnings given inside the block, for a report to repeat."""
    warnings: list[str] = []
    token = _warning_lists.set((*_warning_lists.get(), warnings))
    try:
        yield warnings
    finally:
        _warning_lists.reset(token)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar in a terminal, or a line now and then in a log.

    Yields a function to call with each amount of work done, and with the total if that changes.
    """
    console = Console(file=cast(TextIO, _Stderr()))
    if _is_bar_open.get() or not (console.is_terminal and is_first_process()):
        yield _ProgressLines(title, total, done).advance
        return
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    _is_bar_open.set(True)
    try:
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount, total=None: bar.update(task, advance=amount, total=total)
    finally:
        _is_bar_open.set(False)  # not `reset`: a generator may be finished in another context than it began in


class _Stderr:
    """The current stderr, as a stream that drops what cannot be written."""

    def __init__(self) -> None:
        self.stream = sys.stderr or io.StringIO()  # it is None in a process that was started without one
        self.encoding = getattr(self.stream, "encoding", None)

    def isatty(self) -> bool:
        try:
            return self.stream.isatty()
        except (ValueError, AttributeError):  # closed, or a program's own stand-in for stderr
            return False

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self.stream.write(text)
        self.flush()

    def flush(self) -> None:
        try:
            self.stream.flush()
        except ValueError:  # it has been closed
            pass
        except OSError:
            # Python would retry the buffered text at exit, and turn a success into exit status 120. This is the
            # remedy that its manual gives for a broken pipe.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


class _ProgressLines:
    def __init__(self, title: str, total: int, done: int) -> None:
        self.title = title
        self.total = total
        self.done = self.done_at_start = done
        self.started = self.last_shown = time.monotonic()

    def advance(self, amount: int, total: int | None = None) -> None:
        self.done += amount
        self.total = total or self.total
        now = time.monotonic()
        if amount and now - self.last_shown > _LINE_EVERY_SECONDS:
            left = (now - self.started) * (self.total - self.done) / (self.done - self.done_at_start)
            say(f"{self.title}: {self.done:,} of {self.total:,}, {timedelta(seconds=round(left))} left")
            self.last_shown = now
