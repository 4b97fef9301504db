import sys
from typing import Annotated

from typer import Argument, Option

from regraft.cli import options


def predict(
    model: options.ModelFolder,
    images: Annotated[list[str], Argument(metavar="IMAGES...", help="Image files, folders or Parquet.")],
    out: Annotated[str | None, Option(metavar="FILE", help="A .csv or .jsonl file, in place of stdout.")] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Label images with a model.

    Gives a row for each image: file, label, confidence, unfamiliar, error.
    """
    from regraft.commands.predict import stream_predictions, table_path, write_table
    from regraft.fitted.prediction_table import write_csv, write_json_lines

    path = None if out is None else table_path(out, overwrite)
    rows = stream_predictions(model, images, device or "auto")
    if path:
        write_table(rows, path)
    else:
        (write_json_lines if json else write_csv)(rows, sys.stdout)
