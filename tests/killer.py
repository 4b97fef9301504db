"""Other processes for tests to run, kill and watch. Each is forked from the test's own, which spares it the imports."""

import atexit
import gc
import multiprocessing
import os
import shutil
import signal
import sys
from contextlib import contextmanager
from itertools import count

import pytest

from regraft.cli import main

forks = pytest.mark.skipif(sys.platform != "linux", reason="forking with torch loaded is safe only on Linux")
posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no such permissions")
KILLED = -signal.SIGKILL if sys.platform != "win32" else None
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "shutil.copyfile")


@contextmanager
def started(work, *arguments, **keywords):
    """Yield a process that calls `work`. It is killed if it outlives the block."""

    def run():
        gc.freeze()  # or collecting would copy all of the parent's memory
        atexit._clear()
        work(*arguments, **keywords)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(240)
    return process.exitcode


def in_another_process(work, *arguments, **keywords):
    """Return the exit code of a process that calls `work`."""
    with started(work, *arguments, **keywords) as process:
        return exit_code(process)


def command_line(words, stderr, **environment):
    """Be the `regraft` program, with its messages in the file `stderr`."""
    os.environ.update(environment)
    sys.argv = ["regraft", *map(str, words)]
    with open(stderr, "w") as sys.stderr, open(os.devnull, "w") as sys.stdout:
        main()


def before_each_change(folder, act):
    """From now on, call `act` with each path in `folder` that this process is about to rename, delete or make."""
    busy = []

    def hook(event, arguments):
        if event not in _CHANGES or busy:
            return
        path = os.fspath(arguments[event == "shutil.copyfile"])
        is_change = event != "os.mkdir" or not os.path.exists(path)
        if is_change and (path.startswith(str(folder)) or not os.path.isabs(path)):  # rmtree's are relative
            busy.append(True)
            act(path)
            busy.clear()

    sys.addaudithook(hook)


def killed_at_change(number, folder, work):
    """Return the exit code of a process that calls `work`, and gets SIGKILL before that change to `folder`."""
    changes = count(1)

    def kill_if_due(path):
        if not path.endswith(".partial") and next(changes) == number:  # `every_state` covers those too
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        before_each_change(folder, kill_if_due)
        work()

    return in_another_process(run)


def every_state(folder, work, copies):
    """Call `work`, and return a copy of each state in which a kill could have left `folder`, and of the last one."""
    numbers = count()

    def copy(path):
        shutil.copytree(folder, copies / f"{next(numbers):04d}")

    def run():
        before_each_change(folder, copy)
        work()

    assert in_another_process(run) == 0
    shutil.copytree(folder, copies / "last")
    return sorted(copies.iterdir())
