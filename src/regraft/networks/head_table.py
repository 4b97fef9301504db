"""The heads by name: what each reads from a stage, and how it is built."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from regraft.networks import hybrid
from regraft.networks.head_names import head_family
from regraft.networks.heads import Head, JoinedHead, PlainHead
from regraft.networks.patches import PatchHead

Shapes = Sequence[tuple[int, ...]]  # of one image's features, for each stage that the head reads


class HeadSpec(NamedTuple):
    """All that it takes to build a head with random weights."""

    name: str
    shapes: Shapes
    classes: int
    image_size: int
    drop_path: float = hybrid.DROP_PATH  # only transformers use this and the next
    drop_tokens: float = 0.0


def _joined(spec: HeadSpec) -> Head:
    return JoinedHead([width for (width,) in spec.shapes], spec.classes)


def _plain(spec: HeadSpec) -> Head:
    return PlainHead(sum(width for (width,) in spec.shapes), spec.classes)


def _patches(spec: HeadSpec) -> Head:
    return PatchHead(spec.shapes, spec.classes)


def _transformer(spec: HeadSpec) -> Head:
    ((channels, side, _),) = spec.shapes
    return hybrid.TransformerHead(
        spec.name, channels, side, spec.classes, spec.image_size, drop_path=spec.drop_path, drop_tokens=spec.drop_tokens
    )


_BUILDERS: dict[str, Callable[[HeadSpec], Head]] = {
    "linear": _joined,
    "joined": _joined,
    "patches": _patches,
    "finetune": _plain,
    "transformer": _transformer,
}


def build_head(spec: HeadSpec) -> Head:
    return _BUILDERS[head_family(spec.name)](spec)
