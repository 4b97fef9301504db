"""What every fitted model offers, whatever its task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from torch import Tensor

from regraft.core.errors import RegraftError, some
from regraft.core.files import PathLike
from regraft.core.notebook import html_paragraphs, html_table
from regraft.core.progress import warn
from regraft.core.text import counted
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.sources import Data
from regraft.data.store import PixelStore
from regraft.networks.model_files import folder_for_model, write_folder
from regraft.networks.runtime.inference import Inference
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.task import Evaluation, Task, TaskScores

RowT = TypeVar("RowT")
ScoresT = TypeVar("ScoresT", bound=TaskScores)


class FittedModel(ABC, Generic[RowT, ScoresT]):
    """The members with an underscore are for regraft's own commands."""

    def __init__(self, task: Task[Any, Any], head: str, cut: str, scale: DepthScale, inference: Inference) -> None:
        self.task: str = task.name
        self.classes: tuple[str, ...] = task.classes
        self.head: str = head
        self.cut: str = cut
        self.validation: ScoresT | None = None
        self.test: ScoresT | None = None
        self.operating_point: OperatingPoint | None = None
        self._name = "The model"  # in messages
        self._task = task
        self._scale = scale
        self._inference = inference

    def _repr_html_(self) -> str:
        """Return the model as a notebook shows it: what it is, and the best evidence of how good it is."""
        split, scores = ("test", self.test) if self.test else ("held-out", self.validation)
        what = f"A regraft {self._task.model_kind} with a {self.head} head, cut at {self.cut}."
        if scores is None:
            return html_paragraphs([what, "No image was held out, so its accuracy is unknown."])
        return html_paragraphs([what, *scores.summary(split), *scores.caveats()]) + html_table(*scores.table())

    def predict(self, images: Data) -> list[RowT]:
        """Return the rows that `regraft.predict` gives for some images, in order."""
        return list(self._rows(images))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `regraft.load` opens on any machine, offline. `overwrite` replaces only a model."""
        self._write(folder_for_model(folder, overwrite))

    @abstractmethod
    def _rows(self, images: Data, draw: Path | None = None) -> Iterator[RowT]:
        """Return an iterator that yields rows as they are ready. A bad path is refused before the first."""

    def _records(self, images: Data, draw: Path | None = None) -> Iterator[dict[str, Any]]:
        """Return an iterator of the rows as dictionaries, with a probability for each class."""
        raise RegraftError(f"A {self._task.model_kind} gives scores, and no probabilities. Leave --probabilities out.")

    @abstractmethod
    def _evaluate(self, labelled: Any) -> Evaluation[Any, Any]:
        """Score the model on a split that its task has read. The processes of a run share the work."""

    def _embeddings(self, images: ImageSet) -> tuple[PixelStore, Tensor, Tensor]:
        """Return the readable images, a vector for each to compare them by, and those of some training images."""
        raise RegraftError(f"`suggest` cannot take a {self._task.model_kind} into account. Leave --model out.")

    @abstractmethod
    def _contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        """Return the network's part of config.json, and the weights under their stored names."""

    @classmethod
    @abstractmethod
    def _from_contents(
        cls, task: Any, config: dict[str, Any], weights: Mapping[str, Tensor], inference: Inference
    ) -> Self: ...

    def _damaged(self) -> RegraftError:
        return RegraftError(
            f"{self._name} gives answers that are not numbers, so it is damaged. Restore it from a copy."
        )

    def _write(self, folder: Path) -> None:
        network, weights = self._contents()
        scores = {"validation": self.validation, "test": self.test, "operating_point": self.operating_point}
        config = self._task.to_json() | {"cut": self.cut} | network | {k: v and asdict(v) for k, v in scores.items()}
        write_folder(folder, self._task.model_kind, config, weights)


def unreadable_error(name: str, reason: str) -> RegraftError:
    """Return the error for a result that cannot do without an image's row."""
    return RegraftError(f"An array needs a row for every image, and {name} cannot be read ({reason}). Remove it.")


def report_unreadable(failures: list[str], total: int) -> None:
    """Warn of the images that `predict` could not read, or stop if it could read none."""
    if len(failures) == total:
        raise RegraftError(f"No image can be read, starting with {failures[0]}. Check the files.")
    if failures:
        warn(f"{counted(len(failures), 'image')} cannot be read: {some(failures, 3)}.")
