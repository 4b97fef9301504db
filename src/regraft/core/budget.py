"""The time that a command may take."""

import math
import numbers
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from regraft.core.errors import RegraftError

_UNITS = {"s": 1, "m": 60, "h": 3600}
_PART = r"(\d{1,9}(?:\.\d+)?|\.\d+) ?(seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h) ?"


def seconds_in(value: object) -> float:
    """Return a length of time in seconds. Text needs its unit, as a bare "10" could mean seconds or minutes.

    >>> seconds_in("1h 30m"), seconds_in("2.5 Minutes"), seconds_in(45)
    (5400.0, 150.0, 45.0)
    """
    seconds = 0.0
    if isinstance(value, str) and re.fullmatch(f"(?:{_PART}){{1,3}}", text := " ".join(value.lower().split())):
        seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, text))
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    if not 0 < seconds < math.inf:
        raise RegraftError(f"The setting time is {value!r}. Give a length with its unit, such as 90s, 10m or 1h30m.")
    return seconds


def interval_in(value: object) -> float:
    """Return the seconds between two frames. Text needs its unit, and a number stands for seconds."""
    for read in (latency_in, seconds_in):
        with suppress(RegraftError):
            return read(value)
    raise RegraftError(f"--every is {value!r}. Give a time with its unit, such as 200ms, 0.5s or 1m.")


def latency_in(value: object) -> float:
    """Return the time for one image in seconds. Text needs its unit, and a number stands for seconds."""
    seconds = 0.0
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|s)", value.strip().lower())):
        seconds = float(match[1]) / (1000 if match[2] == "ms" else 1)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    if not 0 < seconds < math.inf:
        raise RegraftError(f"The setting latency is {value!r}. Give a time with its unit, such as 10ms or 0.1s.")
    return seconds


@dataclass(frozen=True)
class Budget:
    """The moment, on the clock of `time.monotonic`, by which some work should be done."""

    deadline: float

    @property
    def left(self) -> float:
        """Seconds until the deadline."""
        return self.deadline - time.monotonic()

    def less(self, seconds: float) -> "Budget":
        """Return a budget that ends earlier, to leave time for what follows."""
        return Budget(self.deadline - seconds)
