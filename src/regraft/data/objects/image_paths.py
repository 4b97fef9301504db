"""Finding the images that annotations name. Tools often write a path as their own server knew it."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted, some
from regraft.core.text import canonical
from regraft.data.folders import files_in, subfolders, walk
from regraft.data.image_set import Skipped
from regraft.data.images.reader import IMAGE_SUFFIXES
from regraft.data.tables.matching import FileFinder

UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}(-|__)")  # Label Studio puts it before the name of an uploaded file


def images_among(files: Iterable[str]) -> list[str]:
    """Return the files that are named as images are. Opening each would be slow where half are annotations."""
    return [file for file in files if os.path.splitext(file)[1].lower() in IMAGE_SUFFIXES]


def locate_images(names: Sequence[str], folder: Path, origin: Path) -> list[str]:
    """Return the path of each image that the file `origin` names. For a missing one, that is where it should be."""
    limits.IMAGES.check(len(names), origin)
    paths = {name: str(folder / name) for name in names}
    missing = [name for name, path in paths.items() if not os.path.isfile(path)]
    if missing:
        taken = set(paths.values())
        files = [file for file in images_among(walk(folder) if folder.is_dir() else ()) if file not in taken]
        # If other images are where the annotations say, a namesake in some other folder is another image.
        in_use = {os.path.dirname(paths[name]) for name in paths.keys() - missing}
        finder = FileFinder(folder, [file for file in files if not in_use or os.path.dirname(file) in in_use])
        bases = [] if in_use else [origin.parent, origin.absolute().parent.parent]
        matched: dict[str, str] = {}
        for name in missing:
            match = finder.find(name, ())
            found = match.files or finder.find(UPLOAD_PREFIX.sub("", name), ()).files
            found = found or [str(base / name) for base in bases if os.path.isfile(base / name)][:1]
            if len(found) > 1:
                raise RegraftError(
                    f"{quoted(name)} in {origin} could be any of {some(found)}. "
                    f"Name the folder that holds its images, followed by --labels {origin}."
                )
            if found and matched.setdefault(found[0], name) != name and not match.is_exact:
                raise RegraftError(
                    f"{quoted(matched[found[0]])} and {quoted(name)} in {origin} could both be {found[0]}. "
                    "Put the images in folders of those names."
                )
            paths[name] = found[0] if found else paths[name]
        if not (in_use or matched):
            raise RegraftError(
                f"The images that {origin} names, such as {quoted(names[0])}, are missing from {folder}. "
                f"Name the folder that holds them, followed by --labels {origin}."
            )
    return [paths[name] for name in names]


def uncovered(paths: Iterable[str], root: Path | None) -> list[Skipped]:
    """Return the images beside those that are used, and the folders under `root` that hold only other images.

    They may show objects, so they are no background.
    """
    used = {os.path.abspath(path) for path in paths}
    folders = {os.path.dirname(path) for path in used if os.path.isfile(path)}
    above = {str(parent) for folder in folders for parent in Path(folder).parents} | folders
    skipped = [
        Skipped(canonical(file), "the annotations do not list it")
        for folder in sorted(folders | {os.path.abspath(root)} if root else folders)
        for file in images_among(files_in(folder))
        if file not in used
    ]
    pending = subfolders(root) if root else []
    for folder in pending:
        if os.path.abspath(folder) in above:
            pending += subfolders(folder)
        elif any(images_among([file]) for file in walk(folder)):
            skipped.append(Skipped(canonical(str(folder)), "no annotations refer to it"))
    return skipped
