"""`export`: a classifier as ONNX, or an encoder for timm."""

import os
from pathlib import Path
from typing import Any, cast

from regraft.base.errors import RegraftError
from regraft.base.extras import require_extra
from regraft.base.files import PathLike, new_file
from regraft.base.folders import content_names
from regraft.base.progress import say
from regraft.base.settings import EncoderSettings
from regraft.commands.load import ModelOrFolder, opened
from regraft.exporting.to_timm import is_timms_own, write_timm_folder
from regraft.models.encoders import open_encoder
from regraft.models.folder import read_config
from regraft.models.model import Model


def export(model: ModelOrFolder, out: PathLike, *, overwrite: bool = False) -> Path:
    """Write a model as one ONNX file, or its encoder as a folder for timm.

    Args:
        model: A model or its folder. For timm, the folder of a model or of an encoder that `pretrain` wrote.
        out: A file that ends in .onnx, or else a new folder for timm.
        overwrite: Replace the ONNX file.

    Returns:
        The path that was written.

    Raises:
        RegraftError: `out` exists, the model is a detector, or the ONNX file would not answer as `predict` does.

    >>> import regraft
    >>> regraft.export("model", "for-timm").name
    'for-timm'
    """
    path = Path(out).expanduser()
    if path.suffix.lower() == ".onnx":
        require_extra("export")
        new_file(path, [".onnx"], overwrite)
        fitted = opened(model, "cpu")
        if not fitted._task.exports_to_onnx:
            raise RegraftError(
                f"A {fitted._task.model_kind} cannot be exported to ONNX. For its encoder, name a folder."
            )
        from regraft.exporting.to_onnx import write_onnx

        write_onnx(cast(Model[Any, Any], fitted), path)
        return path
    if not isinstance(model, str | os.PathLike):
        raise RegraftError("An encoder is exported from a model's folder. Save the model first, or name a .onnx file.")
    read_config(Path(model).expanduser())
    if path.is_file() or content_names(path):  # its two files have the names of a model's own
        raise RegraftError(f"{path} is not an empty folder. Name a new one for timm, or a file that ends in .onnx.")
    write_timm_folder(encoder := open_encoder(EncoderSettings(encoder=os.fspath(model))), path)
    if not is_timms_own(encoder):
        say("This architecture is regraft's own, so timm knows it only after `import regraft.nn`.")
    return path
