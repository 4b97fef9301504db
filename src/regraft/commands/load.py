"""`load`: a model folder in, a classifier or a detector out."""

from pathlib import Path
from typing import Any

from regraft.base.errors import RegraftError
from regraft.base.files import PathLike
from regraft.models.folder import read_config
from regraft.models.model import read_model
from regraft.runtime.inference import Inference


def load(folder: PathLike, *, device: str = "auto") -> Any:
    """Open a model folder, as a `Model` or a detector. No code in it is run, and nothing is downloaded."""
    folder, inference = Path(folder).expanduser(), Inference.on(device)
    config = read_config(folder)
    if config.get("kind") == "encoder":
        raise RegraftError(
            f"{folder} holds an encoder, which has no head. Fit one: regraft fit DATA --encoder {folder}"
        )
    if config.get("kind") == "detector":
        from regraft.models.detector import read_detector

        return read_detector(folder, config, inference)
    return read_model(folder, config, inference)
