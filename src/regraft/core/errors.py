"""The one error that users are meant to see, and help for wording it."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

from regraft.core.flags import for_the_caller

T = TypeVar("T")


class RegraftError(Exception):
    """Input or a setting that regraft cannot work with. The message names the cause and the cure."""

    def __str__(self) -> str:
        # It may repeat a library's message, which may repeat the input.
        return shortened(for_the_caller(super().__str__()), 4000)


def shortened(text: str, most: int) -> str:
    """Return the text, less its middle if it has over `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


def quoted(value: object) -> str:
    """Return a user's text in quotes for a message: on one line, and cut if it is long."""
    return "'" + shortened(str(value), 120).replace("\n", "\\n") + "'"


def some(names: Iterable[object], most: int = 5) -> str:
    """Return the first few names joined by commas, and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(shortened(name, 600) for name in listed[:most]) + rest


def unknown(what: str, name: object, known: Iterable[str]) -> RegraftError:
    """Return the error for a name that is not among `known`. It suggests the closest known name."""
    choices = list(known)
    near = get_close_matches(shortened(str(name), 200), choices, n=1)
    hint = f"Did you mean '{near[0]}'? " if near else ""
    return RegraftError(f"There is no {what} {quoted(name)}. {hint}Choose from: {some(choices, 50)}.")


def look_up(what: str, name: str, table: Mapping[str, T]) -> T:
    """Return `table[name]`, or raise an error that lists the choices."""
    if name not in table:
        raise unknown(what, name, table)
    return table[name]
