"""`predict`: a row for each image."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from regraft.base.errors import RegraftError
from regraft.base.files import PathLike, atomic
from regraft.base.progress import warn
from regraft.base.text import counted
from regraft.data.sources import Data, open_images
from regraft.fitted.model import Model, Prediction, load, predictions
from regraft.fitted.prediction_table import write_csv, write_json_lines

_WRITERS = {".csv": write_csv, ".jsonl": write_json_lines}


def predict(
    model: Model | PathLike, images: Data, *, out: PathLike | None = None, overwrite: bool = False, device: str = "auto"
) -> list[Prediction]:
    """Predict with a model, or a model folder. With `out`, also write a `.csv` or `.jsonl` file."""
    path = None if out is None else table_path(out, overwrite)
    rows = list(stream_predictions(model, images, device))
    if path:
        write_table(rows, path)
    return rows


def stream_predictions(model: Model | PathLike, images: Data, device: str) -> Iterator[Prediction]:
    """Rows as they are ready. Faults of the model or the path show at once, before any row."""
    found = open_images(images)
    return _counting_errors(predictions(model if isinstance(model, Model) else load(model, device=device), found))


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


def table_path(out: PathLike, overwrite: bool) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise RegraftError(f"Cannot write predictions to {path}. Name a file that ends in .csv or .jsonl.")
    if path.exists() and not overwrite:
        raise RegraftError(f"{path} already exists. Choose another --out, or replace it with --overwrite.")
    return path


def write_table(rows: Iterable[Prediction], path: Path) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        _WRITERS[path.suffix.lower()](rows, file)
