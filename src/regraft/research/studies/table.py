"""A study's table, as CSV for programs and as Markdown for people."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.csv_output import save_table
from regraft.core.files import write_bytes
from regraft.core.text import printable
from regraft.report.measures import MEASURES

Row = dict[str, Any]
CHOSEN = "chosen"  # the column for the settings that a sweep has chosen


class Quantity(NamedTuple):
    """How to show one of the figures that a study can report."""

    title: str
    is_share: bool = False  # from 0 to 1, and shown in percent
    style: str = ".3f"

    def text(self, value: float) -> str:
        return f"{100 * value:.1f}" if self.is_share else format(value, self.style)


FIGURES = {name: Quantity(title) for name, (title, _) in MEASURES.items() if "accuracy" not in name} | {
    "accuracy": Quantity("Top-1", True),
    "balanced_accuracy": Quantity("Balanced top-1", True),
    "held_out_accuracy": Quantity("Held-out top-1", True),
    "own_accuracy": Quantity("Its own classifier's top-1", True),
    "teacher_accuracy": Quantity("The teacher's top-1", True),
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
    """Each row has a value for each of the `columns`, its number of `runs`, and three values for each figure.

    Those are the mean under the figure's name, and the standard deviation and the paper's value under that name with
    `_sd` and `_paper` added.
    """

    title: str
    note: str
    figures: Sequence[str]
    columns: Sequence[str]
    rows: list[Row]

    @property
    def _text_columns(self) -> list[str]:
        has_sweep = any(CHOSEN in row for row in self.rows)
        return [*self.columns, "runs", CHOSEN] if has_sweep else [*self.columns, "runs"]

    def has_published(self, figure: str) -> bool:
        return any(row[f"{figure}_paper"] is not None for row in self.rows)

    def markdown(self) -> str:
        header = [name.replace("_", " ").capitalize() for name in self._text_columns]
        for name in self.figures:
            header.append(FIGURES[name].title)
            if self.has_published(name):
                header.append("Paper")
        lines = [header, ["---"] * len(header), *map(self._cells, self.rows)]
        table = "\n".join(f"| {' | '.join(map(_escaped, line))} |" for line in lines)
        reading = (
            "Shares are in percent; ± is the standard deviation over the runs. The paper's figures are at its scale."
        )
        return f"# {_escaped(self.title)}\n\n{_escaped(self.note)} {reading}\n\n{table}\n"

    def _cells(self, row: Row) -> list[str]:
        cells = ["" if row[name] is None else str(row[name]) for name in self._text_columns]
        for name in self.figures:
            ours, spread, paper = (
                "" if row[key] is None else FIGURES[name].text(row[key])
                for key in (name, f"{name}_sd", f"{name}_paper")
            )
            cells.append(f"{ours} ± {spread}" if spread else ours)
            if self.has_published(name):
                cells.append(paper)
        return cells

    def write(self, folder: Path) -> None:
        figures = [f"{name}{part}" for name in self.figures for part in ("", "_sd", "_paper")]
        labels = self._text_columns
        rows = [
            [None if row[name] is None else str(row[name]) for name in labels] + [row[name] for name in figures]
            for row in self.rows
        ]
        save_table(folder / "table.csv", [*labels, *figures], rows)
        write_bytes(folder / "table.md", self.markdown().encode())


def _escaped(text: str) -> str:
    """Return the text with Markdown's special characters escaped, so that users' names show as they are."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text).replace("\n", " "))
