"""The file beside some masks that names their numbers or colours."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted
from regraft.core.files import read_text
from regraft.data.folders import names_in
from regraft.data.masks.codes import code_of
from regraft.data.names import one_spelling
from regraft.data.tables.label_cells import label_text

LEGEND_FILES = ("labelmap.txt", "label_colors.txt", "class_dict.csv", "_classes.csv", "classes.txt", "class_names.txt")
_BYTE = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"
_RGB = rf"(?P<colour>{_BYTE}[,\s]+{_BYTE}[,\s]+{_BYTE})"
_LINES = (  # a file's form is the first that fits all its lines
    rf"(?P<name>.+?)\s*[:,\s]\s*{_RGB}(?::.*)?",
    rf"{_RGB}[:,\s]+(?P<name>.+)",
    r"(?P<number>\d{1,7})[:,\s]+(?P<name>.+)",
    r"(?P<name>.+?)\s*[:,\t]\s*(?P<number>\d{1,7})",
    r"(?P<name>.+)",
)
_LINE_WITHOUT_A_NUMBER = "__ignore__"  # LabelMe lists it first, before class 0


class Legend(NamedTuple):
    origin: str
    by_number: dict[int, str]
    by_colour: dict[int, str]  # by the colour's code


def legend_in(folders: Iterable[Path]) -> Legend | None:
    """Return the legend in the first of the folders that has one."""
    for folder in folders:
        names = {name.casefold(): name for name in names_in(folder)}
        if files := [folder / names[name] for name in LEGEND_FILES if name in names]:
            return legend_of(read_text(files[0], limits.RECIPE_BYTES, "text"), files[0])
    return None


def legend_of(text: str, path: Path) -> Legend | None:
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ") and line != _LINE_WITHOUT_A_NUMBER]
    if path.suffix.lower() == ".csv" and lines and not re.search(r"\d", lines[0]):
        del lines[0]  # the header
    if not lines:
        return None
    form = next(form for form in _LINES if all(re.fullmatch(form, line) for line in lines))
    if form == _LINES[-1] and (odd := next((line for line in lines if re.fullmatch(_LINES[0], line)), None)):
        raise RegraftError(f"Some lines of {path} give a colour, as {quoted(odd)} does, and some do not. Give all one.")
    entries = [match.groupdict() for line in lines if (match := re.fullmatch(form, line))]
    names = [label_text(entry["name"]) for entry in entries]
    limits.CLASS_NAME.check(max(map(len, names)), f"In {path}, a class name")
    spellings = one_spelling(dict.fromkeys(names, 1), path)
    legend = Legend(str(path), {}, {})
    for place, (entry, name) in enumerate(zip(entries, map(spellings.__getitem__, names), strict=True)):
        keys = [(legend.by_number, int(entry.get("number", place)))]
        if "colour" in entry:
            keys.append((legend.by_colour, int(code_of(np.array(re.findall(r"\d+", entry["colour"]), int)))))
        for table, key in keys:
            if table.setdefault(key, name) != name:
                raise RegraftError(f"{path} gives {quoted(table[key])} and {quoted(name)} one value. Change one.")
    return legend
