"""A study's table, as CSV for programs and as Markdown for people."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from regraft.base.csv_output import write_table
from regraft.base.files import write_bytes
from regraft.base.text import printable
from regraft.report.measures import MEASURES

Row = dict[str, Any]


class Quantity(NamedTuple):
    title: str
    is_share: bool = False
    style: str = ".3f"

    def text(self, value: float) -> str:
        return f"{100 * value:.1f}" if self.is_share else format(value, self.style)


FIGURES = {name: Quantity(title) for name, (title, _) in MEASURES.items() if "accuracy" not in name} | {
    "accuracy": Quantity("Top-1", True),
    "balanced_accuracy": Quantity("Balanced top-1", True),
    "held_out_accuracy": Quantity("Held-out top-1", True),
    "own_accuracy": Quantity("Its own classifier's top-1", True),
    "training_accuracy": Quantity("Training top-1", True),
    "loss": Quantity("Loss"),
    "training_loss": Quantity("Training loss"),
    "logme": Quantity("LogME"),
    "epoch": Quantity("Epoch", style=".0f"),
    "parameters": Quantity("Parameters", style=",.0f"),
    **{
        f"{kind}_ap{overlap}": Quantity(f"{kind.title()} AP{overlap}", True)
        for kind in ("box", "mask")
        for overlap in ("", "50", "75")
    },
}


@dataclass(frozen=True)
class StudyTable:
    """A row has its `columns` and `runs`, and for each figure its mean, `_sd` and `_paper`."""

    title: str
    note: str
    figures: Sequence[str]
    columns: Sequence[str]
    rows: list[Row]

    def has_published(self, figure: str) -> bool:
        return any(row[f"{figure}_paper"] is not None for row in self.rows)

    def markdown(self) -> str:
        header = [name.replace("_", " ").capitalize() for name in self.columns] + ["Runs"]
        for name in self.figures:
            header += [FIGURES[name].title] + ["Paper"] * self.has_published(name)
        lines = [header, ["---"] * len(header), *map(self._cells, self.rows)]
        table = "\n".join(f"| {' | '.join(map(_plain, line))} |" for line in lines)
        reading = (
            "Shares are in percent; ± is the standard deviation over the runs. The paper's figures are at its scale."
        )
        return f"# {_plain(self.title)}\n\n{_plain(self.note)} {reading}\n\n{table}\n"

    def _cells(self, row: Row) -> list[str]:
        cells = ["" if row[name] is None else str(row[name]) for name in (*self.columns, "runs")]
        for name in self.figures:
            ours, spread, paper = (
                "" if row[key] is None else FIGURES[name].text(row[key])
                for key in (name, f"{name}_sd", f"{name}_paper")
            )
            cells += [f"{ours} ± {spread}" if spread else ours] + [paper] * self.has_published(name)
        return cells

    def write(self, folder: Path) -> None:
        figures = [f"{name}{part}" for name in self.figures for part in ("", "_sd", "_paper")]
        labels, text = [*self.columns, "runs"], io.StringIO()
        rows = [
            [None if row[name] is None else str(row[name]) for name in labels] + [row[name] for name in figures]
            for row in self.rows
        ]
        write_table([*labels, *figures], rows, text)
        write_bytes(folder / "table.csv", text.getvalue().encode())
        write_bytes(folder / "table.md", self.markdown().encode())


def _plain(text: str) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text).replace("\n", " "))
