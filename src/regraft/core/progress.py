"""Messages, warnings and progress bars. All go to stderr, from the first process only, and none can stop the work."""

import functools
import io
import logging
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from regraft.core.flags import for_the_caller
from regraft.core.text import printable

_LINE_EVERY_SECONDS = 20
_log = logging.getLogger("regraft")
# Context variables, so that calls in different threads do not see each other's warnings and bars.
_warning_lists: ContextVar[tuple[list[str], ...]] = ContextVar("warning_lists", default=())
_outer_advance: ContextVar[Callable[..., None] | None] = ContextVar("outer_advance", default=None)
_is_screen_taken: ContextVar[bool] = ContextVar("is_screen_taken", default=False)


def is_first_process() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def say(text: str) -> None:
    if is_first_process():
        _Stderr().write(printable(for_the_caller(text)) + "\n")


@functools.cache
def say_once(text: str) -> None:
    say(text)


def warn(text: str) -> None:
    """Log a warning, and add it to the list of every enclosing `collected_warnings` block."""
    for warnings in _warning_lists.get():
        if text not in warnings:
            warnings.append(text)
    if is_first_process():
        with suppress(ValueError):  # how logging fails on a closed stderr
            _log.warning("Warning: %s", printable(for_the_caller(text)))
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

    Yields a function to call with each amount of work done, and with the total if that changes. Work that is part of
    other work shows nothing of its own, and only keeps the lines of the whole coming.
    """
    if outer := _outer_advance.get():
        yield lambda amount, total=None: outer(0)
        return
    console = Console(file=cast(TextIO, _Stderr()))
    has_bar = console.is_terminal and is_first_process() and not _is_screen_taken.get()
    with (
        _bar(console, title, total, done)
        if has_bar
        else nullcontext(_ProgressLines(title, total, done).advance) as advance
    ):
        _outer_advance.set(advance)
        try:
            yield advance
        finally:
            _outer_advance.set(None)  # not `reset`: a generator may be finished in another context than it began in


@contextmanager
def without_progress() -> Iterator[None]:
    """Show nothing of the work inside the block."""
    token = _outer_advance.set(lambda amount: None)
    try:
        yield
    finally:
        _outer_advance.reset(token)


@contextmanager
def _bar(console: Console, title: str, total: int, done: int) -> Iterator[Callable[..., None]]:
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda amount, total=None: bar.update(task, advance=amount, total=total)


@contextmanager
def printing_to(stream: TextIO) -> Iterator[None]:
    """Draw no bar inside the block if what is printed may reach the screen, directly or through a pipe."""
    is_file = False
    with suppress(OSError, ValueError):
        is_file = stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    token = _is_screen_taken.set(not is_file)
    try:
        yield
    finally:
        _is_screen_taken.reset(token)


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
        if now - self.last_shown > _LINE_EVERY_SECONDS:
            line = f"{self.title}: {self.done:,} of {self.total:,}"
            if self.done > self.done_at_start:
                left = (now - self.started) * (self.total - self.done) / (self.done - self.done_at_start)
                line += f", {timedelta(seconds=round(left))} left"
            say(line)
            self.last_shown = now
