"""`export`: a classifier as ONNX, or an encoder for timm."""

import os
from pathlib import Path
from typing import Any

from regraft.base.errors import RegraftError
from regraft.base.extras import require_extra
from regraft.base.files import PathLike, new_file
from regraft.base.progress import say
from regraft.base.settings import EncoderSettings
from regraft.commands.load import load
from regraft.exporting.to_timm import is_timms_own, write_timm_folder
from regraft.models.encoders import open_encoder
from regraft.models.folder import read_config
from regraft.models.model import Model


def export(model: Any, out: PathLike, *, overwrite: bool = False) -> Path:
    """Write a classifier, or its folder, to a `.onnx` file. Any other `out` is a new folder, for timm to load the
    encoder of a model folder or an encoder folder from."""
    path, is_folder = Path(out).expanduser(), isinstance(model, str | os.PathLike)
    if path.suffix.lower() == ".onnx":
        require_extra("export")
        new_file(path, [".onnx"], overwrite)
        if not isinstance(model := load(model, device="cpu") if is_folder else model, Model):
            raise RegraftError("Only a classifier can be exported to ONNX. For a detector's encoder, name a folder.")
        from regraft.exporting.to_onnx import write_onnx

        write_onnx(model, path)
        return path
    if not is_folder:
        raise RegraftError("An encoder is exported from a model's folder. Save the model first, or name a .onnx file.")
    read_config(Path(model).expanduser())
    if path.is_file() or any(path.glob("*")):  # its two files have the names of a model's own
        raise RegraftError(f"{path} is not an empty folder. Name a new one for timm, or a file that ends in .onnx.")
    write_timm_folder(encoder := open_encoder(EncoderSettings(encoder=os.fspath(model))), path)
    if not is_timms_own(encoder):
        say("This architecture is regraft's own, so timm knows it only after `import regraft.nn`.")
    return path
