"""What the pipeline asks of a task once its labels are read: metrics, rows, and its part of a stored model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TextIO

import numpy as np

from regraft.core.csv_output import Cell, write_table
from regraft.core.keywords import ClassWeight
from regraft.core.notebook import html_paragraphs, html_table
from regraft.core.text import counted, percent, significant
from regraft.tasks.alarm import Alarm
from regraft.tasks.entry import Labelled, TaskEntry

Outputs = dict[str, Any]  # what a model gives, by name: for one image, or for several with a row for each

LEAST_IMAGES = 10  # distinct ones, for any figure to be stated
LEAST_OF_A_PART = 5  # for a figure that rests on a part of them, such as the defects or one class
_WHOLE = "image"


class Figure(NamedTuple):
    name: str
    text: str
    parts: Mapping[str, int] = {}  # that it rests on, with their sizes: "defect", or "image of 'cat'"


@dataclass(frozen=True)
class TaskScores(ABC):
    """A model's metrics on some labelled images.

    The fields hold whatever was measured, but the text states no figure that rests on too few distinct images.
    `images_needed` says how many more it would take, of all and of each part that has too few.
    """

    images: int
    images_needed: dict[str, int] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def all_figures(self) -> list[Figure]:
        """Return the main figures, the most telling first, however few images they rest on."""

    def all_caveats(self) -> list[str]:
        """Return a sentence for each way in which those figures would mislead."""
        return []

    def lacking(self, parts: Mapping[str, int] | None = None) -> str:
        """Return what a figure of all images, or of these parts, still needs: "4 more defects", or "" if nothing."""
        whole = self._needed({_WHOLE: self.images}, LEAST_IMAGES)
        needed = ((*part.partition(" of "), n) for part, n in (whole or self._needed(parts or {})).items())
        return " and ".join(counted(count, f"more {noun}") + of + name for noun, of, name, count in needed)

    def _needed(self, sizes: Mapping[str, int], least: int = LEAST_OF_A_PART) -> dict[str, int]:
        needed = {part: max(least - size, self.images_needed.get(part, 0)) for part, size in sizes.items()}
        return {part: count for part, count in needed.items() if count}

    def stated(self, text: str, parts: Mapping[str, int] | None = None) -> str:
        """Return a figure's text, or else what it needs."""
        return f"not stated (it needs {lacking})" if (lacking := self.lacking(parts)) else text

    def figures(self) -> list[tuple[str, str]]:
        """Return the name and the text of each main figure, as they may be shown."""
        return [(name, self.stated(text, parts)) for name, text, parts in self.all_figures()]

    @property
    def is_all_stated(self) -> bool:
        return not (self.lacking() or any(self.lacking(figure.parts) for figure in self.all_figures()))

    def caveats(self) -> list[str]:
        return [] if self.lacking() else self.all_caveats()

    def cells(self, name: str, own: Mapping[str, Any], *figures: str, size: str = "images") -> list[object]:
        """Return one class's size and figures for a table, or its size and how many more images it needs."""
        needed = sum(self._needed({images_of(name): own[size]}).values())
        if needed or self.lacking():
            return [own[size], f"needs {needed} more" if needed else "–", *["–"] * (len(figures) - 1)]
        return [own[size], *(own[each] if isinstance(own[each], str) else percent(own[each]) for each in figures)]

    def summary(self, split: str = "") -> list[str]:
        """Return the main figures as lines of text. `split` goes before their names."""
        if lacking := self.lacking():
            images = counted(self.images, f"{split} image".lstrip())
            has_copies = self.images + self.images_needed.get(_WHOLE, 0) > LEAST_IMAGES
            once = ", as copies and groups count once" if has_copies else ""
            return [f"No figure is stated from {images}. It needs {lacking}{once}."]
        lines = [f"{split} {name}: {text}".lstrip() for name, text in self.figures()]
        return [line[0].upper() + line[1:] for line in lines]

    def main_figure(self) -> tuple[str, str]:
        """Return the name of the most telling figure, and its text without an interval."""
        name, text = self.figures()[0]
        return name, text.partition(" (")[0]

    def loss_against(self, reference: Self) -> float | None:
        """Return how far the main figure is behind another model's, as a share, or None if there is no main figure."""
        return None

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


def images_of(name: str) -> str:
    """Return what one class's images are called as a part of a figure."""
    return f"image of '{name}'"


def parts_of_mean(per_class: Mapping[str, Mapping[str, Any]], size: str = "images") -> dict[str, int]:
    """Return the parts that a mean over the classes rests on. Among many classes, no single one decides it."""
    parts = {images_of(name): own[size] for name, own in per_class.items() if own[size]}
    return parts if len(parts) < LEAST_OF_A_PART else {}


def images_needed(groups: np.ndarray, parts: Iterable[tuple[str, np.ndarray]] = ()) -> dict[str, int]:
    """Return that field of `TaskScores`. Each part comes with its name, and whether each image belongs to it."""
    needed = {_WHOLE: LEAST_IMAGES - len(np.unique(groups))}
    needed |= {part: LEAST_OF_A_PART - len(np.unique(groups[is_in])) for part, is_in in parts}
    return {part: count for part, count in needed.items() if count > 0}


def with_interval(text: Callable[[float], str], value: float, interval: tuple[float, float] | None, of: str) -> str:
    """Return a figure as it is stated: "88.6% (95% interval 76.6% to 95.5%, 70 images)"."""
    return f"{text(value)} ({f'95% interval {text(interval[0])} to {text(interval[1])}, ' if interval else ''}{of})"


@dataclass(frozen=True, eq=False)
class Evaluation(Generic[Labelled]):
    """A model's outputs on labelled images, and their metrics."""

    labelled: Labelled
    outputs: Outputs
    scores: TaskScores
    at_random: "Evaluation[Labelled] | None" = None  # the part that is marked as picked at random, if there is one

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the outputs that have the same shape for every image, as a map need not."""
        return {name: values for name, values in self.outputs.items() if isinstance(values, np.ndarray)}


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

    def rows(self, file: str, outputs: Outputs | str, number: int) -> list[Any]:
        """Return the rows of `predict` for the image of that number, from 1. Text says why it has no outputs."""
        return [self.row_type(file, error=outputs) if isinstance(outputs, str) else self.row(file, outputs)]

    def fields(self, row: Any) -> dict[str, Any]:
        """Return a row of `predict` as files and the server give it."""
        return row if isinstance(row, dict) else asdict(row)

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
        if isinstance(answer, list):
            return ", ".join(answer) or "none"
        return significant(answer) if isinstance(answer, float) else str(answer)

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
        records = (
            ({"file": row.file, "time": row.time} if hasattr(row, "time") else {}) | self.fields(row) for row in rows
        )
        if suffix == ".jsonl":
            out.writelines(json.dumps(record) + "\n" for record in records)
            return
        first = next(records)
        write_table(list(first), (list(map(self.cell, record.values())) for record in chain([first], records)), out)

    def save_mask(self, row: Any, folder: Path) -> None:
        """Write the mask of a row of `predict`, if the task has masks and the image could be read."""
        raise NotImplementedError

    def agreement(self, first: Outputs, second: Outputs) -> np.ndarray:
        """Return, for each image, whether two models give the same answer. Distilling and exporting ask for it."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        """Return the task's part of a model's config."""
        return {"classes": self.classes} | ({"alarm": asdict(self.alarm)} if self.alarm else {})

    @classmethod
    @abstractmethod
    def from_json(cls, config: dict[str, Any]) -> Self: ...


def outputs_of_row(outputs: Outputs, row: int | np.ndarray) -> Outputs:
    return {name: values[row] for name, values in outputs.items()}
