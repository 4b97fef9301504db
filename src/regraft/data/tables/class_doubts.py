"""Signs that a set's labels are not the classes that they seem to be: misspellings, combinations and numbers."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal

from regraft.core.errors import some
from regraft.data.tables.label_cells import listed_tags

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_FEWEST_NUMBERS = 5  # fewer distinct numbers are classes, however rare each is
_COMMON = 3  # images that a class needs for a rare name near it to count as a misspelling


def spelling_doubts(counts: Mapping[str, int]) -> Iterator[str]:
    """Yield a warning for each doubt about the names of classes or tags, given the number of images of each."""
    twins = _same_but_for_spelling(counts)
    if twins:
        yield (
            f"The classes {some(twins, 10)} differ only in case, spaces or the spelling of a number. "
            "Rename them if they are one class."
        )
    misspelt = _rare_beside_common(counts)
    if misspelt:
        yield f"A rare class has nearly the name of a common one: {some(misspelt)}. Rename it if it is misspelt."


def class_doubts(counts: Mapping[str, int]) -> Iterator[str]:
    """Yield the same, and also a warning where the classes look like tags or numbers."""
    yield from spelling_doubts(counts)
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


def are_values(labels: Collection[str]) -> bool:
    """Return whether the labels are unlikely to be classes: tags, or numbers that do not simply count the classes."""
    if any(listed_tags(label) is not None for label in labels) or _combinations(labels):
        return True
    numbers = {Decimal(label.replace(",", ".")) for label in labels if _NUMBER.fullmatch(label)}
    if len(numbers) < max(_FEWEST_NUMBERS, len(labels) / 2):
        return False
    return numbers not in (set(range(len(numbers))), set(range(1, len(numbers) + 1)))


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


def _combinations(labels: Collection[str]) -> list[str]:
    """Return the labels that are made of other labels. Names such as "polar bear" and "brown bear" are not."""
    known = set(labels)
    found = [label for label in labels if re.search(r"\S\s*[;|]\s*\S", label)]
    for separator in (",", " ", "+"):
        candidates = [label for label in labels if separator in label and not _NUMBER.fullmatch(label)]
        parts = {label: {part.strip() for part in label.split(separator)} for label in candidates}
        uses = Counter(part for own in parts.values() for part in own)
        for label, own in parts.items():
            if len(own) > 1 and all(part in known or uses[part] > 1 for part in own) and own & known:
                found.append(label)
    return [f"'{label}'" for label in dict.fromkeys(found)]
