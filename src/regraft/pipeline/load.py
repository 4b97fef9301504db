"""`load`: a model's folder in, the model out."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike
from regraft.core.model_config import read_config
from regraft.data.images.depth import DepthScale
from regraft.networks.encoders.model_files import damage_named, read_weights
from regraft.networks.encoders.weights import SkippingInitialisation
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.registry import task_named, task_of_model

if TYPE_CHECKING:
    from regraft.tasks import types

ModelOrFolder = FittedModel[Any, Any] | PathLike


@overload
def load(folder: PathLike, *, task: Literal["classification"] | None = None, device: str = "auto") -> "types.Model": ...
@overload
def load(folder: PathLike, *, task: Literal["multilabel"], device: str = "auto") -> "types.Tagger": ...
@overload
def load(folder: PathLike, *, task: Literal["regression"], device: str = "auto") -> "types.Regressor": ...
@overload
def load(folder: PathLike, *, task: Literal["anomaly"], device: str = "auto") -> "types.AnomalyModel": ...
@overload
def load(folder: PathLike, *, task: Literal["detection"], device: str = "auto") -> "types.Detector": ...
@overload
def load(folder: PathLike, *, task: Literal["segmentation"], device: str = "auto") -> "types.Segmenter": ...
def load(folder: PathLike, *, task: str | None = None, device: str = "auto") -> FittedModel[Any, Any]:
    """Open a model that `fit` wrote. No code in the folder is run, and nothing is downloaded.

    Args:
        folder: The model's folder, or its `model.safetensors` under any name.
        task: The task that the model must have. It also tells a type checker what comes back.
        device: Where to predict: "auto", "cpu", "cuda", "cuda:1" or "mps".

    Returns:
        A `Model`, an `AnomalyModel`, a `Segmenter` or a `Detector`.

    Raises:
        RegraftError: The folder holds no model, a damaged one, or one of another task or a newer release.

    >>> import regraft
    >>> regraft.load("model").classes
    ('across', 'checks', 'down')
    """
    path, inference = Path(folder).expanduser(), Inference.on(device)
    config = read_config(path)
    if config.get("kind") == "encoder":
        raise RegraftError(f"{path} holds an encoder, which has no head. Fit one: regraft fit DATA --encoder {path}")
    with damage_named(path), seeded(0), SkippingInitialisation():  # the caller's generator must not move
        entry = task_of_model(config["kind"])
        definition, scale = (
            entry.imported("task").from_json(config),
            DepthScale.from_json(config["preprocessing"]["depth"]),
        )
        model = entry.imported("model").from_contents(definition, config, read_weights(path), scale, inference)
        model.validation = config["validation"] and definition.scores_type.from_json(config["validation"])
        model.test = config["test"] and definition.scores_type.from_json(config["test"])
        model.operating_point = OperatingPoint(**point) if (point := config.get("operating_point")) else None
    model.name, model.path = f"The model in {path}", path.absolute()
    if task is not None and task_named(task).name != model.task:
        raise RegraftError(f"{folder} holds a model for {model.task}, not {task}. Name another folder.")
    return model


def opened(model: ModelOrFolder, device: str) -> FittedModel[Any, Any]:
    return load(model, device=device) if isinstance(model, str | os.PathLike) else model
