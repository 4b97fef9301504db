"""`export`: a model as ONNX, or an encoder for timm."""

import os
from pathlib import Path
from typing import Any, cast

from regraft.core.errors import RegraftError
from regraft.core.extras import require_extra
from regraft.core.files import PathLike, new_file
from regraft.core.folders import content_names
from regraft.core.model_config import read_config
from regraft.core.progress import say
from regraft.core.settings import EncoderSettings
from regraft.data.image_set import ImageSet
from regraft.data.sources import Data, open_images
from regraft.data.tables.columns import Columns
from regraft.networks.encoders.opening import open_encoder
from regraft.pipeline.exporting.to_timm import is_timms_own, write_timm_folder
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.task import LabelledData
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.task import ImageTask


def export(
    model: ModelOrFolder,
    out: PathLike,
    *,
    portable: bool = False,
    int8: bool = False,
    images: Data = None,
    labels: object = None,
    image_column: str | None = None,
    label_column: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model as one ONNX file, or its encoder as a folder for timm.

    Args:
        model: A model or its folder. For timm, the folder of a model or of an encoder that `pretrain` wrote.
        out: A file that ends in .onnx, or else a new folder for timm.
        portable: Write a file for OpenCV, OpenVINO and other runtimes too: for one image of a fixed size, with only
            numbers for outputs. A second file, with .json added to its name, gives that size and the classes.
        int8: Round the weights to 8 bits, for about a quarter of the size. This needs `images`.
        images, labels: Images to compare the file with the model on, best labelled and new to the model, in any form
            that `evaluate` or `predict` takes.
        image_column, label_column: A table's columns, where their names leave it unclear.
        overwrite: Replace the ONNX file.

    Returns:
        The path that was written.

    Raises:
        RegraftError: `out` exists, the model is a detector, the ONNX file would not answer as `predict` does, or it
            loses more than one point on `images`.

    >>> import regraft
    >>> regraft.export("model", "for-timm").name
    'for-timm'
    """
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":
        if portable or int8 or images is not None:
            raise RegraftError("--portable, --int8 and --images are for ONNX. Name an --out that ends in .onnx.")
        return _export_encoder(model, path)
    if images is None and (int8 or labels is not None):
        flag = "--int8" if int8 else "--labels"
        raise RegraftError(f"{flag} needs images to check the file on. Name some, best labelled, with --images.")
    require_extra("export")
    from regraft.pipeline.exporting.to_onnx import description_path, write_onnx

    new_file(path, [".onnx"], overwrite)
    if portable:
        new_file(description_path(path), [".json"], overwrite)
    fitted = opened(model, "cpu")
    if not fitted._task.exports_to_onnx:
        raise RegraftError(f"A {fitted._task.model_kind} cannot be exported to ONNX. For its encoder, name a folder.")
    if isinstance(fitted, AnomalyModel):
        from regraft.tasks.anomaly.exporting import write_anomaly_onnx

        write_anomaly_onnx(
            fitted, path, portable=portable, int8=int8, images=None if images is None else open_images(images)
        )
        return path
    fitted = cast(Model[Any, Any], fitted)
    source = LabelledData(images, labels, Columns(image_column, label_column))
    compared = None if images is None else _images_to_compare_on(fitted._task, source)
    write_onnx(fitted, path, portable=portable, int8=int8, images=compared)
    return path


def _images_to_compare_on(task: ImageTask, source: LabelledData) -> ImageSet:
    """Return the images with their labels, or if they have none that the model could be scored by, without."""
    try:
        return task.scorable(task.read_for_scoring(source))
    except RegraftError as error:
        if source.labels is not None or source.columns.label is not None:
            raise
        images = open_images(source.data)
        say(f"The --images are taken to have no labels. ({error})")
        return ImageSet.of(images.origin, images.items, [None] * len(images), images.skipped)


def _export_encoder(model: ModelOrFolder, path: Path) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise RegraftError("An encoder is exported from a model's folder. Save the model first, or name a .onnx file.")
    read_config(Path(model).expanduser())
    if path.is_file() or content_names(path):  # its two files have the names of a model's own
        raise RegraftError(f"{path} is not an empty folder. Name a new one for timm, or a file that ends in .onnx.")
    write_timm_folder(encoder := open_encoder(EncoderSettings(encoder=os.fspath(model))), path)
    if not is_timms_own(encoder):
        say("This architecture is regraft's own, so timm knows it only after `import regraft.nn`.")
    return path
