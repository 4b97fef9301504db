"""The ways in which data may lie on disk. Each layout is a reader that returns the splits, or None for other data.

Every reader follows three rules. It accounts for each folder, file and column: as used, skipped or unused. It says
what it understood, in `ImageSet.layout`. And where it stops, it names a cure that works.
"""

from dataclasses import replace
from pathlib import Path

from regraft.core.errors import some
from regraft.core.text import counted
from regraft.data.image_set import ImageSet, Splits
from regraft.data.layouts import class_folders, label_tables, parquet, side_tables, split_folders
from regraft.data.layouts.request import Layout, Request
from regraft.data.mask_files import MASK_FILE, MASK_FOLDER
from regraft.data.split_names import IMAGE_FOLDERS
from regraft.data.tables.columns import Columns

_KINDS_OF_DEFECT = "image_anno.csv"  # in VisA's layout it adds detail to the folders, and is no rival to them
# The first layout that recognises the data reads it.
_SELF_DESCRIBING: tuple[Layout, ...] = (
    parquet.read_shards,
    label_tables.read_table_alone,
    class_folders.read_one_image,
    side_tables.read_standard_table,
)
_FOLDERS: tuple[Layout, ...] = (
    split_folders.read_splits,
    split_folders.read_splits_inside_classes,
    class_folders.read_wrapper,
)


def read_path(path: Path, columns: Columns) -> Splits:
    """Return the splits of the data in a file or folder, whatever its layout."""
    return _unless_segmentation(_read(Request(path=path, columns=columns, read=_read)), path)


def read_unlabelled(path: Path, clips_too: bool = False) -> Splits | None:
    """Return the images in a folder, a table or Parquet files, without reading any labels. None for any other file."""
    request = Request(path=path, columns=Columns(), read=_read)
    listed = parquet.read_shards(request, labelled=False) or label_tables.read_table_alone(request, labelled=False)
    if listed or not path.is_dir():
        return listed
    items, skipped = class_folders.items_under(path, clips_too=clips_too)
    skipped = [skip for skip in skipped if Path(skip.file).name not in side_tables.STANDARD_TABLES]
    return {"train": ImageSet.of(path, items, [None] * len(items), skipped)}


def _read(request: Request) -> Splits:
    splits = _first_match(_SELF_DESCRIBING, request)
    if splits:
        return splits
    by_folders = _first_match(_FOLDERS, request) or class_folders.read_classes(request)
    if (
        (request.path / _KINDS_OF_DEFECT).is_file()
        and request.columns.label is None
        and any(own.classes for own in by_folders.values())
    ):
        return by_folders
    return side_tables.with_side_tables(request, by_folders)


def has_only_masks(path: Path) -> bool:
    """Return whether the images in a folder have masks, and no other labels."""
    return bool(_masks_as_only_labels(_read(Request(path=path, columns=Columns(), read=_read))))


def _masks_as_only_labels(splits: Splits) -> list[str]:
    """Return the files and folders of masks, unless the images also have classes."""
    masks = [
        skip.file for images in splits.values() for skip in images.skipped if skip.reason in (MASK_FOLDER, MASK_FILE)
    ]
    if not masks:
        return []
    classes = {name for images in splits.values() for name in images.classes}
    files = [Path(item.name) for images in splits.values() for item in images.items]
    # A lone wrapper is no class, nor is a folder for each image.
    are_no_classes = len(classes) in (1, len(files)) and all(
        file.parent.name.casefold() in IMAGE_FOLDERS for file in files
    )
    return [] if classes and not are_no_classes else masks


def _unless_segmentation(splits: Splits, path: Path) -> Splits:
    """Return the splits, marked as unusable for learning if masks are their only labels."""
    if not (masks := _masks_as_only_labels(splits)):
        return splits
    unclear = (
        f"{path} holds {counted(sum(map(len, splits.values())), 'image')} with masks ({some(masks, 3)}), and without "
        "other labels. To learn the masks, fit with --task segmentation. For any other task, sort the images into a "
        "folder for each class, such as good and defect."
    )
    return {split: replace(images, unclear=images.unclear or unclear) for split, images in splits.items()}


def _first_match(layouts: tuple[Layout, ...], request: Request) -> Splits | None:
    return next(filter(None, (layout(request) for layout in layouts)), None)
