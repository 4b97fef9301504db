"""The one rule by which two spellings are the same class or tag, whatever format they were read from."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from regraft.core.errors import RegraftError, quoted, some
from regraft.core.progress import warn
from regraft.core.text import HALF_WIDTH
from regraft.data.tables.label_cells import label_text

_DECIMAL = re.compile(r"(-?\d+)(?:\.|,(?!\d{3}$))(\d*?)0*")  # the comma of 1,000 is no decimal mark
_LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")
_COMMON = 3  # images that a class needs for a rare name near it to count as a misspelling


def name_key(name: str) -> str:
    """Return what all spellings of a name share. Accents, spaces, case and zeros after the point do not count.

    A single letter keeps its case, as `a` and `A` are two classes of handwriting.

    >>> [name_key(name) for name in ("Polar Bear", "1.0", "2,50", "007", "A")]
    ['polarbear', '1', '2.5', '007', 'A']
    """
    name = label_text(name).translate(HALF_WIDTH)
    if number := _DECIMAL.fullmatch(name):
        return f"{number[1]}.{number[2]}".rstrip(".")
    return name if len(name) == 1 else re.sub(r"(?<!\d) | (?!\d)", "", name.lower())


def known_spellings(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Return the spelling among `known` of each name that has one. An exact match wins, as old models kept twins."""
    by_key = {name_key(name): name for name in known}
    exact = {label_text(name): name for name in known} | {name: name for name in known}
    return {name: own for name in names if (own := exact.get(name) or by_key.get(name_key(name)))}


def one_spelling(counts: Mapping[str, int], origin: object, known: Collection[str] = ()) -> dict[str, str]:
    """Return the spelling to keep for each name, given how often each occurs, and tell the user which were merged.

    It is the spelling among `known`, the classes of the training split or of a model, and otherwise the commonest.

    >>> one_spelling({"cat": 2, "dog": 1}, "labels.csv")
    {'cat': 'cat', 'dog': 'dog'}
    """
    kept = known_spellings(counts, known)
    commonest: dict[str, str] = {}
    for name in sorted(counts.keys() - kept.keys(), key=lambda name: (-counts[name], len(name), name)):
        kept[name] = commonest.setdefault(name_key(name), label_text(name))
    _refuse_codes(kept, known, origin)
    merged = [f"{quoted(name)} as {quoted(own)}" for name, own in kept.items() if label_text(name) != label_text(own)]
    if merged:
        warn(f"In {origin}, names that differ only in case, spaces or zeros are one: read {some(merged, 10)}.")
    return kept


def warn_of_misspellings(counts: Mapping[str, int]) -> None:
    """Name the rare classes that are a typing error from a common one, and those that differ only in _ and -."""
    near_common = {near: name for name, count in counts.items() if count >= _COMMON for near in _near_spellings(name)}
    plain: dict[str, str] = {}
    pairs = []
    for name, count in counts.items():
        near = (near_common.get(spelling, name) for spelling in _near_spellings(name) if count < _COMMON)
        twin = plain.setdefault(re.sub(r"(?<=\w)[_-]+(?=[^\W\d])", "", name_key(name)), name)
        other = next((each for each in near if counts[each] >= _COMMON * count and each != name), twin)
        if other != name:
            pairs.append(f"{quoted(name)} ({count:,}) and {quoted(other)} ({counts[other]:,})")
    if pairs:
        warn(f"Some classes have nearly the same name, and are kept apart: {some(pairs)}. Rename any that is misspelt.")


def _refuse_codes(kept: Mapping[str, str], known: Collection[str], origin: object) -> None:
    """Stop where the zeros of a number may be part of a code: 007 beside 7, or 1.10 beside 1.1 and 1.9."""
    by_value = defaultdict(set)
    for name in {*kept.values(), *known}:
        by_value[_LEADING_ZEROS.sub("", name_key(name))].add(name)
    twins = [sorted(own) for own in by_value.values() if len(set(map(name_key, own))) > 1 and not own <= set(known)]
    twins += [
        [name[:-1], name] for name in kept if name.endswith(".10") and {name[:-1], f"{name[:-2]}9"} <= kept.keys()
    ]
    if twins:
        raise RegraftError(
            f"It is unclear whether {some(map(quoted, min(twins)))} in {origin} are one class or two. "
            "Spell them alike, or put a letter in front of one."
        )


def _near_spellings(name: str) -> list[str | tuple[str, ...]]:
    """Return variants of the name, of which two names share one if they are a typing error apart.

    They are the name itself, and the name less each letter in turn. A name of three letters has its letters sorted
    instead, as changing one of so few makes another word, such as WBC from RBC.
    """
    name = name.casefold()
    if len(name) < 3:
        return []
    if len(name) == 3:
        return [name, tuple(sorted(name))] if name.isalpha() else [name]
    return [name, *(name[:i] + name[i + 1 :] for i, letter in enumerate(name) if not letter.isdigit())]
