"""Which class each code of some masks stands for. It is decided for all the masks of a split together."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.data.masks.codes import COLOUR, TRANSPARENT, Mask, colour_of
from regraft.data.masks.legends import Legend
from regraft.data.names import known_spellings

BACKGROUND = "background"
_FOREGROUND = "foreground"
_WHITE = (255, 65535)
_NO_CLASS = ("void", "ignore", "unlabelled", "unlabeled")
_FLAT_SHARE = 0.05  # of its pixels: a code with fewer flat ones lies only on edges, or in hairlines
_LEAST_BLENDED_NUMBER = 32  # smaller ones are taken for the numbers of thin classes
_LEVEL_WIDTH = 48  # how far JPEG's noise may take a flat area from its level
_LEAST_LEVEL = 1e-3  # of an image: a smaller flat area is no level of its own


class Meanings(NamedTuple):
    classes: tuple[str, ...]
    names: dict[int, str | None]  # of every code in use. None stands for unlabelled.


def meanings_of(masks: Sequence[Mask], legend: Legend | None, known: Sequence[str] = ()) -> Meanings:
    """Return what the masks' codes mean, or stop if that is in doubt. `known` are the classes of a model."""
    _require_one_palette(masks)
    pixels = _total([mask.pixels for mask in masks])
    levels = _two_levels(masks, pixels, legend) if _are_blended(masks, pixels, legend) else {c: c for c in pixels}
    names = _names(masks, set(levels.values()), legend, known)
    for code, level in levels.items():
        if level not in names and level not in _WHITE:
            assert legend
            file = next(mask.name for mask in masks if code in mask.pixels)
            example = "name:red,green,blue" if level >= COLOUR else "a name a line, starting with that of 0"
            raise RegraftError(f"{file} holds {_text(level)}, which {legend.origin} does not name. Add it: {example}.")
    spelt = known_spellings(names.values(), known)
    names = {code: spelt.get(name, name) for code, name in names.items() if name.casefold() not in _NO_CLASS}
    classes = tuple(dict.fromkeys(names.values()))
    limits.PIXEL_CLASSES.check(len({*classes, *known}), f"The set of {masks[0].name if masks else 'masks'}")
    return Meanings(classes, {code: names.get(level) for code, level in levels.items()} | {TRANSPARENT: None})


def _names(masks: Sequence[Mask], codes: set[int], legend: Legend | None, known: Sequence[str]) -> dict[int, str]:
    """Return the name of each code that is a class, in the order of the classes."""
    has_colours = max(codes, default=0) >= COLOUR
    if legend and (has_colours or (codes <= legend.by_colour.keys() and not any(mask.palette for mask in masks))):
        return legend.by_colour
    if has_colours or (known and all(name.startswith("#") for name in known)):
        return _matching({code: _text(code, as_colour=True) for code in sorted(codes)}, masks, known)
    stated = legend.by_number if legend else dict(enumerate(known))
    if codes <= {0, 1, *_WHITE} and stated.keys() <= {0, 1} and not "".join(stated.values()).isdecimal():
        background, foreground = [BACKGROUND, *([stated[code] for code in sorted(stated)] or [_FOREGROUND])][-2:]
        is_beside_one = any(1 in mask.pixels and mask.pixels.keys() & _WHITE for mask in masks)
        return {0: background} | dict.fromkeys((1,) if is_beside_one and 1 in codes else (1, *_WHITE), foreground)
    if legend:
        return dict(sorted(legend.by_number.items()))
    if known and codes.difference(_WHITE) <= stated.keys() and not "".join(known).isdecimal():
        return stated  # places among a model's classes, as `predict` writes them
    return _matching({code: str(code) for code in sorted(codes.difference(_WHITE))}, masks, known)


def _matching(names: dict[int, str], masks: Sequence[Mask], known: Sequence[str]) -> dict[int, str]:
    if known and names and not set(known) & set(names.values()):
        raise RegraftError(
            f"Masks such as {masks[0].name} hold {some(names.values())}, and the model has the classes {some(known)}. "
            "Put the classes.txt or labelmap.txt of its training masks beside them."
        )
    return names


def _text(code: int, as_colour: bool = False) -> str:
    if code < COLOUR and not as_colour:
        return str(code)
    return "#{:02x}{:02x}{:02x}".format(*colour_of(np.array(code)).tolist())


def _total(counts: Sequence[Counter[int]]) -> Counter[int]:
    total = Counter[int]()
    for own in counts:
        total.update(own)
    del total[TRANSPARENT]
    return total


def _require_one_palette(masks: Sequence[Mask]) -> None:
    """A PNG optimiser gives each file a palette of its own, after which the numbers mean nothing."""
    first: dict[int, tuple[int, str]] = {}
    for mask in masks:
        for number, colour in mask.palette.items() if len(set(mask.palette.values())) == len(mask.palette) else ():
            other, file = first.setdefault(colour, (number, mask.name))
            if other != number and not any(own.palette.get(number) == own.palette.get(other, -1) for own in masks):
                raise RegraftError(
                    f"The colour {_text(colour, as_colour=True)} has the number {other} in {file} and {number} in "
                    f"{mask.name}. Save the masks with one palette, or as RGB so that their colours count."
                )


def _are_blended(masks: Sequence[Mask], pixels: Counter[int], legend: Legend | None) -> bool:
    if any(mask.is_lossy for mask in masks):
        return True
    flat = _total([mask.flat_pixels for mask in masks])
    named = {*_WHITE, *(legend.by_number if legend else ()), *(legend.by_colour if legend else ())}
    thin = {code for code in pixels.keys() - named if flat[code] < _FLAT_SHARE * pixels[code]}
    return sum(code >= _LEAST_BLENDED_NUMBER for code in thin) > max(2, len(pixels) - len(thin))


def _two_levels(masks: Sequence[Mask], pixels: Counter[int], legend: Legend | None) -> dict[int, int]:
    """Return the nearer of two levels for each code: black or white, or one of the legend's colours."""
    codes = np.array([code for code, _ in pixels.most_common()], int)
    depth = 257 if 255 < codes.max(initial=0) < COLOUR else 1
    colours, areas = colour_of(codes) / depth, _total([mask.flat_pixels for mask in masks])
    large = {code for m in masks for code, count in m.flat_pixels.items() if count > _LEAST_LEVEL * m.pixels.total()}
    levels = list(colours[:1])
    for colour in colour_of(np.array([code for code, _ in areas.most_common() if code in large], int)) / depth:
        if np.abs(levels - colour).max(axis=1).min() > _LEVEL_WIDTH:
            levels.append(colour)
    if len(levels) == 1:  # hairlines have no flat area
        levels.append(colours[np.abs(colours - levels[0]).max(axis=1).argmax()])
    if len(codes) < 2:
        return {code: 255 * (code > 127) for code in codes.tolist()}
    if len(levels) > 2 or np.abs(levels[0] - levels[1]).max() <= _LEVEL_WIDTH:
        file = max(masks, key=lambda mask: len(mask.pixels)).name
        raise RegraftError(
            f"The masks have blended values, as after smoothing or saving as JPEG: {file} has "
            f"{max(len(mask.pixels) for mask in masks):,}. Their classes cannot be told apart. Export them again as "
            "PNG, and resize them only by nearest neighbour."
        )
    dark, light = sorted(levels, key=sum)
    is_light = np.square(colours - light).sum(axis=1) < np.square(colours - dark).sum(axis=1)
    ends = [0, 255]
    if legend and legend.by_colour:
        listed = np.array(list(legend.by_colour))
        ends = [listed[np.square(colour_of(listed) - level).sum(axis=1).argmin()] for level in (dark, light)]
    return dict(zip(codes.tolist(), np.take(ends, is_light).tolist(), strict=True))
