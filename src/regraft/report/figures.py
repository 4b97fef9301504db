"""Charts as SVG that takes the page's text colour, and images as data addresses.

Users' names never enter a chart. They go in its legend, which the page sets as HTML.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from PIL import Image

from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, read_all
from regraft.data.store import PixelStore

# Each shows on white and on near-black.
COLD = ("#3b82d6", "#16a394", "#8b6fe0", "#56a63c", "#6f8fa8")
WARM = ("#e8762c", "#dc4458", "#c9a100", "#dd5fb4", "#a9714b")
MIXED = tuple(colour for pair in zip(COLD, WARM, strict=True) for colour in pair)
_INK = "#010203"  # a stand-in for the page's colour
_MOST_POINTS = 200
_MOST_DOTS = 1000
_THUMBNAIL = 160


class Figure(NamedTuple):
    title: str
    svg: Markup
    legend: Sequence[tuple[str, str]]  # name and colour
    reading: str = ""


class Picture(NamedTuple):
    address: str
    caption: Sequence[str]


class Line(NamedTuple):
    name: str
    x: Sequence[Any]
    y: Sequence[float]
    intervals: Sequence[tuple[float, float]] | None = None
    colour: str | None = None


def line_chart(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    reading: str = "",
    percent: bool = False,
    span: tuple[float, float] | None = None,
) -> Figure:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    axes, legend = _axes(), []
    for line, colour in zip(lines, cycle(MIXED)):
        colour = line.colour or colour
        kept = np.unique(np.linspace(0, len(line.x) - 1, _MOST_POINTS).round().astype(int))
        x, y = np.array(line.x)[kept], np.array(line.y)[kept]
        axes.plot(x, y, color=colour, marker="o" if len(x) <= 30 else "", markersize=4, clip_on=False)
        if line.intervals:
            low, high = np.array(line.intervals)[kept].T
            axes.vlines(x, low, high, color=colour, alpha=0.35, linewidth=5)
        legend += [(line.name, colour)] if line.name else []
    if not isinstance(lines[0].x[0], str):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if percent:
        low, high = span or axes.get_ylim()
        axes.set_ylim(max(0, low), min(1, high))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(x_label, color=_INK)
    axes.grid(axis="y", color=_INK, alpha=0.12)
    return Figure(title, _svg(axes), legend, reading)


def scatter_chart(title: str, groups: Sequence[tuple[str, np.ndarray]], colours: Sequence[str], reading: str) -> Figure:
    axes = _axes()
    for (_, points), colour in zip(groups, colours, strict=False):
        axes.plot(*points.T, "o", color=colour, markersize=4, markeredgewidth=0, alpha=0.85)
    axes.set_axis_off()
    return Figure(
        title, _svg(axes), [(name, colour) for (name, _), colour in zip(groups, colours, strict=False)], reading
    )


def prediction_chart(truth: np.ndarray, values: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> Figure:
    """Return predicted against true values, each with its interval."""
    axes, kept = _axes(), slice(None, None, len(truth) // _MOST_DOTS + 1)
    truth, values, lows, highs = truth[kept], values[kept], lows[kept], highs[kept]
    ends = [min(truth.min(), values.min()), max(truth.max(), values.max())]
    axes.plot(ends, ends, color=_INK, alpha=0.4, linewidth=1)
    is_inside, kinds = (lows <= truth) & (truth <= highs), [("inside its interval", COLD[0]), ("outside", WARM[0])]
    for rows, (_, colour) in zip((is_inside, ~is_inside), kinds, strict=True):
        axes.vlines(truth[rows], lows[rows], highs[rows], color=colour, alpha=0.15, linewidth=1.5)
        axes.plot(truth[rows], values[rows], "o", color=colour, markersize=3.5, markeredgewidth=0)
    axes.set_xlabel("true value", color=_INK)
    axes.set_ylabel("predicted", color=_INK)
    return Figure("", _svg(axes), kinds)


def score_chart(title: str, scores: np.ndarray, is_defect: np.ndarray, threshold: float) -> Figure:
    """Return the scores of normal images and of defects as two bands of dots."""
    axes, legend = _axes(), []
    for level, (name, colour) in enumerate([("normal", COLD[0]), ("defect", WARM[0])]):
        own = np.sort(scores[is_defect == level])[::-1]
        own = own[:: len(own) // _MOST_DOTS + 1]
        heights = level + np.random.default_rng(0).uniform(-0.3, 0.3, len(own))
        axes.plot(own, heights, "o", color=colour, markersize=4, markeredgewidth=0, alpha=0.8)
        legend += [(name, colour)] if len(own) else []
    axes.axvline(threshold, color=_INK, linewidth=1)
    axes.set_yticks([])
    axes.set_xlabel("score", color=_INK)
    return Figure(title, _svg(axes), legend)


def trade_chart(title: str, scores: np.ndarray, is_defect: np.ndarray, threshold: float) -> Figure:
    """Return the ROC curve, with a dot at the threshold."""
    from matplotlib.ticker import PercentFormatter
    from sklearn.metrics import roc_curve

    axes, is_flagged = _axes(), scores > threshold
    axes.plot(*roc_curve(is_defect, scores)[:2], color=COLD[0])
    axes.plot(is_flagged[~is_defect].mean(), is_flagged[is_defect].mean(), "o", color=WARM[0], markersize=8)
    for axis, name in ((axes.xaxis, "false alarms"), (axes.yaxis, "defects caught")):
        axis.set_major_formatter(PercentFormatter(1))
        axis.set_label_text(name, color=_INK)
    axes.grid(color=_INK, alpha=0.12)
    return Figure(title, _svg(axes), [])


def picture(pixels: np.ndarray, *caption: str, aspect: float = 1.0, side: int = 192) -> Picture:
    """Return a stored square as a JPEG inside the page, stretched back to the image's true shape."""
    side, encoded = min(max(pixels.shape), side), io.BytesIO()
    size = max(1, round(side * min(1, aspect))), max(1, round(side * min(1, 1 / aspect)))
    Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS).save(encoded, "JPEG", quality=85)
    return Picture(f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}", caption)


def thumbnail(store: PixelStore, row: int, title: str) -> Picture:
    name = Path(store.images.items[row].name).name
    return picture(store.take(np.array([row]))[0], title, name, aspect=float(store.aspects[row]), side=_THUMBNAIL)


def originals(images: ImageSet, captions: Mapping[int, Sequence[str]], scale: DepthScale) -> list[Picture]:
    """Return a picture of each row in `captions`, read again from its file, with the file's name as the last line."""
    items = [images.items[row] for row in captions]
    return [
        picture(image.pixels, *caption, Path(item.name).name, aspect=image.size[0] / image.size[1])
        for item, caption, image in zip(items, captions.values(), read_all(items, _THUMBNAIL, scale), strict=True)
        if isinstance(image, Decoded)
    ]


def _axes() -> Any:
    import matplotlib.figure  # slow to import, and many runs write no report

    axes = matplotlib.figure.Figure((4.6, 2.8), layout="constrained").subplots()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_INK)
    axes.tick_params(colors=_INK, left=False)
    return axes


def svg_text(figure: Any, transparent: bool = False) -> str:
    """Return a matplotlib figure as an SVG file without metadata, in which text stays text."""
    import matplotlib

    text = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", transparent=transparent, metadata=no_metadata)
    return text.getvalue()


def _svg(axes: Any) -> Markup:
    svg = svg_text(axes.figure, transparent=True)
    return Markup(svg[svg.index("<svg") :].replace(_INK, "currentColor"))
