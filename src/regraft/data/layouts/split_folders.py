"""A folder for each split: above the classes, beside them, or inside each of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from regraft.core.errors import some
from regraft.core.progress import warn
from regraft.core.text import canonical
from regraft.data.folders import files_in, holds_images, named_splits, subfolders
from regraft.data.image_set import ImageSet, Skipped, Splits, divided, with_leftovers
from regraft.data.layouts.class_folders import mask_folders, read_classes, with_files_beside
from regraft.data.layouts.request import Request
from regraft.data.split_names import is_fold
from regraft.data.tables.columns import ONE_HOT_TABLE
from regraft.data.tables.label_cells import listed_tags


def read_splits(request: Request) -> Splits | None:
    """Return the splits of a folder in which some folder has the name of one."""
    root = request.path
    named = {split: folder for split, folder in named_splits(root).items() if folder.name not in request.known_classes}
    if not named:
        return None
    beside = [folder for folder in subfolders(root) if folder not in named.values()]
    masks = [folder for folder in mask_folders(subfolders(root)) if folder in beside]
    others = [folder for folder in beside if folder not in masks and holds_images(folder)]
    has_held_out = "validation" in named or "test" in named

    if others and "train" not in named:
        if len(others) > 1 or len(subfolders(others[0])) < 2:
            return _read_beside_classes(request, named)
        named = {"train": others.pop(), **named}  # such as labelled/ beside unlabelled/
    elif others and not has_held_out and not subfolders(named["train"]):
        train = named.pop("train")
        warn(f"{train} is taken as a class, as are the folders beside it. If it is a split, name it instead of {root}.")
        return _read_beside_classes(request, named)

    splits = _read_each(request, named)
    if others and not (has_held_out and splits["train"].classes):
        unclear = (
            f"{root} holds the splits {some(folder.name for folder in named.values())} beside "
            f"{some(folder.name for folder in others)}, so it is unclear what the classes are. Move those out, "
            f"or name one split, such as {named['train']}. If a class has the name of a split, rename it."
        )
        splits = {name: replace(images, unclear=unclear) for name, images in splits.items()}
    skipped = [Skipped(canonical(str(folder)), "a folder beside the splits that is none of them") for folder in others]
    empty = [folder for folder in beside if folder not in (*masks, *others, *named.values())]
    return with_files_beside(with_leftovers(splits, skipped), files_in(root), empty, masks)


def read_splits_inside_classes(request: Request) -> Splits | None:
    """Return the splits of a folder such as `cat/train`, `cat/test`, `dog/train`, `dog/test`."""
    root = request.path
    outer = subfolders(root)
    if len(outer) < 2:
        return None
    inner = {}
    for folder in outer:
        inner[folder] = named_splits(folder)
        if "train" not in inner[folder]:
            return None
    images = read_classes(request)["train"]
    if any(subfolders(own["train"]) for own in inner.values()):
        unclear = f"{root} holds several data sets, each with its own splits. Name one, such as {outer[0]}."
        images = replace(images, unclear=unclear)
    elif not all(is_fold(folder.name) for folder in outer):
        images = replace(images, unclear="")  # the folders that every class holds are now explained
    split_of = {folder: split for own in inner.values() for split, folder in own.items()}
    row_splits = []
    for item in images.items:
        top_two = Path(item.content()).relative_to(root).parts[:2]
        row_splits.append(split_of.get(root.joinpath(*top_two), "train"))
    return divided(replace(images, layout="class folders, each with a folder for each split"), row_splits)


def _read_beside_classes(request: Request, named: Mapping[str, Path]) -> Splits:
    classes = read_classes(request, leave_out=set(named.values()))
    known = request.known_classes | set(classes["train"].classes)
    return classes | _read_each(replace(request, known_classes=known), named)


def _read_each(request: Request, named: Mapping[str, Path]) -> Splits:
    """Return the splits in their folders, each of which may have any layout."""
    listings = [[inside.name for inside in subfolders(folder)] for folder in named.values()]
    counts = Counter(name for listing in listings for name in listing)
    known = {name for listing in listings if len(listing) > 1 for name in listing if counts[name] > 1}
    request = replace(request, known_classes=request.known_classes | known)

    parts = defaultdict(list)
    for split, folder in named.items():
        for inner_split, images in request.read_inside(folder).items():
            # The training folder may set some of its images aside. Those of any other split stay in it.
            parts[inner_split if split == "train" else split].append(images)
    splits = {split: own[0] if len(own) == 1 else ImageSet.joined(own, own[0].origin) for split, own in parts.items()}
    if "train" in named:
        splits.setdefault("train", ImageSet.of(named["train"], [], []))

    has_lists = {listed_tags(images.classes[0]) is not None for images in splits.values() if images.classes}
    is_one_hot = any((folder / ONE_HOT_TABLE).is_file() for folder in named.values())
    if is_one_hot and has_lists == {True, False} and not request.columns.several_labels:
        # A row with several 1s in any split makes tags of all of them.
        return _read_each(replace(request, columns=replace(request.columns, several_labels=True)), named)
    return splits
