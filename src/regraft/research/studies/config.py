"""Reading a study: a TOML file of settings, named options, and grids over them. This module needs no torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any

from regraft.core import limits
from regraft.core.declaring import Settings, within
from regraft.core.errors import RegraftError, look_up, some, unknown
from regraft.core.files import PathLike
from regraft.core.recipes import read_toml
from regraft.research.studies.trial_settings import Label, Plan, TrialSettings

FORMAT = 1
SCALES = ("smoke", "small", "medium", "paper")
_SHIPPED = Path(__file__).parent / "configs"
_REPLACED_WHOLE = ("grid", "sweep", "published")  # all other tables are merged name by name
_NOT_INHERITED = ("title", "reproduces", "published")
_PLAN_NAMES = {each.name for each in fields(Plan)}
_MOST_ANCESTORS = 16


@dataclass(frozen=True, kw_only=True)
class Layout(Settings):
    """The settings that shape a study's table and figure."""

    title: str = ""
    reproduces: str = ""
    report: tuple[str, ...] = ("accuracy",)
    along: str = ""  # the column on the figure's x axis; by default the last one
    averaged: str = ""  # a column that also gets a row for its mean
    not_averaged: tuple[str, ...] = ()  # values of that column that the mean leaves out
    most_options: int = within(0, 0)  # how many values of each axis to keep; 0 keeps all


@dataclass(frozen=True, kw_only=True)
class Study:
    name: str
    scale: str
    layout: Layout
    trials: list[TrialSettings]
    published: list[dict[str, Label]]  # the paper's rows


@dataclass
class _Content:
    """A study's file, merged with those that it extends. Nested names are joined by dots."""

    settings: dict[str, Any]
    options: dict[str, dict[str, Any]]


def shipped_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}


def scales_of(path: Path) -> list[str]:
    """Return the scales that a study runs at. Only some of the shipped ones are designed for `medium`."""
    has_medium = path.parent != _SHIPPED or "medium" in read_toml(path, FORMAT)
    return [scale for scale in SCALES if scale != "medium" or has_medium]


def read_study(name: PathLike, scale: str) -> Study:
    """Return a shipped study, or the one in a file, with all of its settings checked."""
    look_up("scale", scale, dict.fromkeys(SCALES))
    path = _locate(name, Path(), shipped_studies())
    if scale not in scales_of(path):
        having = [name for name, each in shipped_studies().items() if scale in scales_of(each)]
        raise RegraftError(f"{path.stem} has no {scale} scale. Choose another --scale, or one of {', '.join(having)}.")
    content = _read_merged(path, scale)
    settings = content.settings
    try:
        grids = settings.pop("grid", {})
        published = _published_rows(settings.pop("published", None))
        layout = Layout.from_layers({each.name: settings.pop(each.name, None) for each in fields(Layout)})
        sweep = [point for point in _points(settings.pop("sweep", {}), "sweep", layout.most_options) if point]
        trials = [
            _trial_at(point, content, sweep)
            for grid in (grids if isinstance(grids, list) else [grids])
            for point in _points(grid, "grid", layout.most_options)
        ]
        if not trials:
            raise RegraftError("The grid is empty. List some values in it.")
    except RegraftError as error:
        raise RegraftError(f"{path}: {error}") from None
    return Study(name=path.stem, scale=scale, layout=layout, trials=trials, published=published)


def _locate(name: PathLike, folder: Path, known: Mapping[str, Path]) -> Path:
    path = known.get(str(name), folder / Path(name).expanduser())
    if not path.suffix and not path.is_file():
        raise unknown("study", name, known)
    return path


def _read_merged(path: Path, scale: str, depth: int = 0) -> _Content:
    """Return the study that the file extends, overridden by the file's own settings and then by its scale's."""
    own = read_toml(path, FORMAT)
    merged = _Content({}, {})
    parent = own.pop("extends", None)
    if parent is not None:
        if depth == _MOST_ANCESTORS:
            raise RegraftError(f"{path} extends itself, by way of other studies. Remove an `extends`.")
        known = shipped_studies() | {each.stem: each for each in _SHIPPED.glob("setups/*.toml")}
        merged = _read_merged(_locate(str(parent), path.parent, known), scale, depth + 1)
        for name in _NOT_INHERITED:
            merged.settings.pop(name, None)
    by_scale = {name: own.pop(name, {}) for name in SCALES}
    for layer in (own, _as_table(by_scale[scale], f"{path}: {scale}")):
        merged.settings |= {name: layer.pop(name) for name in _REPLACED_WHOLE if name in layer}
        for option, settings in _as_table(layer.pop("options", {}), f"{path}: options").items():
            merged.options.setdefault(option, {}).update(_dotted(_as_table(settings, f"{path}: the option {option}")))
        merged.settings |= _dotted(layer)
    return merged


def _as_table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RegraftError(f"{what} is {value!r}. Make it a table, under a heading in square brackets.")
    return value


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested tables as one, with names such as `pretrain.epochs`."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        name = prefix + name.replace("-", "_")
        flat |= _dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _points(table: Any, what: str, most_options: int) -> Iterator[dict[str, Label]]:
    """Yield every combination of the values that a grid or a sweep lists."""
    axes = _dotted(_as_table(table, f"The {what}"))
    for name, values in axes.items():
        if not isinstance(values, list) or not all(isinstance(value, Label) for value in values):
            raise RegraftError(f"In the {what}, {name} is {values!r}. Make it a list of names or numbers.")
    limits.TRIALS.check(math.prod(map(len, axes.values())), f"The {what}")
    for values in product(*(each[: most_options or None] for each in axes.values())):
        yield dict(zip(axes, values, strict=True))


def _trial_at(point: dict[str, Label], content: _Content, sweep: list[dict[str, Label]]) -> TrialSettings:
    """Return the settings at one point of a grid.

    An axis is either a setting with its values, or a column with the names of options. Settings win over options.
    """
    if sweep and point.keys() & sweep[0].keys():
        raise RegraftError(f"The grid and the sweep both list {some(point.keys() & sweep[0].keys())}. Remove one.")
    labels = {name.rpartition(".")[2]: value for name, value in point.items()}
    if len(labels) < len(point):
        raise RegraftError(f"Two of the axes {', '.join(point)} end in one name. Make one a list of options.")
    from_options: dict[str, Any] = {}
    from_axes: dict[str, Any] = {}
    for name, value in point.items():
        if "." in name or name in _PLAN_NAMES:
            from_axes[name] = value
        else:
            from_options |= look_up("option", str(value), content.options)
    return TrialSettings.of(labels, content.settings | from_options | from_axes, sweep)


def _published_rows(table: Any) -> list[dict[str, Label]]:
    """Return the rows by column, without their empty cells. The table's first row names the columns."""
    if table is None:
        return []
    is_list_of_rows = isinstance(table, list) and table and all(isinstance(row, list) for row in table)
    if not is_list_of_rows or not all(
        len(row) == len(table[0]) and all(isinstance(cell, Label) for cell in row) for row in table
    ):
        raise RegraftError("`published` must be a list of rows of one length, the first with the columns' names.")
    header, *rows = table
    return [{str(name): cell for name, cell in zip(header, row, strict=True) if cell != ""} for row in rows]
