from typing import Annotated

from typer import Argument, Option

import regraft
from regraft.cli import options
from regraft.cli.output import show


def export(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A folder that `fit`, `distill` or `pretrain` wrote, or its model.safetensors."),
    ],
    out: Annotated[str, Option(metavar="FILE|FOLDER", help="A .onnx file for a model, or a new folder for timm.")],
    portable: Annotated[
        bool, Option("--portable", help="For OpenCV, OpenVINO and other runtimes: a fixed size, and only numbers.")
    ] = False,
    int8: Annotated[
        bool, Option("--int8", help="About a quarter of the size. Refused if it loses over a point on --images.")
    ] = False,
    images: Annotated[
        str | None, Option(metavar="DATA", help="Images to compare the file with the model on, best labelled.")
    ] = None,
    labels: options.Labels = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Export a model to ONNX, or an encoder to timm."""
    from regraft.pipeline import preflight

    preflight.check_inputs(images, labels, model=model)
    preflight.check_new_file(out if out.lower().endswith(".onnx") else None, [".onnx"], overwrite)
    path = regraft.export(
        model,
        out,
        portable=portable,
        int8=int8,
        images=images,
        labels=labels,
        image_column=image_column,
        label_column=label_column,
        overwrite=overwrite,
    )
    show(f"Exported: {path}")
