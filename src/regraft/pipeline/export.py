"""`export`: a model as ONNX, or an encoder for timm."""

import os
import re
from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError
from regraft.core.extras import require_extra
from regraft.core.files import PathLike, new_file
from regraft.core.folders import content_names
from regraft.core.model_config import read_config
from regraft.core.progress import say
from regraft.core.settings import EncoderSettings
from regraft.data.image_set import ImageSet
from regraft.data.sources import Data, open_images
from regraft.data.store import build_store
from regraft.data.tables.columns import Columns
from regraft.networks.encoders.opening import open_encoder
from regraft.pipeline.exporting.to_timm import is_timms_own, write_timm_folder
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.pipeline.reading import furthest_split, read_for_scoring
from regraft.tasks.entry import LabelledData, Split
from regraft.tasks.fitted_model import FittedModel

_FILE_TYPE = re.compile(r"\.([a-z]{2,12}|h5|hdf5|pt2)", re.IGNORECASE)  # but not the end of a name like encoder.v2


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
        model: A model or its folder or file. For timm, the folder of a model or of an encoder that `pretrain` wrote.
        out: A file that ends in .onnx, or else a new folder for timm.
        portable: Write a file for OpenCV, OpenVINO and other runtimes too: for one image of a fixed size, with only
            numbers for outputs. A second file, with .json added to its name, gives that size and the classes.
        int8: Round the weights to 8 bits, for about a quarter of the size. This needs 100 `images`.
        images, labels: Images to compare the file with the model on, best labelled and new to the model, in any form
            that `evaluate` or `predict` takes.
        image_column, label_column: A table's columns, where their names leave it unclear.
        overwrite: Replace the ONNX file, and the description of a portable one.

    Returns:
        The path that was written.

    Raises:
        RegraftError: `out` exists, the model is an R-CNN, the ONNX file would not answer as `predict` does, or it
            loses more than one point on `images`.

    >>> import regraft
    >>> regraft.export("model", "for-timm").name
    'for-timm'
    """
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":
        if _FILE_TYPE.fullmatch(path.suffix) and not (path.is_dir() or os.fspath(out).endswith(("/", os.sep))):
            raise RegraftError(
                f"regraft cannot write {path.suffix} files. Export with --portable to a name that ends in .onnx: ONNX "
                "Runtime runs that on Android and iOS, and onnx2tf converts it to TensorFlow Lite. For a timm folder "
                f"of that name, write {path}/ with the slash."
            )
        if portable or int8 or images is not None:
            raise RegraftError("--portable, --int8 and --images are for ONNX. Name an --out that ends in .onnx.")
        return _export_encoder(model, path)
    if images is None and (int8 or labels is not None):
        flag = "--int8" if int8 else "--labels"
        raise RegraftError(f"{flag} needs images to check the file on. Name some, best labelled, with --images.")
    require_extra("export")
    from regraft.pipeline.exporting.to_onnx import description_path, is_described, write_onnx

    new_file(path, [".onnx"], overwrite)
    if portable or is_described(path):
        new_file(description_path(path), [".json"], overwrite)
    fitted = opened(model, "cpu")
    fitted.require_export()
    source = LabelledData(images, labels, Columns(image_column, label_column))
    compared = None if images is None else _images_to_compare_on(fitted, source)
    write_onnx(fitted, path, portable=portable, int8=int8, images=compared)
    return path


def _images_to_compare_on(model: FittedModel[Any, Any], source: LabelledData) -> Split[Any]:
    """Return the images with their labels, or if they have none that the model could be scored by, without."""
    entry = model.task_definition.entry
    try:
        splits = read_for_scoring(entry, source)
        labelled = entry.for_scoring(splits[furthest_split(entry, splits)], model.classes)
    except RegraftError as error:
        if source.labels is not None or source.columns.label is not None:
            raise
        images = open_images(source.data)
        say(f"The --images are taken to have no labels. ({error})")
        labelled = ImageSet.of(images.origin, images.items, [None] * len(images), images.skipped)
    return entry.decoded(labelled, lambda images: build_store(images, model.side, model.scale))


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
