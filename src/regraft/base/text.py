"""Users' text: one spelling of it, one order, and forms that stay text in terminals and spreadsheets."""

import re
import unicodedata

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?\Z)[=+\-@\t\r]")


def canonical(name: str) -> str:
    """Accents composed, and bytes of a file name that are not UTF-8 spelled out."""
    return unicodedata.normalize("NFC", name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace"))


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts 2 before 10."""
    pieces = re.split(r"([0-9]+)", name.casefold())
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(pieces)], name


def printable(text: str) -> str:
    """Control characters spelled out, so that a name cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], canonical(text))


def shield_cell(text: str) -> str:
    """An apostrophe before what a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unshield_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"
