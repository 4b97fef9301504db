"""What every fitted model offers, whatever its task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from regraft.core.errors import RegraftError, some
from regraft.core.files import PathLike
from regraft.core.notebook import html_paragraphs, html_table
from regraft.core.processes import gather_objects, process_count, rank
from regraft.core.progress import progress, warn
from regraft.core.text import counted
from regraft.data.folds import groups_of
from regraft.data.frames import has_clips
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded
from regraft.data.learnt import Learnt
from regraft.data.sources import Data, open_images
from regraft.data.store import PixelStore
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.model_files import checksum_of, folder_for_model, write_folder
from regraft.networks.runtime.inference import Inference
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.changes import Changes
from regraft.tasks.each_output import each_output
from regraft.tasks.entry import Ability, Split
from regraft.tasks.task import Evaluation, Outputs, Task, TaskScores
from regraft.tasks.timed_rows import with_times

RowT = TypeVar("RowT")
ScoresT = TypeVar("ScoresT", bound=TaskScores)
THUMBNAIL_SIDE = 128  # at which copies are told apart, by a model that does not read squares


class FittedModel(ABC, Generic[RowT, ScoresT]):
    """A network with its task. docs/python.md lists the members that are public; the rest serve the pipeline."""

    extra_outputs: ClassVar[tuple[str, ...]] = ()  # that an export gives beside its task's
    export_tolerance: ClassVar[float] = 1e-3  # of its first output; relative, where that is above 1
    path: Path | None = None  # that it was loaded from
    learnt: Learnt | None = None  # for `update`. A loaded model leaves it in its folder until then.
    changes: Changes | None = None  # if `update` has returned it

    def __init__(
        self, task: Any, network: nn.Module, *, head: str, cut: str, scale: DepthScale, inference: Inference
    ) -> None:
        self.task: str = task.entry.name
        self.classes: tuple[str, ...] = task.classes
        self.head: str = head
        self.cut: str = cut
        self.validation: ScoresT | None = None
        self.test: ScoresT | None = None
        self.operating_point: OperatingPoint | None = None
        self.task_definition: Task[Any] = task
        self.network: Any = network.eval()
        self.scale = scale
        self.inference = inference
        self.name = "The model"  # in messages

    def __repr__(self) -> str:
        return f"<regraft {self.task_definition.entry.model_kind}: cut at {self.cut}, head {self.head}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model, like a saved one, does without what could give its training images away."""
        return self.__dict__ | {"learnt": None, "changes": None, "path": None}

    def _repr_html_(self) -> str:
        """Return the model as a notebook shows it: what it is, and the best evidence of how good it is."""
        split, scores = ("test", self.test) if self.test else ("held-out", self.validation)
        what = f"A regraft {self.task_definition.entry.model_kind} with a {self.head} head, cut at {self.cut}."
        if scores is None:
            return html_paragraphs([what, "No image was held out, so its accuracy is unknown."])
        return html_paragraphs([what, *scores.summary(split), *scores.caveats()]) + html_table(*scores.table())

    def predict(self, images: Data) -> list[RowT]:
        """Return the rows that `regraft.predict` gives for some images, in order."""
        return list(self.rows(images))

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder whose `model.safetensors` opens on any machine, offline. `overwrite` replaces only a model."""
        self.write(folder_for_model(folder, overwrite))

    @abstractmethod
    def run(self, images: ImageSet, draw: bool = False) -> Iterator[Outputs | str]:
        """Yield each image's outputs, or the reason why it cannot be read. With `draw`, they include a "drawing"."""

    def each_image(self, images: ImageSet, draw: Path | None = None) -> Iterator[tuple[str, Outputs | str]]:
        """Yield the name of each image, and of each frame of a clip, with what `run` gives for it.

        The drawings go to `draw`. It stops at the end if nothing could be read.
        """
        images.warn_of_skipped()
        failures, has_answers = [], False
        for name, outputs in each_output(self.run, images, draw):
            if isinstance(outputs, str):
                failures.append(f"{name} ({outputs})")
            has_answers |= not isinstance(outputs, str)
            yield name, outputs
        if not has_answers:
            raise RegraftError(f"No image can be read, starting with {failures[0]}. Check the files.")
        if failures:
            subject = counted(len(failures), "file" if has_clips(images) else "image")
            warn(f"{subject} cannot be read{' in full' if has_clips(images) else ''}: {some(failures, 3)}.")

    def rows(self, images: Data, draw: Path | None = None) -> Iterator[RowT]:
        """Return an iterator that yields rows as they are ready. A bad path is refused before the first."""
        opened = open_images(images)
        numbered = enumerate(self.each_image(opened, draw), 1)
        rows = (row for number, each in numbered for row in self.task_definition.rows(*each, number))
        return with_times(rows, opened)

    def records(self, images: Data, draw: Path | None = None) -> Iterator[dict[str, Any]]:
        """Return an iterator like `rows`, of the task's `record` of each image."""
        opened = open_images(images)
        return with_times((self.task_definition.record(*each) for each in self.each_image(opened, draw)), opened)

    def outputs(self, store: PixelStore) -> Outputs:
        """Return the outputs that the metrics need, for every image. The processes of a run share the work."""
        own, results = store.images.subset(np.arange(rank(), len(store), process_count())), []
        with progress("Predicting", len(own)) as advance:
            for outputs in self.run(own):
                results.append(outputs)
                advance(1)
        parts = gather_objects(results)
        by_image = [parts[row % len(parts)][row // len(parts)] for row in range(len(store))]
        readable = [readable_outputs(item.name, each) for item, each in zip(store.images.items, by_image, strict=True)]
        columns = {name: [each[name] for each in readable] for name in self.task_definition.output_names}
        return {name: np.array(column) if np.isscalar(column[0]) else column for name, column in columns.items()}

    def evaluation(self, split: Split[Any]) -> Evaluation[Any]:
        outputs = self.outputs(split.store)
        scores = self.task_definition.metrics(split.labelled, outputs, groups_of(split.store))
        return Evaluation(split.labelled, outputs, scores)

    @property
    def side(self) -> int:
        """The side of the squares that `outputs` should be given."""
        return THUMBNAIL_SIDE

    @property
    def frame(self) -> tuple[int, int]:
        """The width and height of the images that the network takes. Distilling and exporting ask for it."""
        raise NotImplementedError

    @property
    def encoders(self) -> list[Encoder]:
        return [module for module in self.network.modules() if isinstance(module, Encoder)]

    def require_export(self) -> None:
        """Stop if this model cannot be written as ONNX."""
        self.task_definition.entry.require(Ability.EXPORT)

    @property
    def export_names(self) -> list[str]:
        """The outputs of an export. `run` gives the first too."""
        return [*self.task_definition.output_names, *self.extra_outputs]

    def from_export(self, outputs: Outputs, frame: Decoded) -> Outputs:
        """Return what the metrics need, from an export's outputs for one frame."""
        return outputs

    @staticmethod
    def at_image_size(outputs: dict[str, Tensor], height: int, width: int) -> dict[str, Tensor]:
        """Return the network's outputs, with any that an export adds at the size of the images that it is given."""
        return outputs

    def export_facts(self) -> dict[str, Any]:
        """Return what a program must know of this kind of model to use its portable file."""
        return {}

    def damaged(self) -> RegraftError:
        return RegraftError(
            f"{self.name} gives answers that are not numbers, so it is damaged. Restore it from a copy."
        )

    @abstractmethod
    def contents(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        """Return the network's part of the config, and the weights under their stored names."""

    @classmethod
    @abstractmethod
    def from_contents(
        cls, task: Any, config: dict[str, Any], weights: Mapping[str, Tensor], scale: DepthScale, inference: Inference
    ) -> Self: ...

    def checksum(self) -> str:
        """Return the checksum of the weights, as the stored config has it."""
        weights = self.contents()[1]
        return checksum_of(weights[name] for name in sorted(weights))

    def write(self, folder: Path) -> None:
        task, (network, weights) = self.task_definition, self.contents()
        preprocessing = network.get("preprocessing", {}) | {"frame": "whole", "depth": asdict(self.scale)}
        scores = {"validation": self.validation, "test": self.test, "operating_point": self.operating_point}
        config = (
            task.to_json()
            | {"cut": self.cut, "encoder": asdict(self.encoders[0].spec)}
            | network
            | {"preprocessing": preprocessing}
        )
        write_folder(folder, task.entry.model_kind, config | {k: v and asdict(v) for k, v in scores.items()}, weights)


def readable_outputs(name: str, outputs: Outputs | str) -> Outputs:
    """Return an image's outputs, or stop if it could not be read: the caller cannot do without its row."""
    if isinstance(outputs, str):
        raise RegraftError(f"An array needs a row for every image, and {name} cannot be read ({outputs}). Remove it.")
    return outputs
