"""How a setting is declared. Its checks, flag, Python keyword and row in the manual all follow from that."""

import math
import numbers
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self

from regraft.core.errors import RegraftError, look_up, unknown


class Declaration(NamedTuple):
    meaning: str  # for --help and the manual
    within: tuple[float, float] | None = None
    flag: str | None = None  # what --help calls its value, if it has a flag; empty for a switch
    read: Callable[[Any], Any] | None = None  # in place of a check of its type
    usually: str | None = None  # the default in words, where the value alone would mislead


def setting(
    default: Any,
    meaning: str,
    low: float | None = None,
    high: float = math.inf,
    *,
    flag: str | None = None,
    read: Callable[[Any], Any] | None = None,
    usually: str | None = None,
) -> Any:
    """Return the field of a setting. A subclass that only changes the default writes a plain value."""
    within = None if low is None else (low, high)
    return field(default=default, metadata={"declaration": Declaration(meaning, within, flag, read, usually)})


def within(default: Any, low: float, high: float = math.inf) -> Any:
    """Return the field of a number in a study's config, which has no flag."""
    return setting(default, "", low, high)


@dataclass(frozen=True, kw_only=True)
class Settings:
    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        parents: list[Any] = [parent for parent in reversed(cls.__mro__) if issubclass(parent, Settings)]
        declared = {own.name: own.metadata["declaration"] for each in parents for own in fields(each) if own.metadata}
        return {own.name: declared.get(own.name, Declaration("")) for own in fields(cls)}

    @classmethod
    def from_layers(cls, *layers: Mapping[str, Any]) -> Self:
        """Return checked settings. Later layers win, and None stands for a value that was not given."""
        given = {name: value for layer in layers for name, value in layer.items() if value is not None}
        known, hints, values = cls.declarations(), typing.get_type_hints(cls), {}
        for name, value in given.items():
            declared = look_up("setting", name, known)
            values[name] = declared.read(value) if declared.read else typed(name, value, hints[name])
            items = values[name] if isinstance(values[name], tuple) else (values[name],)
            if declared.within and not all(declared.within[0] <= item <= declared.within[1] for item in items):
                low, high = declared.within
                span = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise RegraftError(f"The setting {name} is {value}. Make it {span}.")
        return cls(**values)


def typed(name: str, value: Any, hint: Any) -> Any:
    arguments = typing.get_args(hint)
    if type(None) in arguments:
        return typed(name, value, arguments[0])
    if typing.get_origin(hint) is Literal:
        if value not in arguments:
            raise unknown(name, value, map(str, arguments))
        return value
    if typing.get_origin(hint) is tuple:
        if not isinstance(value, list | tuple):
            raise RegraftError(f"The setting {name} is {value!r}. Make it a list, such as [0.5, 0.75].")
        return tuple(typed(name, item, arguments[0]) for item in value)
    accepted, wanted = _KINDS[hint]
    fits = isinstance(value, accepted) and isinstance(value, bool) == (hint is bool)
    if not fits or (isinstance(value, float) and not math.isfinite(value)):
        raise RegraftError(f"The setting {name} is {value!r}. Make it {wanted}.")
    return os.fspath(value) if hint is str else hint(value)


_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str | os.PathLike, "text"),
}
