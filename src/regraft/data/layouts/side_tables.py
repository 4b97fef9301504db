"""Label tables that lie among the data, and that the user has not named."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from regraft.core.errors import RegraftError, quoted, some
from regraft.core.text import canonical
from regraft.data.folders import files_in, named_splits, subfolders
from regraft.data.image_set import ImageSet, Skipped, Splits, with_leftovers
from regraft.data.layouts.class_folders import with_files_beside
from regraft.data.layouts.label_tables import NO_ROW, TABLE_FOLDERS, NoSuchImagesError, read_tables
from regraft.data.layouts.request import Request
from regraft.data.names import name_key
from regraft.data.split_names import is_fold, split_in
from regraft.data.tables.columns import ONE_HOT_TABLE, Table, UnclearColumnsError, image_column, is_prediction_table
from regraft.data.tables.labelling import RegionsOnlyError, read_labelling
from regraft.data.tables.table_files import CLASS_LIST, is_table_file, read_table_file

# Roboflow's and Hugging Face's names. Such a table labels its folder, whatever folders that holds.
STANDARD_TABLES = (ONE_HOT_TABLE, "metadata.csv", "metadata.jsonl", "metadata.parquet")
_ONLY_TABLES = {".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods", ".jsonl"}  # .txt, .json and .xml may be anything
_MOST_TABLES = 20  # more files than this describe one image each


def read_standard_table(request: Request) -> Splits | None:
    """Return the images as a table with a standard name labels them: one for the folder, or one in each subfolder."""
    root = request.path
    table = _standard_table(root)
    if table:
        try:
            return read_tables(read_table_file(table, request.columns), root, request.columns)
        except UnclearColumnsError:  # it may hold captions, beside class folders
            return None
    folders = subfolders(root)
    if len(folders) < 2 or not all(map(_standard_table, folders)) or named_splits(root):
        return None
    if any(is_fold(folder.name) for folder in folders):
        return None
    parts = defaultdict(list)
    for folder in folders:
        inside = read_standard_table(replace(request, path=folder))
        if inside is None:
            return None
        for split, images in inside.items():
            parts[split].append(images)
    return with_files_beside({split: ImageSet.joined(own, root) for split, own in parts.items()}, files_in(root), ())


def with_side_tables(request: Request, by_folders: Splits) -> Splits:
    """Return the splits as the tables beside the images give them, where the folders alone give no classes.

    Where the folders do, a table must agree with them, and may add the splits. One that cannot be read is reported.
    """
    root = request.path
    tables, faults = _side_tables(request)
    if not tables and not faults:
        return by_folders
    first = by_folders.get("train") or next(iter(by_folders.values()))
    has_classes = len(first.classes) > 1 and not first.unclear
    try:
        by_tables = read_tables(_as_splits(root, tables), root, request.columns) if tables else {}
    except NoSuchImagesError as error:
        faults |= {path: error for path in tables if path.suffix.lower() in _ONLY_TABLES}
        by_tables = {}
    except RegraftError as error:
        faults |= dict.fromkeys(tables, error)
        by_tables = {}

    has_labels = any(images.classes for images in by_tables.values())
    if has_labels and (not has_classes or request.columns.label is not None):
        return _with_rowless_images(by_tables, by_folders)
    if by_tables and has_classes:
        return _reconciled(root, list(tables), by_tables, by_folders)
    if faults and not first.classes:
        unclear = str(next(iter(faults.values())))
        return {
            split: images if images.classes else replace(images, unclear=unclear)
            for split, images in by_folders.items()
        }
    reason = "a table that is not used; if it holds the labels, name it with --labels"
    unused = [Skipped(canonical(str(path)), reason) for path in faults]
    return with_leftovers(_without_mention(by_folders, list(faults)), unused)


def _standard_table(folder: Path) -> Path | None:
    return next((folder / name for name in STANDARD_TABLES if (folder / name).is_file()), None)


def _side_tables(request: Request) -> tuple[dict[Path, list[Table]], dict[Path, RegraftError]]:
    """Return the files that read as label tables, and the error of each other file that was meant to be a table."""
    root, columns = request.path, request.columns
    tables, faults = {}, {}
    for folder in (root, *(each for each in subfolders(root) if each.name.casefold() in TABLE_FOLDERS)):
        paths = [Path(file) for file in files_in(folder) if is_table_file(file)]
        if len(paths) > _MOST_TABLES:
            paths = [path for path in paths if path.suffix.lower() in _ONLY_TABLES][:_MOST_TABLES]
        for path in paths:
            name = path.name.casefold()
            if name == CLASS_LIST or "submission" in name or "readme" in name or split_in(path.stem) == "unlabelled":
                continue
            image = None
            try:
                read = read_table_file(path, columns)
                image = image_column(read[0], columns)
                if len(read[0].header) == 1 or is_prediction_table(read[0].header):  # neither has true labels
                    continue
                read_labelling(read[0], image, columns)
            except RegraftError as error:
                has_labels = image is not None and not isinstance(error, UnclearColumnsError)
                if path.suffix.lower() in _ONLY_TABLES or has_labels or isinstance(error, RegionsOnlyError):
                    faults[path] = error
                continue
            tables[path] = read
    # A competition's test.csv has the columns of train.csv, less the label.
    with_named_label = {path: read for path, read in tables.items() if columns.label_candidates(read[0].header)}
    if any(split_in(path.stem) == "train" for path in with_named_label):
        return with_named_label, {path: error for path, error in faults.items() if not split_in(path.stem)}
    return tables, faults


def _as_splits(root: Path, files: dict[Path, list[Table]]) -> list[Table]:
    """Return the tables, each with the split that its file's name states, or stop if they are not one for each."""
    splits = {path: split_in(path.stem) for path in files}
    if len(files) == 1:
        only = next(iter(files))
        split = splits[only] if splits[only] != "train" and splits[only] != split_in(root.name) else None
        return [replace(table, split=table.split or split or "") for table in files[only]]
    if None in splits.values() or len(set(splits.values())) < len(splits):
        raise RegraftError(
            f"{root} holds the tables {some(path.name for path in files)}, and it is unclear which has the labels. "
            f"Name one, as in --labels {next(iter(files))}."
        )
    return [replace(table, split=splits[path] or "") for path, tables in files.items() for table in tables]


def _with_rowless_images(by_tables: Splits, by_folders: Splits) -> Splits:
    """Return the splits with the images that have no row as unlabelled ones, so that pretraining still sees them."""
    listed = {item.name for images in by_tables.values() for item in images.items}
    splits = {
        split: replace(images, skipped=tuple(skip for skip in images.skipped if not skip.reason.startswith(NO_ROW)))
        for split, images in by_tables.items()
    }
    for split, images in by_folders.items():
        items = [item for item in images.items if item.name not in listed]
        if items:
            loose = ImageSet.of(images.origin, items, [None] * len(items))
            splits[split] = ImageSet.joined([splits[split], loose], images.origin) if split in splits else loose
    return splits


def _reconciled(root: Path, paths: Sequence[Path], by_tables: Splits, by_folders: Splits) -> Splits:
    """Return the splits of data that has both class folders and tables."""
    in_folders, in_tables = _labels_by_file(by_folders), _labels_by_file(by_tables)
    labelled = {file: (own, label) for file, label in in_tables.items() if label and (own := in_folders.get(file))}
    pairs = {(name_key(own), name_key(label)): file for file, (own, label) in labelled.items()}
    folder_classes, table_classes = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    moved = [file for (own, label), file in pairs.items() if own != label]
    is_renaming = len(pairs) == len(folder_classes) == len(table_classes)
    if not is_renaming or any(name_key(labelled[file][1]) in folder_classes for file in moved):
        own, label = labelled[moved[0]]
        unclear = (
            f"{paths[0]} sorts the images otherwise than their folders do: {moved[0]} lies in {quoted(own)}, and is "
            f"labelled {quoted(label)}. To use the table, add --labels {paths[0]}. "
            f"To use the folders as the classes, move the table out of {root}."
        )
        return {split: replace(images, unclear=unclear) for split, images in by_folders.items()}
    if len(by_tables) <= len(by_folders):
        return with_leftovers(_without_mention(by_folders, paths), unused=[canonical(str(path)) for path in paths])
    layout = f"class folders, with the splits of {some(path.name for path in paths)}"
    splits = {}
    for split, images in by_tables.items():
        named = ImageSet.of(root, images.items, [in_folders.get(item.name) for item in images.items])
        splits[split] = replace(images, labels=named.labels, classes=named.classes, cells=frozenset(), layout=layout)
    return splits


def _labels_by_file(splits: Splits) -> dict[str, str | None]:
    return {
        item.name: label
        for images in splits.values()
        for item, label in zip(images.items, images.class_names(), strict=True)
    }


def _without_mention(splits: Splits, paths: Sequence[Path]) -> Splits:
    """Return the splits without what the readers of folders noted about these files."""
    names = {canonical(str(path)) for path in paths}
    return {
        split: replace(
            images,
            skipped=tuple(skip for skip in images.skipped if str(Path(skip.file)) not in names),
            unused=tuple(name for name in images.unused if name not in names),
        )
        for split, images in splits.items()
    }
