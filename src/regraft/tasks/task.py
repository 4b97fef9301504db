"""What the pipeline asks of a task once its labels are read: metrics, rows, and its part of a stored model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from itertools import chain
from typing import Any, ClassVar, Generic, Self, TextIO

import numpy as np

from regraft.core.csv_output import Cell, write_table
from regraft.core.keywords import ClassWeight
from regraft.core.notebook import html_paragraphs, html_table
from regraft.core.text import significant
from regraft.tasks.alarm import Alarm
from regraft.tasks.entry import Labelled, TaskEntry

Outputs = dict[str, Any]  # what a model gives, by name: for one image, or for several with a row for each


@dataclass(frozen=True)
class TaskScores(ABC):
    """A model's metrics on some labelled images."""

    images: int

    @abstractmethod
    def figures(self) -> list[tuple[str, str]]:
        """Return the name and the text of each main figure, the most telling first."""

    def summary(self, split: str = "") -> list[str]:
        """Return the main figures as lines of text. `split` goes before their names."""
        lines = [f"{split} {name}: {text}".lstrip() for name, text in self.figures()]
        return [line[0].upper() + line[1:] for line in lines]

    def main_figure(self) -> tuple[str, str]:
        """Return the name of the most telling figure, and its text without an interval."""
        name, text = self.figures()[0]
        return name, text.partition(" (")[0]

    def loss_against(self, reference: Self) -> float | None:
        """Return how far the main figure is behind another model's, as a share, or None if there is no main figure."""
        return None

    def caveats(self) -> list[str]:
        """Return a sentence for each way in which the summary would mislead."""
        return []

    @abstractmethod
    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        """Return the header and the rows of the detailed figures."""

    def _repr_html_(self) -> str:
        """Return the scores as a notebook shows them."""
        return html_paragraphs([*self.summary(), *self.caveats()]) + html_table(*self.table())

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        return cls(**values)


@dataclass(frozen=True, eq=False)
class Evaluation(Generic[Labelled]):
    """A model's outputs on labelled images, and their metrics."""

    labelled: Labelled
    outputs: Outputs
    scores: TaskScores


class Task(ABC, Generic[Labelled]):
    """A kind of question about images. An instance knows the classes of one model."""

    entry: ClassVar[TaskEntry[Any]]
    row_type: ClassVar[type]  # of `predict`: a dataclass that starts with `file`, and has an `error`
    scores_type: type[TaskScores]
    classes: tuple[str, ...]
    output_names: tuple[str, ...] = ()  # that the metrics need
    label_from: str | None = None  # the output whose highest column is the answer, if there is one
    alarm: Alarm | None = None

    @classmethod
    @abstractmethod
    def of(cls, train: Labelled, settings: Any, class_weight: ClassWeight | None = None) -> Self:
        """Return the task that some training labels pose. Its entry has checked them."""

    @abstractmethod
    def strata(self, labelled: Labelled) -> np.ndarray:
        """Return a number for each image. Folds and samples spread the images of each number evenly."""

    @abstractmethod
    def metrics(self, labelled: Labelled, outputs: Outputs, groups: np.ndarray) -> TaskScores:
        """Score a model's outputs. The images of one group count as one in an interval."""

    def row(self, file: str, outputs: Outputs) -> Any:
        """Return the row of `predict` for one image."""
        raise NotImplementedError

    def record(self, file: str, outputs: Outputs | str) -> dict[str, Any]:
        """Return an image's row as a dictionary, with each class's probability. Text says why it has no outputs."""
        if isinstance(outputs, str):
            return asdict(self.row_type(file, error=outputs)) | {f"p_{name}": None for name in self.classes}
        probabilities = {f"p_{name}": float(outputs["probabilities"][place]) for place, name in enumerate(self.classes)}
        return asdict(self.row(file, outputs)) | probabilities

    def answers(self, row: Any) -> list[str]:
        """Return the classes that a row of `predict` gives its image: none, one or several."""
        return [] if row.label is None else [row.label]

    def answer_text(self, outputs: Outputs) -> str:
        """Return one image's answer for a caption."""
        _, answer, *_ = astuple(self.row("", outputs | {"unfamiliar": False}))
        return significant(answer) if isinstance(answer, float) else str(self.cell(answer) or "none")

    def label_value(self, cell: str) -> Any:
        """Return a label as a row of `predict` would hold it."""
        return cell

    def label_text(self, cell: str) -> str:
        """Return a label as the user would write it."""
        return str(self.cell(self.label_value(cell)))

    def cell(self, value: Any) -> Cell:
        """Return one field of a row as a CSV file holds it."""
        return value

    def write_rows(self, rows: Iterable[Any], out: TextIO, suffix: str) -> None:
        """Write the rows of `predict`, of which there is at least one, in one of the entry's `row_formats`."""
        records = (row if isinstance(row, dict) else asdict(row) for row in rows)
        if suffix == ".jsonl":
            out.writelines(json.dumps(record) + "\n" for record in records)
            return
        first = next(records)
        write_table(list(first), (list(map(self.cell, record.values())) for record in chain([first], records)), out)

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        """Return, for each image, whether two models give the same answer. Distilling and exporting ask for it."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        """Return the task's part of a model's config."""
        return {"classes": self.classes} | ({"alarm": asdict(self.alarm)} if self.alarm else {})

    @classmethod
    @abstractmethod
    def from_json(cls, config: dict[str, Any]) -> Self: ...


def outputs_of_row(outputs: Outputs, row: int) -> Outputs:
    return {name: values[row] for name, values in outputs.items()}
