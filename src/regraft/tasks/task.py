"""What the rest of regraft may ask of a task. Nothing outside this package knows what a label is."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, Generic, Self, TextIO, TypeVar

import numpy as np

from regraft.core.csv_output import Cell, write_table
from regraft.core.errors import RegraftError
from regraft.core.notebook import html_paragraphs, html_table
from regraft.core.settings import DetectSettings, FitSettings
from regraft.data.sources import Data
from regraft.data.tables.columns import Columns

Labelled = TypeVar("Labelled")  # some images with their labels
Outputs = TypeVar("Outputs")  # what a model gives for some images


@dataclass(frozen=True, eq=False)
class LabelledData:
    """Images and their labels as the user named them, before anything is read."""

    data: Data
    labels: Any = None
    columns: Columns = field(default_factory=Columns)
    unlabelled_too: bool = False  # whether images without a label are put to use, and so are not reported as skipped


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
class Evaluation(Generic[Labelled, Outputs]):
    """A model's outputs on labelled images, and their metrics."""

    labelled: Labelled
    outputs: Outputs
    scores: TaskScores


class Task(ABC, Generic[Labelled, Outputs]):
    """A kind of question about images. An instance knows the classes of one model."""

    name: ClassVar[str]  # as --task spells it
    model_kind: ClassVar[str]  # as a model's config.json spells it
    labels_needed: ClassVar[str]  # what to ask the user for
    settings_type: ClassVar[type[FitSettings] | type[DetectSettings]]
    scores_type: ClassVar[type[TaskScores]]
    exports_to_onnx: ClassVar[bool] = False
    row_formats: ClassVar[tuple[str, ...]]  # suffixes that `predict` writes: the usual one first, the JSON one last

    classes: tuple[str, ...]

    @classmethod
    @abstractmethod
    def can_read(cls, source: LabelledData) -> bool:
        """Return whether the data is laid out as this task needs. No image is read."""

    @classmethod
    @abstractmethod
    def read(cls, source: LabelledData) -> dict[str, Labelled]:
        """Return each split that the data has, by `train`, `validation`, `test` and `unlabelled`."""

    @classmethod
    @abstractmethod
    def read_for_scoring(cls, source: LabelledData) -> Labelled:
        """Return the split that is furthest from training."""

    @classmethod
    @abstractmethod
    def describe(cls, splits: dict[str, Labelled]) -> str:
        """Return a line or two on how the data was understood."""

    @classmethod
    @abstractmethod
    def for_training(cls, train: Labelled) -> tuple[Self, Labelled]:
        """Return the task that these labels pose and the images that can be learnt from, or say what is missing."""

    @abstractmethod
    def scorable(self, labelled: Labelled) -> Labelled:
        """Return the images that a model of this task can be scored on, or say why there are none."""

    @abstractmethod
    def strata(self, labelled: Labelled) -> np.ndarray:
        """Return a number for each image. Folds and samples spread the images of each number evenly."""

    @abstractmethod
    def metrics(self, labelled: Labelled, outputs: Outputs, groups: np.ndarray) -> TaskScores:
        """Score a model's outputs. The images of one group count as one in an interval."""

    def answers(self, row: Any) -> list[str]:
        """Return the classes that a row of `predict` gives its image: none, one or several."""
        raise RegraftError(f"A {self.model_kind} gives no classes to sort images by. Leave --sort-into out.")

    @abstractmethod
    def write_rows(self, rows: Iterable[Any], out: TextIO, suffix: str) -> None:
        """Write the rows of `predict` in one of the `row_formats`."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the task's part of a model's config.json."""

    @classmethod
    @abstractmethod
    def from_json(cls, config: dict[str, Any]) -> Self: ...


def write_records(
    records: Iterator[dict[str, Any]], out: TextIO, suffix: str, cell: Callable[[Any], Cell] = lambda value: value
) -> None:
    """Write a row for each image, of which there is at least one, as JSON Lines or CSV."""
    if suffix == ".jsonl":
        out.writelines(json.dumps(record) + "\n" for record in records)
        return
    first = next(records)
    write_table(list(first), (list(map(cell, record.values())) for record in chain([first], records)), out)
