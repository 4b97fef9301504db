"""`predict`: a row for each image, or for each object that a detector finds."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO, TypedDict, Unpack, overload

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike, atomic, new_file
from regraft.core.folders import content_names
from regraft.data.frames import has_clips, sampled
from regraft.data.sources import Data, open_images
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.pipeline.sorting import Sorter
from regraft.tasks.drawn_clips import DRAWN_CLIP
from regraft.tasks.entry import Ability
from regraft.tasks.fitted_model import FittedModel, RowT

if TYPE_CHECKING:
    from regraft.tasks import types


class _Keywords(TypedDict, total=False):
    out: PathLike | None
    every: str | float | None
    draw: PathLike | None
    masks: PathLike | None
    sort_into: PathLike | None
    overwrite: bool
    device: str


@overload
def predict(
    model: FittedModel[RowT, Any],
    images: Data,
    *,
    probabilities: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> list[RowT]: ...
@overload
def predict(
    model: PathLike,
    images: Data,
    *,
    probabilities: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> list["types.Prediction"]: ...
@overload
def predict(
    model: ModelOrFolder, images: Data, *, probabilities: Literal[True], **keywords: Unpack[_Keywords]
) -> list[dict[str, Any]]: ...
def predict(
    model: ModelOrFolder,
    images: Data,
    *,
    out: PathLike | None = None,
    every: str | float | None = None,
    probabilities: bool = False,
    draw: PathLike | None = None,
    masks: PathLike | None = None,
    sort_into: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> list[Any]:
    """Give a model's answer for each image.

    Args:
        model: A model, or its folder or file.
        images: Files, folders, Parquet, clips of video, or images in memory.
        out: A file to write the rows to as well: .csv or .jsonl. For a detector, .json for its objects, or .csv for
            a row of counts for each image, which are then the rows that come back.
        every: The time between the frames of a clip that are used, such as "0.5s". By default all are.
        probabilities: Give each row as a dictionary, with `p_NAME` for the probability of each class or tag.
        draw: A new folder, for each image with its heat map, boxes or mask. An anomaly model adds STEM.npy.
            A clip becomes STEM.mp4 there, and for one clip `draw` may name a new .mp4 file.
        masks: A new folder for a segmenter's masks: palette PNG files of the places in `model.classes`.
        sort_into: A folder that gets a copy of each image, in a subfolder for each of its classes or tags. No file is
            moved or replaced.
        overwrite: Replace the file `out`.
        device: Where to run a model that is given as a folder.

    Returns:
        A row for each image, in order, with its `file`, the answer, `unfamiliar` and `error`. The answer is a `label`
        with its `confidence`, a list of `labels`, or a `value` with its `low` and `high`. An anomaly model gives a
        `label` and a `score`, and a segmenter `areas` and a `mask`. An image that cannot be read keeps its row, with
        only `error`. A detector gives a dictionary for each object. With clips, each frame has a row, and every row
        has a `time` in seconds.

    Raises:
        RegraftError: The model cannot be opened, no image can be read, or `out` exists.

    >>> import regraft
    >>> row = regraft.predict("model", "photos/test/down")[0]
    >>> row.label, row.confidence > 0.5
    ('down', True)
    """
    stream = PredictionStream(
        model,
        images,
        out=out,
        every=every,
        probabilities=probabilities,
        draw=draw,
        masks=masks,
        sort_into=sort_into,
        overwrite=overwrite,
        device=device,
    )
    rows = list(stream.rows)
    if out is not None:
        stream.save(rows)
    return rows


class PredictionStream:
    """A prediction whose `rows` come as they are ready. A bad model or path stops it at once, before any row."""

    def __init__(
        self,
        model: ModelOrFolder,
        images: Data,
        *,
        out: PathLike | None,
        every: str | float | None,
        probabilities: bool,
        draw: PathLike | None,
        masks: PathLike | None,
        sort_into: PathLike | None,
        overwrite: bool,
        device: str,
    ) -> None:
        fitted = opened(model, device)
        task = self._task = fitted.task_definition
        for ability, asked in {
            Ability.PROBABILITIES: probabilities,
            Ability.DRAW: draw,
            Ability.MASKS: masks,
            Ability.SORT: sort_into,
        }.items():
            if asked:
                task.entry.require(ability)
        if every is not None:
            images = sampled(open_images(images), every)
        folder = None if draw is None else _place_to_draw(draw, images)
        sorter = None if sort_into is None else Sorter(sort_into, images, task)
        if sorter:
            images = sorter.images
        is_by_record = probabilities or Path(out or "").suffix.lower() in task.entry.record_formats
        rows: Iterator[Any] = fitted.records(images, folder) if is_by_record else fitted.rows(images, folder)
        if masks is not None:
            rows = self._saving_masks(rows, _empty_folder(masks, "--masks"))
        self.rows = sorter.copying(rows) if sorter else rows
        self._path = (
            None if out is None else new_file(out, task.entry.row_formats + task.entry.record_formats, overwrite)
        )

    def _saving_masks(self, rows: Iterator[Any], folder: Path) -> Iterator[Any]:
        for row in rows:
            self._task.save_mask(row, folder)
            yield row

    def print(self, stream: TextIO, as_json: bool) -> None:
        self._task.write_rows(self.rows, stream, self._task.entry.row_formats[-1 if as_json else 0])

    def save(self, rows: Iterable[Any]) -> None:
        assert self._path is not None
        with atomic(self._path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            self._task.write_rows(rows, file, self._path.suffix.lower())


def _place_to_draw(name: PathLike, images: Data) -> Path:
    path = Path(name).expanduser()
    if path.suffix != DRAWN_CLIP:
        return _empty_folder(path, "--draw")
    listed = open_images(images)
    if len(listed) > 1 or not has_clips(listed) or os.path.lexists(path):
        raise RegraftError(f"--draw can name {path} only if that is new, and there is one clip. Name a new folder.")
    return path


def _empty_folder(name: PathLike, flag: str) -> Path:
    """Return the folder if it is new or empty. Even --overwrite allows no other, as it might hold the photos."""
    folder = Path(name).expanduser()
    if folder.is_file() or content_names(folder):
        raise RegraftError(f"{folder} is not an empty folder. Choose a new one for {flag}.")
    return folder
