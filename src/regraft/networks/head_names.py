"""What a head's name says. This needs no torch, so a misspelt one is refused at once."""

import re
from typing import NamedTuple

from regraft.core.errors import RegraftError, unknown

SIMPLE_HEADS = ("linear", "joined", "patches", "finetune")
FAMILIES = ("vit", "cvt", "cct")
SLIM = "-slim"  # ends the name of a transformer that is narrower than the papers'
_NAME = re.compile(r"(vit|cvt)-([1-9]\d?)/([1-9]\d{0,3})|(cct)-([1-9]\d?)/([1-9]\d?)x([1-9])")


class Shape(NamedTuple):
    """What a head's name says about its architecture."""

    family: str
    layers: int
    patch: int  # for a CCT, the side of its convolution kernel
    convolutions: int = 0
    is_slim: bool = False

    @classmethod
    def named(cls, name: str) -> "Shape":
        match = _NAME.fullmatch(name.removesuffix(SLIM))
        if not match:
            raise RegraftError(
                f"There is no head '{name}'. Name a transformer by its layers and patch, as in vit-4/2 and cvt-7/4, "
                "or by its layers, kernel and convolutions, as in cct-2/3x1."
            )
        family, *numbers = filter(None, match.groups())
        layers, patch, *convolutions = map(int, numbers)
        return cls(family, layers, patch, sum(convolutions), name.endswith(SLIM))


def with_patch(name: str, patch: int) -> str:
    """Return a ViT's or CVT's name with another patch size."""
    family_and_layers = name.partition("/")[0]
    return f"{family_and_layers}/{patch}{SLIM if name.endswith(SLIM) else ''}"


def head_family(name: str) -> str:
    """Return `linear`, `joined`, `patches`, `finetune` or `transformer`, or raise if no head has that name."""
    if name.partition("-")[0] in FAMILIES:
        Shape.named(name)
        return "transformer"
    if name not in SIMPLE_HEADS:
        raise unknown("head", name, (*SIMPLE_HEADS, "vit-4/2", "cvt-7/4", "cct-2/3x1"))
    return name
