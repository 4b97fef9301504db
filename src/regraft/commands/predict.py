"""`predict`: a row for each image, or for each object that a detector finds."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from regraft.base.errors import RegraftError
from regraft.base.files import PathLike, atomic, new_file
from regraft.base.progress import warn
from regraft.base.text import counted
from regraft.commands.load import load
from regraft.data.sources import Data, open_images
from regraft.models.model import Model, Prediction, predictions
from regraft.models.prediction_table import write_csv, write_json_lines

Writer = Callable[[Iterable[Any], TextIO], None]


def predict(
    model: Any,
    images: Data,
    *,
    out: PathLike | None = None,
    draw: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> list[Any]:
    """Predict with a model, or a model folder. With `out`, also write a `.csv` or `.jsonl` file.

    A detector gives COCO results, and writes `.json`. With `draw`, it also draws them into that folder.
    """
    predicting = Predicting(model, images, out, draw, overwrite, device)
    rows = list(predicting.rows)
    if out is not None:
        predicting.save(rows)
    return rows


class Predicting:
    """`rows` come as they are ready. Faults of the model or of a path show at once, before any row."""

    def __init__(
        self, model: Any, images: Data, out: PathLike | None, draw: PathLike | None, overwrite: bool, device: str
    ) -> None:
        model = load(model, device=device) if isinstance(model, str | os.PathLike) else model
        self.rows: Iterator[Any]
        self.writers: dict[str, Writer]
        if isinstance(model, Model):
            if draw is not None:
                raise RegraftError("Only a detector's predictions can be drawn. Leave --draw out.")
            self.writers = {".csv": write_csv, ".jsonl": write_json_lines}
            self.rows = _counting_errors(predictions(model, open_images(images)))
        else:
            from regraft.models.detector import result_rows
            from regraft.tasks.detection import open_listing, write_results

            self.writers = {".json": write_results}
            self.rows = result_rows(model, open_listing(images), None if draw is None else _drawing_folder(draw))
        self.path = None if out is None else new_file(out, self.writers, overwrite)

    def print(self, stream: TextIO, as_json: bool) -> None:
        list(self.writers.values())[-1 if as_json else 0](self.rows, stream)

    def save(self, rows: Iterable[Any]) -> None:
        assert self.path is not None
        with atomic(self.path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            self.writers[self.path.suffix.lower()](rows, file)


def _drawing_folder(name: PathLike) -> Path:
    """Never one that holds anything, even with --overwrite: it might be the photos themselves."""
    folder = Path(name).expanduser()
    if folder.is_file() or any(folder.glob("*")):
        raise RegraftError(f"{folder} is not an empty folder. Choose a new one for --draw.")
    return folder


def _counting_errors(rows: Iterable[Prediction]) -> Iterator[Prediction]:
    total, failed, example = 0, 0, ""
    for row in rows:
        total, failed = total + 1, failed + (row.error is not None)
        example = example or (f"{row.file} ({row.error})" if row.error else "")
        yield row
    if failed == total:
        raise RegraftError(f"No image can be read, starting with {example}. Check the files.")
    if failed:
        warn(f"{counted(failed, 'image')} cannot be read, starting with {example}. See the error column.")
