"""A study's charts: its table's figures beside the paper's, its training curves, and its pictures of features."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.csv_output import save_table
from regraft.core.files import write_bytes
from regraft.core.text import printable
from regraft.report.figures import MIXED, Picture, svg_text
from regraft.report.page import Section, write_page
from regraft.research.diagnosis.page import map_chart
from regraft.research.diagnosis.profile import FeatureMap
from regraft.research.studies.table import FIGURES, Row, StudyTable

_STYLE: Any = {"svg.hashsalt": "regraft", "text.parse_math": False, "font.size": 9}
_ORDERED_COLUMNS = ("stage", "cut")  # their values are names, but have an order, so their points are joined
_PAPER = "_paper"
_LEGEND_COLUMNS = 3
_PANEL_INCHES = (4.8, 2.9)
_LEGEND_ROW_INCHES = 0.2
_CURVES = {
    "training_accuracy": "Training top-1, %",
    "held_out_accuracy": "Held-out top-1, %",
    "training_loss": "Training loss",
    "held_out_loss": "Held-out loss",
}


class _XAxis(NamedTuple):
    column: str
    values: list[Any]  # in the order in which they are drawn, evenly spaced

    @property
    def is_ordered(self) -> bool:
        return self.column in _ORDERED_COLUMNS or not any(isinstance(value, str) for value in self.values)


def write_figure(path: Path, table: StudyTable, along: str) -> None:
    """Write a row of panels for each reported figure, with ours on the left and the paper's on the right."""
    column = along if along in table.columns else next(reversed(table.columns), "runs")
    x_axis = _XAxis(column, list(dict.fromkeys(row[column] for row in table.rows)))
    names = [name for name in table.figures if name not in ("epoch", "parameters")] or list(table.figures)
    suffixes = {"regraft": "", "the paper": _PAPER} if any(map(table.has_published, names)) else {"regraft": ""}
    series = defaultdict(list)
    for row in table.rows:
        labels = [str(row[name]) for name in table.columns if name != column and row[name] is not None]
        series[", ".join(labels)].append(row)

    with _svg_panels(path, table.title, (len(names), len(suffixes)), len(series)) as panels:
        for axes, (name, source) in zip(panels.flat, product(names, suffixes), strict=True):
            if suffixes[source] == _PAPER and not table.has_published(name):
                axes.set_axis_off()
                continue
            handles = [
                _draw_series(axes, rows, name, suffixes[source], x_axis, marker, colour)
                for rows, (marker, colour) in zip(series.values(), cycle(product("osD^", MIXED)))
            ]
            _label_x_axis(axes, x_axis)
            _lighten(axes)
            axes.set_title(source)
            axes.set_ylabel(FIGURES[name].title + (", %" if FIGURES[name].is_share else ""))
        _add_legend(axes.figure, handles, list(series))


def write_curves(folder: Path, title: str, histories: Sequence[tuple[str, Sequence[Row]]]) -> None:
    """Write curves.csv and curves.svg from each named trial's row for each epoch. Without any, write nothing."""
    if not histories:
        return
    rows = [[trial, str(row["epoch"]), *map(row.get, _CURVES)] for trial, history in histories for row in history]
    save_table(folder / "curves.csv", ["trial", "epoch", *_CURVES], rows)

    with _svg_panels(folder / "curves.svg", title, (2, 2), len(histories)) as panels:
        for axes, name in zip(panels.flat, _CURVES, strict=True):
            factor = 100 if name.endswith("accuracy") else 1
            for (_, history), colour in zip(histories, cycle(MIXED)):
                scored = [row for row in history if name in row]
                axes.plot([row["epoch"] for row in scored], [factor * row[name] for row in scored], color=colour)
            axes.set(xlabel="epoch", ylabel=_CURVES[name])
            _lighten(axes)
        _add_legend(axes.figure, axes.lines, [trial for trial, _ in histories])


def write_pictures(path: Path, title: str, results: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """Write a page for the trials, given by name, whose results hold pictures. Without any, write nothing."""
    sections = []
    for trial, result in results:
        maps = [map_chart(trial, FeatureMap.from_json(stored)) for stored in result.get("maps", ())]
        channels = [Picture(address, [caption]) for caption, address in result.get("channels", ())]
        if maps or channels:
            sections.append(Section(trial, "", maps, pictures=channels))
    if sections:
        write_page(path, "regraft study", title, sections, [])


@contextmanager
def _svg_panels(path: Path, title: str, shape: tuple[int, int], series: int) -> Iterator[Any]:
    """Yield a grid of matplotlib axes with room for a legend below. After the block, write the figure to `path`."""
    import matplotlib.figure  # slow to import

    rows, columns = shape
    width = max(6, columns * _PANEL_INCHES[0])
    height = rows * _PANEL_INCHES[1] + _LEGEND_ROW_INCHES * (2 + math.ceil(series / _LEGEND_COLUMNS))
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw the text
        figure = matplotlib.figure.Figure((width, height), layout="constrained")
        figure.suptitle(printable(title))
        yield figure.subplots(rows, columns, squeeze=False)
        write_bytes(path, svg_text(figure).encode())


def _draw_series(axes: Any, rows: list[Row], name: str, suffix: str, x_axis: _XAxis, marker: str, colour: str) -> Any:
    """Draw one figure of some rows, ours with its standard deviation, and return the line for the legend."""
    rows = [row for row in rows if row[name + suffix] is not None]
    factor = 100 if FIGURES[name].is_share else 1
    x = [x_axis.values.index(row[x_axis.column]) for row in rows]
    y = [factor * row[name + suffix] for row in rows]
    if suffix != _PAPER:
        deviations = [factor * (row[f"{name}_sd"] or 0) for row in rows]
        axes.errorbar(x, y, deviations, fmt="none", ecolor=colour, elinewidth=4, alpha=0.35)
    (line,) = axes.plot(x, y, marker=marker, linestyle="-" if x_axis.is_ordered else "", color=colour, markersize=5)
    return line


def _label_x_axis(axes: Any, x_axis: _XAxis) -> None:
    labels = ["" if value is None else printable(str(value)) for value in x_axis.values]
    slant = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 45 else {}
    axes.set_xticks(range(len(labels)), labels, **slant)
    axes.set(xlabel=printable(x_axis.column.replace("_", " ")), xlim=(-0.5, len(labels) - 0.5))


def _lighten(axes: Any) -> None:
    """Replace the frame by a faint grid."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def _add_legend(figure: Any, lines: Sequence[Any], names: Sequence[str]) -> None:
    if len(names) > 1:
        figure.legend(lines, map(printable, names), loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False)
