"""Opening annotated objects, whatever their format."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError, some
from regraft.data.folders import child_folders, holds_images, names_in
from regraft.data.memory import is_data_frame
from regraft.data.objects.annotations import SceneSet
from regraft.data.objects.box_tables import box_columns, read_box_tables
from regraft.data.objects.file_per_image import FilePerImage
from regraft.data.objects.file_per_split import SplitFile, coco_files, named_file, read_files, table_files
from regraft.data.objects.image_paths import images_among, uncovered
from regraft.data.objects.scenes import class_spellings, scene_set
from regraft.data.objects.stated import StatedSplits, with_skipped
from regraft.data.objects.yolo import YAML_SUFFIXES
from regraft.data.split_names import split_in
from regraft.data.tables.arrow_tables import frame_table
from regraft.data.tables.columns import ANY_COLUMNS, Columns

Parser = Callable[[Columns], StatedSplits]

_MOST_WRAPPERS = 4


def holds_objects(data: Any, labels: Any = None) -> bool:
    """Return whether the data has annotated objects. It reads no image."""
    return _find(data, labels) is not None


def open_objects(data: Any, labels: Any = None, columns: Columns = ANY_COLUMNS) -> dict[str, SceneSet]:
    """Return the images of each split with their objects, train first, or nothing if the data is of another kind."""
    splits = _stated(data, labels, columns)
    spellings = class_spellings(splits) if splits else {}
    return {name: scene_set(split, spellings) for name, split in splits.items()}


def open_objects_with_ids(data: Any) -> SceneSet | None:
    """Return the data if it is one split whose format gives ids, which a file of results must then repeat.

    Predicting needs no labels, so a fault in the label files of a folder does not stop it.
    """
    try:
        splits = _stated(data, None, ANY_COLUMNS)
    except RegraftError:
        if (root := _path(data)) and root.is_dir() and not coco_files(root):
            return None
        raise
    first = next(iter(splits.values())) if len(splits) == 1 else None
    return scene_set(first, class_spellings(splits)) if first and first.category_ids else None


def _stated(data: Any, labels: Any, columns: Columns) -> StatedSplits:
    parse = _find(data, labels)
    if parse is None:
        return {}
    found = parse(columns)
    splits: StatedSplits = {name: found[name] for name in ("train", "validation", "test") if name in found}
    if not splits:
        raise RegraftError(f"All the annotations of {data} are of unlabelled images. Put some in the split train.")
    root = _path(data)
    root = root.parent if root and root.suffix.lower() in YAML_SUFFIXES else root
    paths = (image.path for split in splits.values() for image in split.images)
    named = {skip.file for split in splits.values() for skip in split.skipped}
    others = uncovered(paths, root if root and root.is_dir() else None)
    return with_skipped(splits, [skip for skip in others if skip.file not in named])


def _path(value: Any) -> Path | None:
    path = Path(value).expanduser() if isinstance(value, str | os.PathLike) and os.fspath(value) else None
    return path if path and os.path.exists(path) else None


def _find(data: Any, labels: Any) -> Parser | None:
    root, named = _path(data), _path(labels)
    frame = data if labels is None else labels if root else None
    if is_data_frame(frame):
        table = frame_table(frame)
        return partial(read_box_tables, [table], root or Path()) if box_columns(table) else None
    if root is None or (labels is not None and named is None):
        return None
    file = named or root
    if file.is_dir():
        return (
            _in_folder(root, root)
            if named is None
            else _each_split(coco_files(named)) or _each_image(root, None, named)
        )
    if file.suffix.lower() not in YAML_SUFFIXES:
        return _each_split(named_file(file, root if named else None))
    is_whole = named is None or root.resolve() == named.parent.resolve()
    return _each_image(file.parent, file) if is_whole else _each_image(root, file)


def _each_split(files: dict[str, SplitFile]) -> Parser | None:
    return partial(read_files, files) if files else None


def _each_image(root: Path, settings_file: Path | None, labels: Path | None = None) -> Parser:
    return lambda _: FilePerImage(root, settings_file, labels).read()


def _in_folder(root: Path, top: Path, wrappers: int = 0) -> Parser | None:
    """Return the parser of the annotations in a folder under `top`. A lone folder in it is looked through."""
    parse = _each_split(coco_files(root))
    parse = parse or (_each_image(root, None) if FilePerImage(root).has_objects() else _each_split(table_files(root)))
    folders = child_folders(root)
    if parse or wrappers == _MOST_WRAPPERS or not folders:
        return parse
    inner = filter(holds_images, [own for own in folders if split_in(own.name) == "train"][:1] or folders)
    first = next(inner, None)
    if first is None or images_among(names_in(root))[1:]:  # one image may be a cover
        return None
    parse = _in_folder(first, top, wrappers + 1)
    others = list(inner) if parse else []
    if parse and others and all(_in_folder(own, top, _MOST_WRAPPERS) for own in others):
        raise RegraftError(
            f"Each of {some(own.name for own in (first, *others))} in {root} holds annotated objects. Name one, such "
            f"as {first}. If a file lies beside each image, add --labels {top} to read them all, or add "
            "--task classification to use the folders as classes."
        )
    return None if others else parse
