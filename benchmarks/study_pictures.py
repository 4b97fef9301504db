"""The pictures of docs/reproduction.md: curves from the tables in results/studies/, and maps from a run's work."""

import base64
import csv
import io
from collections import defaultdict
from pathlib import Path

import numpy as np
from common import RESULTS, arguments
from matplotlib.figure import Figure
from PIL import Image

from regraft.report.figures import COLD, MIXED, WARM
from regraft.research.studies.config import read_study
from regraft.research.studies.data_sets import DataSets
from regraft.research.studies.table import FIGURES
from regraft.research.studies.tabulation import finished_results
from regraft.research.studies.trials import trials_of

DOCS = Path(__file__).parent.parent / "docs"
PROJECTORS = {"none": "no projector", "linear": "linear projector", "mlp": "MLP projector"}
COLOURS = {"none": WARM[0], "linear": WARM[0], "mlp": COLD[0]}


def table(name: str, **labels: str) -> list[dict[str, str]]:
    """The rows of a recorded table that have those labels."""
    with (RESULTS / "studies" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if labels.items() <= row.items()]


def results(name: str, data: Path) -> list[tuple[dict, dict]]:
    """The labels and the stored result of each of a study's trials."""
    data_sets = DataSets(data, None, Path("studies/work"), validate=False)
    trials = [trial for each in read_study(name, "small").trials for trial in trials_of(each, data_sets, None)]
    return [(trial.settings.labels, result) for trial, result in finished_results(trials)]


def panels(rows: int, columns: int, height: float = 3.0, **sharing: bool) -> tuple[Figure, np.ndarray]:
    figure = Figure((11, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, **sharing)


def curve(axes, rows: list[dict[str, str]], x: str, y: str, **style: str) -> None:
    """Draw one figure of some rows, with its standard deviation as a band."""
    factor = 100 if FIGURES[y].is_share else 1
    places = [float(row[x]) if row[x][0].isdigit() and x != "share" else row[x] for row in rows]
    means, spreads = (factor * np.array([float(row[key] or 0) for row in rows]) for key in (y, f"{y}_sd"))
    (line,) = axes.plot(places, means, marker="o", markersize=3, **style)
    axes.fill_between(places, means - spreads, means + spreads, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def stages() -> Figure:
    figure, row = panels(1, 3, sharey=True)
    for axes, method, plain in zip(row, ("SL", "BYOL", "MoCo"), ("none", "none", "linear"), strict=True):
        for projector in (plain, "mlp"):
            rows = table("objectives", method=method, projector=projector)
            curve(axes, rows, "stage", "accuracy", label=PROJECTORS[projector], color=COLOURS[projector])
        curve(axes, table("objectives", method="untrained"), "stage", "accuracy", label="untrained", color="grey")
        axes.set_title(method)
        axes.legend(frameon=False, fontsize=8)
    row[0].set_ylabel("Top-1 on the unseen classes, %")
    return figure


def epochs() -> Figure:
    titles = {
        "accuracy": "Top-1 on the unseen classes, %",
        "discriminative_ratio": "φ of the unseen classes",
        "seen_discriminative_ratio": "φ of the seen classes",
        "mixtureness": "Mixtureness",
        "seen_redundancy": "Redundancy on the seen classes",
    }
    arms = {"SL": ("SL", "none", WARM[0]), "SL-MLP": ("SL", "mlp", COLD[0]), "BYOL": ("BYOL", "mlp", COLD[1])}
    figure, grid = panels(2, 3, 2.6)
    *charts, spare = grid.flat
    for axes, (name, title) in zip(charts, titles.items(), strict=True):
        for label, (method, projector, colour) in arms.items():
            curve(axes, table("epochs", method=method, projector=projector), "epoch", name, label=label, color=colour)
        axes.set(title=title, xlabel="epoch")
    spare.set_axis_off()
    spare.legend(*charts[0].get_legend_handles_labels(), loc="center", frameon=False)
    return figure


def hybrids() -> Figure:
    figure, (cuts, patches, shares) = panels(1, 3, 3.2)
    curve(cuts, table("frozen-stages"), "cut", "accuracy", label="the usual length", color=WARM[0])
    curve(cuts, table("hybrids-longer", head="ResNet"), "cut", "accuracy", label="three times as long", color=COLD[0])
    cuts.set(title="A ResNet above frozen BYOL stages", xlabel="the last frozen stage", ylabel="Top-1, %")
    for cut, colour in zip(("layer1", "layer2", "layer3", "layer4"), MIXED, strict=False):
        curve(patches, table("stage-by-patch", cut=cut), "patch", "accuracy", label=cut, color=colour)
    curve(patches, table("patch-size"), "patch", "accuracy", label="pixels", color="grey")
    patches.set_xscale("log", base=2)
    patches.xaxis.set_major_formatter("{x:g}")
    patches.set(title="A ViT by its input", xlabel="patch size")
    for cut, colour in (("pixels", "grey"), ("layer2", MIXED[1]), ("layer4", MIXED[3])):
        curve(shares, table("data-shares", cut=cut)[::-1], "share", "accuracy", label=cut, color=colour)
    shares.set(title="BYOL on the labelled images alone", xlabel="share of the 1,000 images")
    for axes in (cuts, patches, shares):
        axes.legend(frameon=False, fontsize=8)
    return figure


def head_augmentation() -> Figure:
    histories = defaultdict(list)
    for row in table("head-augmentation-curves"):
        histories[row["trial"].removeprefix("augment ")].append(row)
    figure, row = panels(1, 4, 2.8)
    names = ("training_accuracy", "held_out_accuracy", "training_loss", "held_out_loss")
    for axes, name in zip(row, names, strict=True):
        factor = 100 if name.endswith("accuracy") else 1
        for (preset, history), colour in zip(histories.items(), MIXED, strict=False):
            points = [(int(each["epoch"]), factor * float(each[name])) for each in history]
            axes.plot(*zip(*points, strict=True), color=colour, label=preset, linewidth=1)
        axes.set(title=name.replace("held_", "held-").replace("_", " ").capitalize(), xlabel="epoch")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def maps(data: Path) -> Figure:
    finished = [(labels, result) for labels, result in results("maps", data) if labels["snapshot"] == 10]
    figure, grid = panels(2, len(finished), 1.9)
    for column, (labels, result) in zip(grid.T, finished, strict=True):
        for axes, drawn, colours in zip(column, result["maps"], (MIXED, COLD + WARM), strict=True):
            for (_, points), colour in zip(drawn["classes"], colours, strict=True):
                axes.plot(*np.transpose(points), "o", color=colour, markersize=2.5, markeredgewidth=0)
            axes.set(xticks=[], yticks=[])
        column[0].set_title(f"{labels['method']}, {PROJECTORS[labels['projector']]}", fontsize=9)
    grid[0, 0].set_ylabel("ten seen classes")
    grid[1, 0].set_ylabel("seen (cold), unseen (warm)", fontsize=9)
    return figure


def channels(data: Path) -> Figure:
    figure, grid = panels(3, 2, 0.95)
    for axes, (labels, result) in zip(grid.flat, results("channels", data), strict=True):
        files = [io.BytesIO(base64.b64decode(address.partition(",")[2])) for _, address in result["channels"]]
        axes.imshow(np.hstack([np.asarray(Image.open(file)) for file in files]))
        axes.set_title(f"{labels['method']}, {PROJECTORS[labels['projector']]}", fontsize=9)
        axes.set_axis_off()
    return figure


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    drawn = {"stages": stages(), "epochs": epochs(), "hybrids": hybrids(), "head-augmentation": head_augmentation()}
    for name, figure in (drawn | {"maps": maps(data)}).items():
        figure.savefig(DOCS / f"reproduction-{name}.png", dpi=90)
    channels(data).savefig(DOCS / "reproduction-channels.jpg", dpi=90)  # textures make a large PNG
