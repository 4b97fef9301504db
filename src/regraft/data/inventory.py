"""What is in a split, and what is wrong with it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regraft.core.errors import some
from regraft.core.progress import progress
from regraft.core.text import counted
from regraft.data.copies.duplicates import duplicate_groups
from regraft.data.image_set import UNLABELLED, ImageSet
from regraft.data.images.depth import DepthScale, is_far_outside
from regraft.data.images.reader import digest, read_all
from regraft.data.store import PixelStore

_SIDE = 64
_MOST_IMAGES_IN_MEMORY = 10_000  # 120 MB; the images of a larger split are decoded again to look for copies
_IMBALANCE = 5  # a class is rare if the largest has this many times its images
_FEW = 5  # images of a class

# For each kind of copy: the problem, after "N sets", and its cure.
_COPIES = {
    "duplicates": ("of copies.", "Nothing is needed: fit holds each set out together."),
    "overlap": ("of copies across splits. Those of training images are not scored.", "Keep each in one split."),
    "conflict": ("of copies with different labels.", "Keep the right copy of each."),
}


@dataclass(frozen=True)
class Finding:
    """One fault of the data, and its cure."""

    kind: str
    split: str
    problem: str
    cure: str
    items: tuple[str, ...] = ()  # every file or class that it concerns


@dataclass(frozen=True)
class Contents:
    """What a split holds."""

    images: int  # that can be read
    unlabelled: int
    classes: dict[str, int]  # the number of images of each class or tag; for a detector's data, of objects
    sizes: dict[str, tuple[int, int]]  # width and height of the smallest, median and largest image


class Survey(NamedTuple):
    """What decoding every image of a split has shown."""

    images: ImageSet
    store: PixelStore  # of the readable images
    contents: Contents
    unreadable: dict[int, str]  # the reason, by row


def survey(images: ImageSet, scale: DepthScale | None = None) -> Survey:
    """Decode every image, and return what was found. Without a `scale`, one is fitted as `fit` would fit it."""
    sizes, extents, thumbnails, unreadable = [], [], [], {}
    digests = bytearray()
    with progress("Reading images", len(images)) as advance:
        for row, result in enumerate(read_all(images.items, _SIDE, scale or DepthScale())):
            if isinstance(result, str):
                unreadable[row] = result
            else:
                sizes.append(result.size)
                digests += digest(result.pixels)
                if result.extent:
                    extents.append(result.extent)
                if len(images) <= _MOST_IMAGES_IN_MEMORY:
                    thumbnails.append(result.pixels)
            advance(1)
    if scale is None:
        scale = DepthScale.holding(extents)
        if scale != DepthScale() or any(is_far_outside(extent, scale.range_for(extent)) for extent in extents):
            return survey(images, scale)

    readable = images.subset(np.setdiff1d(np.arange(len(images)), list(unreadable)))
    store = PixelStore(
        images=readable,
        side=_SIDE,
        scale=scale,
        aspects=np.array([width / height for width, height in sizes]),
        digests=np.frombuffer(digests, np.uint64).reshape(-1, 2),
        pixels=np.stack(thumbnails) if thumbnails else None,
        rows=np.arange(len(readable)),
    )
    sizes.sort(key=lambda size: size[0] * size[1])
    counts = Counter(readable.class_names())
    contents = Contents(
        images=len(readable),
        unlabelled=counts[None],
        classes={name: counts[name] for name in images.classes},
        sizes={"smallest": sizes[0], "median": sizes[len(sizes) // 2], "largest": sizes[-1]} if sizes else {},
    )
    return Survey(images, store, contents, unreadable)


def faults_of_files(split: str, images: ImageSet, found: Survey) -> Iterator[Finding]:
    """Yield the files of a split that are unreadable, skipped or without a label. `images` are all that it lists."""
    loose = tuple(images.items[row].name for row in np.flatnonzero(images.labels == UNLABELLED).tolist())
    damaged = tuple(f"{found.images.items[row].name} ({reason})" for row, reason in found.unreadable.items())
    if damaged:
        problem = f"{counted(len(damaged), 'image')} cannot be read."
        yield Finding("unreadable", split, problem, "Replace or remove them.", damaged)
    named = set(loose)
    skipped = tuple(f"{file} ({reason})" for file, reason in found.images.skipped if file not in named)
    if skipped:
        yield Finding("skipped", split, f"{len(skipped):,} skipped.", "Mend those that you meant to use.", skipped)
    if loose and images.classes:
        problem = f"{counted(len(loose), 'image')} without a label."
        yield Finding("unlabelled", split, problem, "Label them, or pass them as --unlabelled.", loose)


def faults_of_classes(contents: Mapping[str, Contents]) -> Iterator[Finding]:
    """Yield the classes that have few training images, or none."""
    counts = contents["train"].classes if "train" in contents else {}
    if not counts:
        return
    few = tuple(f"{name} ({count})" for name, count in counts.items() if count < _FEW)
    if few:
        problem = f"Fewer than {_FEW} examples of {counted(len(few), 'class')}, too few to judge by."
        yield Finding("few", "train", problem, "Label more: regraft suggest picks them.", few)
    most = max(counts.values())
    rare = tuple(f"{name} ({count})" for name, count in counts.items() if count * _IMBALANCE < most)
    if rare:
        problem = (
            f"The largest class, with {most:,}, is over {_IMBALANCE} times as large as {counted(len(rare), 'class')}."
        )
        yield Finding("imbalance", "train", problem, "Add examples of these, and read the figures of each class.", rare)
    for split, own in contents.items():
        unknown = tuple(name for name in own.classes if name not in counts)
        if unknown:
            problem = f"{counted(len(unknown), 'class')} that the training split lacks."
            yield Finding("unknown", split, problem, "Spell them as there, or add training images.", unknown)


def faults_of_groups(splits: Mapping[str, ImageSet]) -> Iterator[Finding]:
    """Yield the stated groups, such as patients, that have images both in training and in a split that is scored."""
    groups = {split: {item.group for item in images.items} - {""} for split, images in splits.items()}
    for split in ("validation", "test"):
        shared = tuple(sorted(groups.get("train", set()) & groups.get(split, set())))
        if shared:
            problem = f"{counted(len(shared), 'group')} in both splits. Their {split} images are not scored."
            yield Finding("overlap", f"train and {split}", problem, "Keep each in one split.", shared)


def copies(stores: Mapping[str, PixelStore]) -> Iterator[Finding]:
    """Yield the sets of images that are copies of one photo: within a split, across splits, or with other labels."""
    stores = {split: store for split, store in stores.items() if len(store)}
    entries = [
        (split, item.name, label)
        for split, store in stores.items()
        for item, label in zip(store.images.items, store.images.class_names(), strict=True)
    ]
    found = defaultdict(list)
    for splits, names, _ in _sets_of_copies(entries, duplicate_groups(*stores.values())):
        kind = "overlap" if len(set(splits) - {"unlabelled"}) > 1 else "duplicates"
        found[kind, " and ".join(dict.fromkeys(splits))].append(some(names, 100))
    if found:  # a turned copy may rightly have another label
        for splits, names, labels in _sets_of_copies(entries, duplicate_groups(*stores.values(), turned_too=False)):
            if len(set(labels) - {None}) > 1:
                found["conflict", " and ".join(dict.fromkeys(splits))].append(some(names, 100))
    for (kind, where), sets in found.items():
        problem, cure = _COPIES[kind]
        yield Finding(kind, where, f"{counted(len(sets), 'set')} {problem}", cure, tuple(sets))


def _sets_of_copies(entries: Sequence[tuple[Any, ...]], groups: np.ndarray) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Yield the entries of each group that has several, column by column."""
    by_group = defaultdict(list)
    for group, entry in zip(groups, entries, strict=True):
        by_group[group].append(entry)
    return (zip(*members, strict=True) for members in by_group.values() if len(members) > 1)
