"""Users' text: how it is normalised, sorted, and written safely to terminals and spreadsheets."""

import re
import unicodedata
from decimal import Decimal

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?\Z)[=+\-@\s]")
_SPACES = re.compile(r"\s+")
_ZERO_WIDTH = re.compile("[\u200b\u2060\ufeff]")
HALF_WIDTH = {0x2212: "-"} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # for `str.translate`


def canonical(name: str) -> str:
    """Return the name with its accents composed (NFC), and any bytes that are not UTF-8 written as `\\xNN`."""
    return unicodedata.normalize("NFC", name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace"))


def plain_spaces(text: str) -> str:
    """Return the text with each run of spaces, tabs or line breaks as one space, and none at either end."""
    return _SPACES.sub(" ", _ZERO_WIDTH.sub("", text)).strip(" ")


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """Return a sort key that ignores case and puts 2 before 10."""
    key = []
    for position, piece in enumerate(re.split(r"([0-9]+)", name.casefold())):
        if position % 2:  # a number, compared by its length first, as `int` refuses very long ones
            digits = piece.lstrip("0")
            key.append((len(digits), digits))
        else:
            key.append((0, piece))
    return key, name


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that a name cannot send commands to the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], canonical(text))


def shield_cell(text: str) -> str:
    """Return the text for a CSV cell: with an apostrophe in front if a spreadsheet could run it, or trim it."""
    return f"'{text}" if _FORMULA.match(text) else text


def unshield_cell(text: str) -> str:
    """Return the text without the apostrophe that `shield_cell` added."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, such as "1 class" or "1,200 images"."""
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def percent(share: float | None) -> str:
    """Return a share from 0 to 1 as a percentage, or a dash for None."""
    return "–" if share is None else f"{share:.1%}"


def significant(value: float, digits: int = 3) -> str:
    """Return the value rounded to some significant digits, never with an exponent. Whole digits are all kept.

    >>> significant(0.000123456), significant(12.3456), significant(12345.6)
    ('0.000123', '12.3', '12346')
    """
    return f"{value:.0f}" if abs(value) >= 10**digits else f"{Decimal(f'{value:.{digits}g}'):f}"
