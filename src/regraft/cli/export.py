from typing import Annotated

from typer import Argument, Option

import regraft
from regraft.cli import options
from regraft.cli.output import show


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder that `fit` or `pretrain` wrote.")],
    out: Annotated[str, Option(metavar="FILE|FOLDER", help="A .onnx file for a classifier, or a new folder for timm.")],
    overwrite: options.Overwrite = False,
) -> None:
    """Export a classifier to ONNX, or an encoder to timm."""
    show(f"Exported: {regraft.export(model, out, overwrite=overwrite)}")
