"""Finding the files that a COCO file names. Annotation tools often write a path as their own server knew it."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from regraft.core.errors import RegraftError, some
from regraft.core.text import canonical
from regraft.data.folders import entries, walk
from regraft.data.image_set import Skipped
from regraft.data.images.reader import IMAGE_SUFFIXES
from regraft.data.objects.coco_layout import CocoFile

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio puts it before the name of an uploaded file


def locate_images(file: CocoFile, names: Sequence[str]) -> list[str]:
    """Return the path of each named image. For one that is missing, that is where it should be."""
    paths = [str(file.images / name) for name in names]
    missing = [row for row, path in enumerate(paths) if not os.path.isfile(path)]
    if not missing:
        return paths
    taken = set(paths)
    by_name = defaultdict(list)
    for path in walk(file.images) if file.images.is_dir() else ():
        if path not in taken:
            by_name[canonical(os.path.basename(path))].append(path)
    # If other images are where the file says, a namesake in some other folder is another image.
    is_strict = len(missing) < len(names)
    matched: dict[str, str] = {}
    for row in missing:
        candidates = _best_matches(names[row], by_name, file.images, is_strict)
        if len(candidates) > 1:
            raise RegraftError(
                f"'{names[row]}' in {file.path} could be any of {some(candidates)}. "
                f"Name the folder that holds its images, followed by --labels {file.path}."
            )
        for path in candidates:
            if matched.setdefault(path, names[row]) != names[row]:
                raise RegraftError(
                    f"'{matched[path]}' and '{names[row]}' in {file.path} could both be {path}. "
                    "Put the images in folders of those names."
                )
            paths[row] = path
    if is_strict or matched:
        return paths
    for base in (file.path.parent, file.path.absolute().parent.parent):
        if any(os.path.isfile(base / name) for name in names):
            return [str(base / name) for name in names]
    raise RegraftError(
        f"The images that {file.path} names, such as '{names[0]}', are missing from {file.images}. "
        f"Name the folder that holds them, followed by --labels {file.path}."
    )


def unlisted_images(paths: Sequence[str]) -> list[Skipped]:
    """Return the images that lie beside the listed ones. They may hold objects, so they are not background."""
    listed = {os.path.normpath(path) for path in paths}
    folders = sorted({os.path.dirname(path) or "." for path in listed if os.path.isfile(path)})
    return [
        Skipped(canonical(entry.path), "the annotations do not list it")
        for folder in folders
        for entry in entries(folder)
        if os.path.splitext(entry.name)[1].lower() in IMAGE_SUFFIXES and os.path.normpath(entry.path) not in listed
    ]


def _best_matches(name: str, by_name: dict[str, list[str]], root: Path, is_strict: bool) -> list[str]:
    """Return the files of the same name whose folders agree most with the stated ones."""
    address = unquote(re.sub(r"^.*\?d=", "", name).partition("?")[0])
    for spelling in (name, address):
        *folders, last = canonical(spelling).split("/")
        candidates = by_name.get(last) or by_name.get(_UPLOAD_PREFIX.sub("", last))
        if candidates:
            break
    agreement = {}
    for path in candidates or ():
        own = [canonical(part) for part in Path(path).relative_to(root).parts[:-1]]
        shared = max(count for count in range(len(own) + 1) if not count or own[-count:] == folders[-count:])
        if shared == len(own) or not is_strict:
            agreement[path] = shared
    return [path for path, shared in agreement.items() if shared == max(agreement.values())]
