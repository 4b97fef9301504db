"""Finding the file that each row of a label table means."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from regraft.base.errors import RegraftError, some
from regraft.base.text import canonical
from regraft.data.folders import entries, walk
from regraft.data.image_set import ImageSet, Skipped
from regraft.data.items import FileItem
from regraft.data.reader import is_image
from regraft.data.tables import Columns, Row, read_rows


def read_table(table: Path, folder: Path, columns: Columns) -> ImageSet:
    """The images under `folder`, or beside the table, that the table names."""
    rows = read_rows(table, columns)
    files = [path for path in walk(folder) if is_image(path)]
    under_folder = _Index(folder, files)

    @cache
    def beside_table(directory: Path) -> _Index:
        listed = [entry.path for entry in entries(directory)] if os.path.isdir(directory) else []
        return _Index(directory, [path for path in listed if os.path.isfile(path) and is_image(path)])

    labelled: dict[str, tuple[str, Row]] = {}
    skipped = []
    for row in rows:
        written = Path(row.image.replace("\\", "/"))
        if not written.name:
            skipped.append(Skipped(f"line {row.line} of {table.name}", "names no image"))
            continue
        found = under_folder.find(written) or beside_table(table.parent / written.parent).find(Path(written.name))
        if len(found) > 1:
            raise RegraftError(
                f"'{row.image}' on line {row.line} of {table} could mean {some(found)}. Write its whole path."
            )
        path = found[0] if found else str(folder / written)
        _, first = labelled.get(os.path.abspath(path), (path, row))
        if first.label and row.label and first.label != row.label:
            raise RegraftError(
                f"{table} labels '{row.image}' as '{first.label}' on line {first.line} and as '{row.label}' on line "
                f"{row.line}. Keep one of them."
            )
        if first.group != row.group and first.label and row.label:
            raise RegraftError(
                f"{table} puts '{row.image}' in two groups, on lines {first.line} and {row.line}. Keep one of them."
            )
        labelled[os.path.abspath(path)] = path, first if first.label else row
    skipped += [
        Skipped(canonical(f), f"has no row in {table.name}") for f in files if os.path.abspath(f) not in labelled
    ]
    # In the folder's order, so that sorting the table changes nothing.
    place = {path: i for i, path in enumerate(files)}
    ordered = sorted(labelled.values(), key=lambda pair: (place.get(pair[0], len(place)), pair[0]))
    items = [FileItem(path, row.group) for path, row in ordered]
    return ImageSet.of(folder, items, [row.label for _, row in ordered], skipped)


class _Index:
    """Files by their last name, with and without its extension."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self.by_name: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for path in files:
            relative = canonical(os.path.relpath(path, root).replace(os.sep, "/"))
            for form in {relative, os.path.splitext(relative)[0]}:
                self.by_name[form.rpartition("/")[2].casefold()].append((form, path))
        self.root_name = canonical(os.path.basename(os.path.abspath(root)))

    def find(self, written: Path) -> list[str]:
        """The closest kind of match: the path itself, its end, or a longer path that leads through the root."""
        name = canonical(written.as_posix())
        candidates = self.by_name.get(name.rpartition("/")[2].casefold(), [])
        for fold in (str, str.casefold):  # Windows and macOS find files in any case
            wanted = fold(f"/{name}")
            forms = [(fold(f"/{form}"), path) for form, path in candidates]
            found = (
                [path for form, path in forms if form == wanted]
                or [path for form, path in forms if form.endswith(wanted)]
                or [path for form, path in forms if wanted.endswith(fold(f"/{self.root_name}") + form)]
            )
            if found:
                return found
        return []
