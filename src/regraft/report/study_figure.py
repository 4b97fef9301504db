"""A study's figure: a row of panels for each reported figure, ours on the left and the paper's on the right."""

import io
import warnings
from collections import defaultdict
from itertools import cycle, product
from pathlib import Path
from typing import Any

from regraft.base.files import write_bytes
from regraft.base.text import printable
from regraft.report.figures import MIXED
from regraft.report.study_table import FIGURES, Row, StudyTable

_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "regraft", "text.parse_math": False, "font.size": 9}
_ORDERED = ("stage", "cut")  # columns of names whose points are joined all the same


def write_figure(path: Path, table: StudyTable, along: str) -> None:
    import matplotlib.figure  # slow to import

    along = along if along in table.columns else next(reversed(table.columns), "runs")
    names = [name for name in table.figures if name not in ("epoch", "parameters")] or list(table.figures)
    sides = {"regraft": "", "the paper": "_paper"} if any(map(table.has_published, names)) else {"regraft": ""}
    series = defaultdict(list)
    for row in table.rows:
        series[", ".join(str(row[name]) for name in table.columns if name != along and row[name] is not None)].append(
            row
        )
    places = list(dict.fromkeys(row[along] for row in table.rows))
    is_joined = along in _ORDERED or not any(isinstance(place, str) for place in places)

    text = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts set the text
        height = 0.4 + 2.6 * len(names) + 0.1 * len(series)
        figure = matplotlib.figure.Figure((max(6, 4.6 * len(sides)), height), layout="constrained")
        panels = figure.subplots(len(names), len(sides), squeeze=False)
        for axes, (name, (side, suffix)) in zip(panels.flat, product(names, sides.items()), strict=True):
            if suffix and not table.has_published(name):
                axes.set_axis_off()
                continue
            handles = [
                _draw(axes, rows, name, suffix, along, places, is_joined, style)
                for rows, style in zip(series.values(), cycle(product("osD^", MIXED)))
            ]
            _frame(axes, places, along)
            axes.set(title=side, ylabel=FIGURES[name].title + ", %" * FIGURES[name].is_share)
        if len(series) > 1:
            figure.legend(handles, map(printable, series), loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(printable(table.title))
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    write_bytes(path, text.getvalue())


def _draw(
    axes: Any, rows: list[Row], name: str, suffix: str, along: str, places: list[Any], is_joined: bool, style: Any
) -> Any:
    rows, factor = [row for row in rows if row[name + suffix] is not None], 100 if FIGURES[name].is_share else 1
    x, y = [places.index(row[along]) for row in rows], [factor * row[name + suffix] for row in rows]
    marker, colour = style
    if not suffix:
        spreads = [factor * (row[f"{name}_sd"] or 0) for row in rows]
        axes.errorbar(x, y, spreads, fmt="none", ecolor=colour, elinewidth=4, alpha=0.35)
    return axes.plot(x, y, marker + "-" * is_joined, color=colour, markersize=5)[0]


def _frame(axes: Any, places: list[Any], along: str) -> None:
    labels = ["" if place is None else printable(str(place)) for place in places]
    slant = {"rotation": 30, "ha": "right"} if sum(map(len, labels)) > 45 else {}
    axes.set_xticks(range(len(places)), labels, **slant)
    axes.set(xlabel=printable(along.replace("_", " ")), xlim=(-0.5, len(places) - 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
