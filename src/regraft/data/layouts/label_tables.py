"""A table that names image files, and gives each its label."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.core.errors import RegraftError, some
from regraft.core.text import canonical
from regraft.data.folders import files_in, walk
from regraft.data.image_set import ImageSet, Skipped, Splits, divided
from regraft.data.images.items import FileItem
from regraft.data.images.reader import is_image
from regraft.data.layouts.request import Request
from regraft.data.mask_files import without_masks
from regraft.data.split_names import split_in, splits_among
from regraft.data.tables.columns import Columns, Labelling, Table, image_column, read_labelling, without_labels
from regraft.data.tables.label_cells import listed_tags, tags_cell, tags_in
from regraft.data.tables.matching import FileFinder
from regraft.data.tables.table_files import CLASS_LIST, is_table_file, read_table_file

NO_ROW = "has no row in"
TABLE_FOLDERS = ("annotations", "labels", "meta", "splits")  # tables in these describe the folder above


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


def read_tables(tables: Sequence[Table], folder: Path | None, columns: Columns, labelled: bool = True) -> Splits:
    """Return the images that the tables name, by split. Without a `folder`, the paths must lead to the files."""
    images: list[str] = []
    documents: list[str] = []
    for path in walk(folder) if folder else ():
        (images if is_image(path) else documents).append(path)
    finder = FileFinder(folder or Path(), images)
    folder_splits = _splits_by_folder(folder or Path(), images)

    rows, skipped = [], []
    layouts = defaultdict(list)
    unused: list[str] = []
    for table in tables:
        image = image_column(table, columns)
        labelling = read_labelling(table, image, columns) if labelled else without_labels(table)
        layouts[table.kind, labelling.columns_used].append(_short_name(table))
        unused += labelling.unused
        for row in _rows(table, image, labelling):
            if row.written.strip("./\\"):
                rows.append(row)
            else:
                skipped.append(Skipped(f"{row.place} of {_short_name(table)}", "names no image"))

    by_file: dict[str, tuple[str, _Row]] = {}
    for path, row in zip(_files_of(rows, finder, folder, folder_splits), rows, strict=True):
        key = os.path.abspath(path)
        by_file[key] = (path, _merged(by_file[key][1], row, columns) if key in by_file else row)

    # In the folder's order, so that sorting the table changes nothing.
    order = {path: position for position, path in enumerate(images)}
    found = list(by_file.values())
    if folder:
        found.sort(key=lambda pair: (order.get(pair[0], len(order)), pair[0]))
    paths, labels, groups, splits = [], [], [], []
    for path, row in found:
        folder_name, folder_split = folder_splits.get(os.path.dirname(path), ("", ""))
        is_class_folder = folder_name.casefold() == row.label.casefold()
        paths.append(path)
        labels.append(row.label)
        groups.append(row.group)
        splits.append(row.split or (not is_class_folder and folder_split) or "train")

    rowless = [path for path in images if os.path.abspath(path) not in by_file]
    if rowless and folder:
        photos, masks = without_masks(folder, images)
        skipped += [mask for mask in masks if os.path.abspath(mask.file) not in by_file]
        unlisted_photos = set(photos) - _named_by_other_splits(tables, finder, columns)
        rowless = [path for path in rowless if path in unlisted_photos]
    for path in rowless:
        if folder_splits.get(os.path.dirname(path), ("", ""))[1] == "unlabelled":
            paths.append(path)
            labels.append("")
            groups.append("")
            splits.append("unlabelled")
        else:
            skipped.append(Skipped(canonical(path), f"{NO_ROW} {some(dict.fromkeys(map(_short_name, tables)))}"))

    read = {os.path.abspath(table.origin) for table in tables}
    read |= {os.path.abspath(Path(t.origin).with_name(CLASS_LIST)) for t in tables if CLASS_LIST in t.kind}
    unused += [canonical(str(Path(path))) for path in documents if os.path.abspath(path) not in read]
    if any(map(listed_tags, set(labels))):
        labels = [label and tags_cell(tags_in(label)) for label in labels]
    items = [FileItem(path, group) for path, group in zip(paths, groups, strict=True)]
    whole = replace(
        ImageSet.of(folder or tables[0].origin, items, labels, skipped),
        layout=some(f"{kind} ({some(dict.fromkeys(names), 3)}: {used})" for (kind, used), names in layouts.items()),
        unused=tuple(dict.fromkeys(unused)),
        unlabelled_expected=True,
        without_row=sum(skip.reason.startswith(NO_ROW) for skip in skipped),
    )
    return divided(whole, splits)


def _rows(table: Table, image: int, labelling: Labelling) -> Iterator[_Row]:
    for number, written in enumerate(table.texts(image)):
        row = _Row(
            table=table,
            number=number,
            written=written.strip(),
            label=labelling.labels[number],
            group=labelling.groups[number],
            split=labelling.splits[number] or table.split,
        )
        if "\n" in row.written + row.label:
            raise RegraftError(
                f"A cell that ends on {row.place} of {table.origin} spans several lines. "
                "Close its quote, or remove the line break."
            )
        yield row


def _short_name(table: Table) -> str:
    return os.path.basename(table.origin)


def _bases(table_file: str) -> list[Path]:
    """Return the folders from which a table's paths may start: its own, and the one in which `predict` was run."""
    return [Path(table_file).parent, Path()]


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
    rows: Sequence[_Row], finder: FileFinder, folder: Path | None, folder_splits: dict[str, tuple[str, str]]
) -> list[str]:
    """Return the file that each row means. A row whose file is not there gets the path at which it is missing."""
    bases = {origin: _bases(origin) for origin in {row.table.origin for row in rows}}
    matches = [finder.find(row.written, bases[row.table.origin]) for row in rows]
    if rows and not any(match.files for match in matches):
        raise NoSuchImagesError(
            f"None of the images in {rows[0].table.origin}, such as '{rows[0].written}', is in "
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
                f"'{row.written}' on {row.place} of {row.table.origin} could mean {some(files)}. "
                "Write its whole path, or name the folder that the table describes."
            )
        if files and not match.is_exact:
            first = loosely_named.setdefault(files[0], row)
            if first.written != row.written and first.label != row.label:
                raise RegraftError(
                    f"'{first.written}' and '{row.written}' in {row.table.origin} could both mean {files[0]}. "
                    "Write each path as it is on this machine."
                )
        paths.append(files[0] if files else os.path.join(folder or "", row.written.replace("\\", "/")))
    return paths


def _merged(first: _Row, repeat: _Row, columns: Columns) -> _Row:
    """Return one row for two that name the same image, or stop if they disagree."""
    table, places = repeat.table.origin, f"{first.place} and {repeat.place}"
    if first.table.origin != table:
        places = f"{first.place} of {first.table.origin} and {repeat.place}"
    if first.split and repeat.split and first.split != repeat.split:
        raise RegraftError(
            f"{table} puts '{repeat.written}' in both the {first.split} and the {repeat.split} split, on {places}. "
            "Keep one of them."
        )
    if first.group and repeat.group and first.group != repeat.group:
        raise RegraftError(f"{table} puts '{repeat.written}' in two groups, on {places}. Keep one of them.")
    label = first.label or repeat.label
    if first.label and repeat.label and first.label != repeat.label:
        if not columns.several_labels:
            raise RegraftError(
                f"{table} labels '{repeat.written}' as '{first.label}' on {first.place} and as '{repeat.label}' on "
                f"{repeat.place}. Keep one of them, or add --task multilabel if an image can have several labels."
            )
        label = tags_cell(tags_in(first.label) + tags_in(repeat.label))
    kept = first if first.label else repeat
    return replace(kept, label=label, group=first.group or repeat.group, split=first.split or repeat.split)


def _named_by_other_splits(tables: Sequence[Table], finder: FileFinder, columns: Columns) -> set[str]:
    """Return the images that `test.csv` lists beside a `train.csv`. They are not missing from the latter."""
    own = Path(tables[0].origin)
    named: set[str] = set()
    if len(tables) > 1 or not own.is_file() or not split_in(own.stem):
        return named
    for other in map(Path, files_in(own.parent)):
        if other.suffix == own.suffix and split_in(other.stem) not in (None, split_in(own.stem)):
            with suppress(RegraftError):
                for table in read_table_file(other, columns):
                    for written in table.texts(image_column(table, columns)):
                        named.update(finder.find(written, ()).files)
    return named
