"""A study's charts, as SVG files: its table's figures beside the paper's, and its training curves."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path
from typing import Any, NamedTuple

from regraft.base.csv_output import save_table
from regraft.base.files import write_bytes
from regraft.base.text import printable
from regraft.report.figures import MIXED, svg_text
from regraft.report.study_table import FIGURES, Row, StudyTable

_STYLE: Any = {"svg.hashsalt": "regraft", "text.parse_math": False, "font.size": 9}
_ORDERED_COLUMNS = ("stage", "cut")  # their values are names, but have an order, so their points are joined
_PAPER = "_paper"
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

    size = (max(6, 4.6 * len(suffixes)), 0.4 + 2.6 * len(names) + 0.1 * len(series))
    with _svg_figure(path, table.title, size) as figure:
        panels = figure.subplots(len(names), len(suffixes), squeeze=False)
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
            axes.set(title=source, ylabel=FIGURES[name].title + (", %" if FIGURES[name].is_share else ""))
        _add_legend(figure, handles, list(series))


def write_curves(folder: Path, title: str, histories: Sequence[tuple[str, Sequence[Row]]]) -> None:
    """Write curves.csv and curves.svg from each named trial's row for each epoch. Without any, write nothing."""
    if not histories:
        return
    rows = [[trial, str(row["epoch"]), *map(row.get, _CURVES)] for trial, history in histories for row in history]
    save_table(folder / "curves.csv", ["trial", "epoch", *_CURVES], rows)

    with _svg_figure(folder / "curves.svg", title, (9.2, 5.6 + 0.1 * len(histories))) as figure:
        for axes, name in zip(figure.subplots(2, 2).flat, _CURVES, strict=True):
            factor = 100 if name.endswith("accuracy") else 1
            for (_, history), colour in zip(histories, cycle(MIXED)):
                scored = [row for row in history if name in row]
                axes.plot([row["epoch"] for row in scored], [factor * row[name] for row in scored], color=colour)
            axes.set(xlabel="epoch", ylabel=_CURVES[name])
            _lighten(axes)
        _add_legend(figure, axes.lines, [trial for trial, _ in histories])


@contextmanager
def _svg_figure(path: Path, title: str, inches: tuple[float, float]) -> Iterator[Any]:
    """Yield a matplotlib figure, and write it to `path` after the block."""
    import matplotlib.figure  # slow to import

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph"
        )  # the viewer's fonts draw the text, so ours need not have every glyph
        figure = matplotlib.figure.Figure(inches, layout="constrained")
        figure.suptitle(printable(title))
        yield figure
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
        figure.legend(lines, map(printable, names), loc="outside lower center", ncols=3, frameon=False)
