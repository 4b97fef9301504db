"""A study's charts, as SVG files: its table's figures beside the paper's, and its training curves."""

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
from regraft.report.figures import MIXED, svg_text
from regraft.research.studies.table import FIGURES, Row, StudyTable

_STYLE: Any = {"svg.hashsalt": "regraft", "text.parse_math": False, "font.size": 9}
_ORDERED_COLUMNS = ("stage", "cut")  # their values are names, but have an order, so their points are joined
_PAPER = "_paper"
_LEGEND_COLUMNS = 3
# In inches. matplotlib could work the margins out itself, but that takes it longer than the drawing does.
_PANEL_WIDTH = 3.9
_PANEL_HEIGHT = 2.0
_LEFT_MARGIN = 0.85
_TITLE_HEIGHT = 0.35
_X_AXIS_HEIGHT = 0.55
_LEGEND_ROW_HEIGHT = 0.2
_SLANTED_LETTER_HEIGHT = 0.04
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

    @property
    def labels(self) -> list[str]:
        return ["" if value is None else printable(str(value)) for value in self.values]

    @property
    def is_slanted(self) -> bool:
        return sum(map(len, self.labels)) > 45

    @property
    def height(self) -> float:
        """The inches that it needs below a panel."""
        return _X_AXIS_HEIGHT + (_SLANTED_LETTER_HEIGHT * max(map(len, self.labels)) if self.is_slanted else 0)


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

    with _svg_panels(path, table.title, (len(names), len(suffixes)), x_axis.height, len(series)) as panels:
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
            axes.set_title(source, y=1)  # a stated height saves matplotlib from measuring the whole panel
            axes.set_ylabel(FIGURES[name].title + (", %" if FIGURES[name].is_share else ""))
        _add_legend(axes.figure, handles, list(series))


def write_curves(folder: Path, title: str, histories: Sequence[tuple[str, Sequence[Row]]]) -> None:
    """Write curves.csv and curves.svg from each named trial's row for each epoch. Without any, write nothing."""
    if not histories:
        return
    rows = [[trial, str(row["epoch"]), *map(row.get, _CURVES)] for trial, history in histories for row in history]
    save_table(folder / "curves.csv", ["trial", "epoch", *_CURVES], rows)

    with _svg_panels(folder / "curves.svg", title, (2, 2), _X_AXIS_HEIGHT, len(histories)) as panels:
        for axes, name in zip(panels.flat, _CURVES, strict=True):
            factor = 100 if name.endswith("accuracy") else 1
            for (_, history), colour in zip(histories, cycle(MIXED)):
                scored = [row for row in history if name in row]
                axes.plot([row["epoch"] for row in scored], [factor * row[name] for row in scored], color=colour)
            axes.set(xlabel="epoch", ylabel=_CURVES[name])
            _lighten(axes)
        _add_legend(axes.figure, axes.lines, [trial for trial, _ in histories])


@contextmanager
def _svg_panels(path: Path, title: str, shape: tuple[int, int], x_axis_height: float, series: int) -> Iterator[Any]:
    """Yield a grid of matplotlib axes with room for a legend below. After the block, write the figure to `path`."""
    import matplotlib.figure  # slow to import

    rows, columns = shape
    legend_height = _LEGEND_ROW_HEIGHT * (math.ceil(series / _LEGEND_COLUMNS) + 0.5) if series > 1 else 0
    width = max(6, columns * (_LEFT_MARGIN + _PANEL_WIDTH))
    height = _TITLE_HEIGHT + rows * (_TITLE_HEIGHT + _PANEL_HEIGHT + x_axis_height) + legend_height
    margins = {
        "left": _LEFT_MARGIN / width,
        "right": 0.98,
        "top": 1 - 2 * _TITLE_HEIGHT / height,
        "bottom": (legend_height + x_axis_height) / height,
        "wspace": _LEFT_MARGIN / _PANEL_WIDTH,
        "hspace": (_TITLE_HEIGHT + x_axis_height) / _PANEL_HEIGHT,
    }
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph"
        )  # the viewer's fonts draw the text, so ours need not have every glyph
        figure = matplotlib.figure.Figure((width, height))
        figure.suptitle(printable(title), y=1 - 0.1 / height)
        yield figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins)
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
    labels = x_axis.labels
    slant = {"rotation": 30, "ha": "right"} if x_axis.is_slanted else {}
    axes.set_xticks(range(len(labels)), labels, **slant)
    axes.set(xlabel=printable(x_axis.column.replace("_", " ")), xlim=(-0.5, len(labels) - 0.5))


def _lighten(axes: Any) -> None:
    """Replace the frame by a faint grid."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def _add_legend(figure: Any, lines: Sequence[Any], names: Sequence[str]) -> None:
    if len(names) > 1:
        figure.legend(lines, map(printable, names), loc="lower center", ncols=_LEGEND_COLUMNS, frameon=False)
