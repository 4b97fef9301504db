"""Reading a study: a TOML file of settings, named options, and grids over them. This needs no torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any

from regraft.base import limits
from regraft.base.errors import RegraftError, look_up, unknown
from regraft.base.files import PathLike
from regraft.base.recipes import read_toml
from regraft.base.settings import Settings, within
from regraft.studies.trial import Label, Plan, Trial

FORMAT = 1
SCALES = ("smoke", "small", "paper")
_SHIPPED = Path(__file__).parent / "configs"
_WHOLE = ("grid", "published")  # a later one replaces an earlier one; all else is merged name by name
_NOT_INHERITED = ("title", "reproduces", "published")
_PLAN_NAMES = {each.name for each in fields(Plan)}
_LONGEST_CHAIN = 16


@dataclass(frozen=True, kw_only=True)
class Layout(Settings):
    title: str = ""
    reproduces: str = ""
    report: tuple[str, ...] = ("accuracy",)
    along: str = ""  # the column on the figure's x axis; the last one if empty
    averaged: str = ""  # a column that also gets a row for its mean
    most_options: int = within(0, 0)  # of each axis; 0 keeps all


@dataclass(frozen=True)
class Study:
    name: str
    scale: str
    layout: Layout
    trials: list[Trial]
    published: list[dict[str, Label]]


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}


def read_study(name: PathLike, scale: str) -> Study:
    look_up("scale", scale, dict.fromkeys(SCALES))
    path = _located(name, Path(), shipped_studies())
    content = _merged(path, scale)
    try:
        grids, published = content.pop("grid", {}), _published(content.pop("published", None))
        layout = Layout.from_layers({each.name: content.pop(each.name, None) for each in fields(Layout)})
        options = {key[1]: content.pop(key) for key in list(content) if isinstance(key, tuple)}
        trials = [
            trial
            for grid in (grids if isinstance(grids, list) else [grids])
            for trial in _trials(grid, content, options, layout.most_options)
        ]
        if not trials:
            raise RegraftError("The grid is empty. List some values in it.")
    except RegraftError as error:
        raise RegraftError(f"{path}: {error}") from None
    return Study(path.stem, scale, layout, trials, published)


def _located(name: PathLike, beside: Path, known: Mapping[str, Path]) -> Path:
    path = known.get(str(name), beside / Path(name).expanduser())
    if not path.suffix and not path.is_file():
        raise unknown("study", name, known)
    return path


def _merged(path: Path, scale: str, depth: int = 0) -> dict[Any, Any]:
    """What it extends, then its own settings, then those of the scale."""
    content, inherited = read_toml(path, FORMAT), {}
    if (parent := content.pop("extends", None)) is not None:
        if depth == _LONGEST_CHAIN:
            raise RegraftError(f"{path} extends itself, by way of other studies. Remove an `extends`.")
        known = shipped_studies() | {each.stem: each for each in _SHIPPED.glob("setups/*.toml")}
        inherited = _merged(_located(str(parent), path.parent, known), scale, depth + 1)
    scales = {name: content.pop(name, {}) for name in SCALES}
    merged = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
    for layer in (content, _table(scales[scale], f"{path}: {scale}")):
        merged |= {name: layer.pop(name) for name in _WHOLE if name in layer}
        for option, settings in _table(layer.pop("options", {}), f"{path}: options").items():
            own = _dotted(_table(settings, f"{path}: the option {option}"))
            merged |= {("options", option): merged.get(("options", option), {}) | own}
        merged |= _dotted(layer)
    return merged


def _table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RegraftError(f"{what} is {value!r}. Make it a table, under a heading in square brackets.")
    return value


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        name = prefix + name.replace("-", "_")
        flat |= _dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _trials(grid: Any, settings: Mapping[str, Any], options: Mapping[str, Any], most: int) -> Iterator[Trial]:
    """An axis is a setting with its values, or a column with the names of options. Settings win over options."""
    axes = _dotted(_table(grid, "The grid"))
    for name, values in axes.items():
        if not isinstance(values, list) or not all(isinstance(value, Label) for value in values):
            raise RegraftError(f"In the grid, {name} is {values!r}. Make it a list of names or numbers.")
    limits.TRIALS.check(math.prod(map(len, axes.values())), "The grid")
    for values in product(*(each[: most or None] for each in axes.values())):
        cell, chosen = dict(zip(axes, values, strict=True)), dict(settings)
        direct = {name: value for name, value in cell.items() if "." in name or name in _PLAN_NAMES}
        for name in cell:
            chosen |= {} if name in direct else look_up("option", str(cell[name]), options)
        labels = {name.rpartition(".")[2]: value for name, value in cell.items()}
        if len(labels) < len(cell):
            raise RegraftError(f"Two of the axes {', '.join(cell)} end in one name. Make one a list of options.")
        yield Trial.of(labels, chosen | direct)


def _published(table: Any) -> list[dict[str, Label]]:
    """The first row names the columns. An empty cell says nothing."""
    if table is None:
        return []
    lines: list[Any] = table if isinstance(table, list) and table else [None]
    header, *rows = lines
    if not all(
        isinstance(row, list) and len(row) == len(header) and all(isinstance(cell, Label) for cell in row)
        for row in lines
    ):
        raise RegraftError("`published` must be a list of rows of one length, the first with the columns' names.")
    return [{str(name): cell for name, cell in zip(header, row, strict=True) if cell != ""} for row in rows]
