"""A table that gives each image its label, and either names the image's file or holds the image itself."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError, quoted, some
from regraft.core.text import canonical
from regraft.data.folders import walk
from regraft.data.frames import as_frames
from regraft.data.image_set import ImageSet, Skipped, Splits, divided
from regraft.data.images.clips import CLIP_SUFFIXES, clip_and_time, frame_path, is_clip
from regraft.data.images.items import ClipItem, FileItem
from regraft.data.images.reader import is_image
from regraft.data.layouts.request import Request
from regraft.data.mask_files import without_masks
from regraft.data.names import name_key
from regraft.data.split_names import split_in, splits_among
from regraft.data.tables.columns import Columns, Table, columns_called, image_column
from regraft.data.tables.label_cells import NO_TAGS, tags_cell, tags_in
from regraft.data.tables.labelling import read_labelling, without_labels
from regraft.data.tables.matching import FileFinder
from regraft.data.tables.table_files import CLASS_LIST, is_table_file, read_table_file

NO_ROW = "has no row in"
TABLE_FOLDERS = ("annotations", "labels", "meta", "splits")  # tables in these describe the folder above
_TOTALS = {"total", "totals", "grand total", "sum", "average"}  # a spreadsheet's last row


class NoSuchImagesError(RegraftError):
    """None of the images that a table names is there."""


@dataclass(frozen=True, slots=True)
class _Row:
    table: Table
    number: int  # the position in the table
    written: str  # the image's name as the table has it
    label: str
    group: str
    split: str
    picked: str

    @property
    def place(self) -> str:
        return self.table.place(self.number)


def read_table_alone(request: Request, labelled: bool = True) -> Splits | None:
    """Return the images that a table file names, which lie under its own folder or wherever its paths lead."""
    path = request.path
    if not (path.is_file() and is_table_file(path)):
        return None
    folder = path.parent
    if folder.name.casefold() in TABLE_FOLDERS and (folder.parent / "images").is_dir():
        folder = folder.parent
    return read_tables(read_table_file(path, request.columns), folder, request.columns, labelled)


def read_held_images(table: Table, image: int, items: Sequence[Any], columns: Columns, labelled: bool) -> Splits:
    """Return the splits of a table that holds its images, of which `items` has one for each row."""
    labelling = read_labelling(table, image, columns, labels_optional=True) if labelled else without_labels(table)
    grouped = [
        replace(item, group=group) if group else item for item, group in zip(items, labelling.groups, strict=True)
    ]
    images = ImageSet.of(table.origin, grouped, labelling.labels)
    images = replace(images, layout=f"{table.kind} ({labelling.columns_used})", unused=labelling.unused)
    is_held_out = table.split in ("validation", "test")
    splits = [table.split if is_held_out else own or table.split or "train" for own in labelling.splits]
    return (
        divided(images.as_cells() if labelling.are_cells else images, splits)
        if splits
        else {table.split or "train": images}
    )


def read_tables(tables: Sequence[Table], folder: Path | None, columns: Columns, labelled: bool = True) -> Splits:
    """Return the images that the tables name, by split. Without a `folder`, the paths must lead to the files.

    One clip may stand in for the folder.
    """
    images: list[str] = []
    documents: list[str] = []
    clips: list[str] = []
    if folder and folder.is_file():
        clips, folder = [str(folder)], folder.parent
    else:
        for path in walk(folder) if folder else ():
            (images if is_image(path) else clips if is_clip(path) else documents).append(path)
    folder_splits = _splits_by_folder(folder or Path(), images + clips)

    rows, skipped, unused, are_cells = [], [], list[str](), False
    layouts = defaultdict(list)
    for table in tables:
        image, name = image_column(table, columns), os.path.basename(table.origin)
        own = read_labelling(table, image, columns) if labelled else without_labels(table)
        layouts[table.kind, own.columns_used].append(name)
        names = _image_names(table, image, own.labels)
        has_times = names != list(table.texts(image))
        unused += [each for each in own.unused if not (has_times and each.casefold() == "column 'time'")]
        are_cells |= own.are_cells
        for n, written in enumerate(names):
            if written.strip("./\\ ") and written.casefold() not in _TOTALS:
                split = own.splits[n] or table.split
                rows.append(_Row(table, n, written, own.labels[n], own.groups[n], split, own.picks[n]))
            else:
                skipped.append(Skipped(f"{table.place(n)} of {name}", "names no image"))

    by_file: dict[str, tuple[str, _Row]] = {}
    for path, row in zip(_files_of(rows, images + clips, folder, folder_splits), rows, strict=True):
        key = os.path.abspath(path)
        by_file[key] = (path, _merged(by_file[key][1], row, columns) if key in by_file else row)
    found = []
    order = {path: position for position, path in enumerate(images)}  # so that sorting the table changes nothing
    for path, row in sorted(by_file.values(), key=lambda own: (order.get(own[0], len(order)), own[0] * bool(folder))):
        folder_name, folder_split = folder_splits.get(os.path.dirname(path), ("", ""))
        is_class_folder = folder_name.casefold() == row.label.casefold()
        split = row.split or (not is_class_folder and folder_split) or "train"
        item = ClipItem(path, group=row.group) if is_clip(path) else FileItem(path, row.group, row.picked)
        found.append((item, row.label, split))

    if folder and any(os.path.abspath(path) not in by_file for path in images):
        photos, masks = without_masks(folder, images)
        skipped += [mask for mask in masks if os.path.abspath(mask.file) not in by_file]
        no_row = f"{NO_ROW} {some(dict.fromkeys(name for own in layouts.values() for name in own))}"
        for path in (path for path in photos if os.path.abspath(path) not in by_file):
            if folder_splits.get(os.path.dirname(path), ("", ""))[1] == "unlabelled":
                found.append((FileItem(path), "", "unlabelled"))
            else:
                skipped.append(Skipped(canonical(path), no_row))

    read = {os.path.abspath(table.origin) for table in tables} | {clip_and_time(path)[0] for path in by_file}
    read |= {os.path.abspath(Path(t.origin).with_name(CLASS_LIST)) for t in tables if CLASS_LIST in t.kind}
    unused += [canonical(str(Path(path))) for path in documents + clips if os.path.abspath(path) not in read]
    whole = replace(
        ImageSet.of(folder or tables[0].origin, [own[0] for own in found], [own[1] for own in found], skipped),
        layout=some(f"{kind} ({some(dict.fromkeys(own), 3)}: {used})" for (kind, used), own in layouts.items()),
        unused=tuple(dict.fromkeys(unused)),
        unlabelled_expected=True,
        without_row=sum(skip.reason.startswith(NO_ROW) for skip in skipped),
    )
    if are_cells:
        whole = whole.as_cells(any(table.has_semicolons for table in tables))
    splits = divided(whole, [own[2] for own in found])
    return {split: as_frames(own) for split, own in splits.items()} if labelled else splits


def _image_names(table: Table, image: int, labels: Sequence[str]) -> list[str]:
    """Return each row's image. A clip beside a `time`, as `predict` writes them, is the frame at that time."""
    names, columns = list(table.texts(image)), columns_called(table.header, "time")
    times = table.texts(columns[0]) if columns else []
    for row, text in enumerate(times if any(times) else ()):
        if not names[row].lower().endswith(CLIP_SUFFIXES):
            continue
        seconds = math.nan
        with suppress(ValueError):
            seconds = float(text.replace(",", "."))
        if 0 <= seconds < 1e9:
            names[row] = frame_path(names[row], abs(seconds))
        elif text or labels[row]:
            raise RegraftError(
                f"The time on {table.place(row)} of {table.origin} is {quoted(text)}. Write the seconds from the start "
                "of the clip, such as 12.5. If the rows label whole clips, rename that column."
            )
        else:  # the row with the error of a cut clip
            names[row] = ""
    return names


def _splits_by_folder(root: Path, images: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return, for each folder of images that lies in a split's folder, the name of the latter and the split."""
    places = {folder: Path(folder).relative_to(root).parts for folder in set(map(os.path.dirname, images))}
    children = defaultdict(set)
    for parts in places.values():
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    splits = {parent: splits_among(names) for parent, names in children.items()}
    found = {}
    for folder, parts in places.items():
        for depth, name in enumerate(parts):
            if name in splits[parts[:depth]]:
                found[folder] = (name, splits[parts[:depth]][name])
                break
    return found


def _files_of(
    rows: Sequence[_Row], images: Sequence[str], folder: Path | None, folder_splits: dict[str, tuple[str, str]]
) -> list[str]:
    """Return the file that each row means. A row whose file is not there gets the path at which it is missing."""
    finder = FileFinder(folder or Path(), images)
    # A table's paths may start from its own folder, or from the one in which `predict` was run.
    bases = {origin: [Path(origin).parent, Path()] for origin in {row.table.origin for row in rows}}
    matches = [finder.find(row.written, bases[row.table.origin]) for row in rows]
    if rows and not any(match.files for match in matches):
        raise NoSuchImagesError(
            f"None of the images in {rows[0].table.origin}, such as {quoted(rows[0].written)}, is in "
            f"{folder or 'the current folder'}. Give the folder that holds them as the data, and the table as --labels."
        )
    taken = {path for match in matches if match.is_exact and len(match.files) == 1 for path in match.files}
    loosely_named: dict[str, _Row] = {}
    paths = []
    for row, match in zip(rows, matches, strict=True):
        files = match.files if match.is_exact else [path for path in match.files if path not in taken]
        if len(files) > 1:  # train/1.jpg and test/1.jpg are told apart by the row's split or the table's name
            split = row.split or split_in(Path(row.table.origin).stem)
            files = [f for f in files if folder_splits.get(os.path.dirname(f), ("", ""))[1] == split] or files
        if len(files) > 1:
            raise RegraftError(
                f"{quoted(row.written)} on {row.place} of {row.table.origin} could mean {some(files)}. "
                "Write its whole path, or name the folder that the table describes."
            )
        if files and not match.is_exact:
            first = loosely_named.setdefault(files[0], row)
            if first.written != row.written and first.label != row.label:
                raise RegraftError(
                    f"{quoted(first.written)} and {quoted(row.written)} in {row.table.origin} could both mean "
                    f"{files[0]}. Write each path as it is on this machine."
                )
        paths.append(files[0] if files else os.path.join(folder or "", row.written.replace("\\", "/")))
    return paths


def _merged(first: _Row, repeat: _Row, columns: Columns) -> _Row:
    """Return one row for two that name the same image, or stop if they disagree."""
    table, image = repeat.table.origin, quoted(repeat.written)
    place = first.place if first.table.origin == table else f"{first.place} of {first.table.origin}"
    for kind, one, other in (("split", first.split, repeat.split), ("group", first.group, repeat.group)):
        if one and other and one != other:
            raise RegraftError(
                f"{table} puts {image} in both the {one} and the {other} {kind}, on {place} and {repeat.place}. "
                "Keep one of them."
            )
    label, other = sorted((first.label, repeat.label), key=lambda cell: (not cell, cell == NO_TAGS))
    tags, more = tags_in(label), tags_in(other)
    if more and set(map(name_key, tags)) != set(map(name_key, more)):
        if not columns.several_labels:
            raise RegraftError(
                f"{table} labels {image} as {quoted(label)} on {place} and as {quoted(other)} on {repeat.place}. "
                "Keep one of them, or add --task multilabel if an image can have several labels."
            )
        label = tags_cell(tags + more)
    kept = replace(first if first.label else repeat, picked=first.picked or repeat.picked)
    return replace(kept, label=label, group=first.group or repeat.group, split=first.split or repeat.split)
