"""Signs that a set's labels are not the classes that they seem to be: misspellings, combinations and numbers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal

from regraft.base.errors import some

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_FEWEST_NUMBERS = 5  # fewer distinct numbers are classes, however rare each is
_COMMON = 3  # images that a class needs for a rare name near it to count as a misspelling


def class_doubts(counts: Mapping[str, int]) -> Iterator[str]:
    """Yield a warning for each doubt about the classes, given the number of images of each."""
    twins = _same_but_for_spelling(counts)
    if twins:
        yield (
            f"The classes {some(twins, 10)} differ only in case, spaces or the spelling of a number. "
            "Rename them if they are one class."
        )
    misspelt = _rare_beside_common(counts)
    if misspelt:
        yield f"A rare class has nearly the name of a common one: {some(misspelt)}. Rename it if it is misspelt."
    combinations = _combinations(counts)
    if combinations:
        yield (
            f"Labels such as {some(combinations, 3)} look like several labels in one, and each is taken as a class of "
            "its own. If an image can have several labels, add --task multilabel."
        )
    numbers = [name for name in counts if _NUMBER.fullmatch(name)]
    occurring_once = sum(counts[name] == 1 for name in numbers)
    if len(numbers) >= _FEWEST_NUMBERS and occurring_once > len(counts) / 2:
        yield (
            f"The labels are numbers, of which {occurring_once:,} occur only once, and each is taken as a class. "
            "To predict a number, add --task regression."
        )


def _spelling_key(name: str) -> object:
    if _NUMBER.fullmatch(name):
        return Decimal(name.replace(",", "."))
    return re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", "", name.casefold().strip())


def _same_but_for_spelling(counts: Mapping[str, int]) -> list[str]:
    spellings = defaultdict(list)
    for name in counts:
        spellings[_spelling_key(name)].append(name)
    return [f"'{name}'" for names in spellings.values() if len(names) > 1 for name in names]


def _near_spellings(name: str) -> list[str]:
    """Return the name, and the name less each letter in turn. Names that are one typing error apart share one."""
    name = name.casefold()
    if len(name) < 3:
        return []
    return [name, *(name[:i] + name[i + 1 :] for i, letter in enumerate(name) if not letter.isdigit())]


def _rare_beside_common(counts: Mapping[str, int]) -> list[str]:
    rare = [name for name, count in counts.items() if count < _COMMON]
    if not rare:
        return []
    common = {near: name for name, count in counts.items() if count >= _COMMON for near in _near_spellings(name)}
    pairs = []
    for name in rare:
        other = next((common[near] for near in _near_spellings(name) if near in common), None)
        if other and counts[other] >= _COMMON * counts[name] and _spelling_key(other) != _spelling_key(name):
            pairs.append(f"'{name}' ({counts[name]}) and '{other}' ({counts[other]:,})")
    return pairs


def _combinations(counts: Mapping[str, int]) -> list[str]:
    """Return the labels that are made of other labels. Names such as "polar bear" and "brown bear" are not."""
    found = [name for name in counts if re.search(r"\S\s*[;|]\s*\S", name)]
    for separator in (",", " ", "+"):
        parts = {name: {part.strip() for part in name.split(separator)} for name in counts}
        joined = {name: own for name, own in parts.items() if len(own) > 1 and not _NUMBER.fullmatch(name)}
        uses: defaultdict[str, int] = defaultdict(int)
        for own in joined.values():
            for part in own:
                uses[part] += 1
        for name, own in joined.items():
            alone = [part in counts for part in own]
            if any(alone) and all(part in counts or uses[part] > 1 for part in own):
                found.append(name)
    return [f"'{name}'" for name in dict.fromkeys(found)]
