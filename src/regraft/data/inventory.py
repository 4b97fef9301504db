"""What is in a split, and what is wrong with it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from regraft.base.errors import some
from regraft.base.progress import progress
from regraft.base.text import counted
from regraft.data.depth import DepthScale
from regraft.data.duplicates import duplicate_groups
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.reader import digest, read_all
from regraft.data.store import PixelStore

_SIDE = 64
_IMBALANCE, _FEW = 5, 5


@dataclass(frozen=True)
class Finding:
    kind: str
    split: str
    problem: str
    cure: str
    items: tuple[str, ...] = ()  # every file or class that it concerns


@dataclass(frozen=True)
class Contents:
    images: int  # that can be read
    unlabelled: int
    classes: dict[str, int]  # images of each; for COCO data, objects
    sizes: dict[str, tuple[int, int]]  # width and height of the smallest, median and largest image


def surveyed(images: ImageSet, scale: DepthScale | None = None) -> tuple[PixelStore, Contents, dict[int, str]]:
    """The readable images without their pixels, what they hold, and why each other one is unreadable."""
    sizes, digests, extents, unreadable = [], bytearray(), [], {}
    with progress("Reading images", len(images)) as advance:
        for row, result in enumerate(read_all(images.items, _SIDE, scale or DepthScale())):
            if isinstance(result, str):
                unreadable[row] = result
            else:
                sizes.append(result.size)
                digests += digest(result.pixels)
                extents += [result.extent] if result.extent else []
            advance(1)
    if scale is None and (fitted := DepthScale.holding(extents)) != DepthScale():
        return surveyed(images, fitted)
    readable = images.subset(np.setdiff1d(np.arange(len(images)), list(unreadable)))
    aspects, marks = np.array([w / h for w, h in sizes]), np.frombuffer(digests, np.uint64).reshape(-1, 2)
    store = PixelStore(readable, _SIDE, scale or DepthScale(), aspects, marks, None, np.arange(len(readable)))
    sizes.sort(key=lambda size: size[0] * size[1])
    typical = {"smallest": sizes[0], "median": sizes[len(sizes) // 2], "largest": sizes[-1]} if sizes else {}
    unlabelled, *counts = np.bincount(readable.labels - UNLABELLED, minlength=len(images.classes) + 1).tolist()
    return (
        store,
        Contents(len(readable), unlabelled, dict(zip(images.classes, counts, strict=True)), typical),
        unreadable,
    )


def faults_of_files(split: str, images: ImageSet, unreadable: Mapping[int, str]) -> Iterator[Finding]:
    if named := tuple(f"{images.items[row].name} ({reason})" for row, reason in unreadable.items()):
        yield Finding(
            "unreadable", split, f"{counted(len(named), 'image')} cannot be read.", "Replace or remove them.", named
        )
    if named := tuple(f"{file} ({reason})" for file, reason in images.skipped):
        yield Finding("skipped", split, f"{len(named):,} skipped.", "Mend those that you meant to use.", named)
    loose = np.flatnonzero(images.labels == UNLABELLED).tolist() if images.classes else []
    if named := tuple(images.items[row].name for row in loose):
        cure = "Label them, or pass them as --unlabelled."
        yield Finding("unlabelled", split, f"{counted(len(named), 'image')} without a label.", cure, named)


def faults_of_classes(contents: Mapping[str, Contents]) -> Iterator[Finding]:
    if "train" not in contents or not (counts := contents["train"].classes):
        return
    if few := tuple(f"{name} ({count})" for name, count in counts.items() if count < _FEW):
        problem = f"Fewer than {_FEW} examples of {counted(len(few), 'class')}, too few to judge by."
        yield Finding("few", "train", problem, "Label more: regraft suggest picks them.", few)
    most = max(counts.values())
    if rare := tuple(f"{name} ({count})" for name, count in counts.items() if count * _IMBALANCE < most):
        problem = (
            f"The largest class, with {most:,}, is over {_IMBALANCE} times as large as {counted(len(rare), 'class')}."
        )
        yield Finding("imbalance", "train", problem, "Add examples of these, and read the figures of each class.", rare)
    for split, own in contents.items():
        if unknown := tuple(name for name in own.classes if name not in counts):
            problem = f"{counted(len(unknown), 'class')} that the training split lacks."
            yield Finding("unknown", split, problem, "Spell them as there, or add training images.", unknown)


def copies(stores: Mapping[str, PixelStore]) -> Iterator[Finding]:
    stores = {split: store for split, store in stores.items() if len(store)}
    entries = [
        (split, item.name, label)
        for split, s in stores.items()
        for item, label in zip(s.images.items, s.images.class_names(), strict=True)
    ]
    by_group, found = defaultdict(list), defaultdict(list)
    for group, entry in zip(duplicate_groups(*stores.values()) if stores else (), entries, strict=True):
        by_group[group].append(entry)
    for members in (each for each in by_group.values() if len(each) > 1):
        splits, names, labels = zip(*members, strict=True)
        kinds = ["overlap" if len(set(splits) - {"unlabelled"}) > 1 else "duplicates"]
        for kind in kinds + ["conflict"] * (len(set(labels) - {None}) > 1):
            found[kind, " and ".join(dict.fromkeys(splits))].append(some(names, 100))
    for (kind, split), sets in found.items():
        template = _COPIES[kind]
        yield replace(
            template, split=split, problem=f"{counted(len(sets), 'set')} {template.problem}", items=tuple(sets)
        )


_COPIES = {
    "duplicates": Finding("duplicates", "", "of copies.", "Nothing is needed: fit holds each set out together."),
    "overlap": Finding("overlap", "", "of copies across splits, which flatters the scores.", "Keep each in one split."),
    "conflict": Finding("conflict", "", "of copies with different labels.", "Keep the right copy of each."),
}
