"""`load`: a model's folder in, the model out."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike
from regraft.networks.runtime.inference import Inference
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.loading import read_model
from regraft.tasks.registry import task_named
from regraft.tasks.whole_image.model import Model
from regraft.tasks.whole_image.multilabel import TagPrediction, TagScores
from regraft.tasks.whole_image.regression import NumberPrediction, NumberScores

if TYPE_CHECKING:
    from regraft.tasks.detection.model import Detector

ModelOrFolder = FittedModel[Any, Any] | PathLike


@overload
def load(folder: PathLike, *, task: Literal["classification"] | None = None, device: str = "auto") -> Model: ...
@overload
def load(folder: PathLike, *, task: Literal["multilabel"], device: str = "auto") -> Model[TagPrediction, TagScores]: ...
@overload
def load(
    folder: PathLike, *, task: Literal["regression"], device: str = "auto"
) -> Model[NumberPrediction, NumberScores]: ...
@overload
def load(folder: PathLike, *, task: Literal["anomaly"], device: str = "auto") -> AnomalyModel: ...
@overload
def load(folder: PathLike, *, task: Literal["detection"], device: str = "auto") -> "Detector": ...
def load(folder: PathLike, *, task: str | None = None, device: str = "auto") -> FittedModel[Any, Any]:
    """Open a model that `fit` wrote. No code in the folder is run, and nothing is downloaded.

    Args:
        folder: The model's folder.
        task: The task that the model must have. It also tells a type checker what comes back.
        device: Where to predict: "auto", "cpu", "cuda", "cuda:1" or "mps".

    Returns:
        A `Model`, an `AnomalyModel` or a `Detector`.

    Raises:
        RegraftError: The folder holds no model, a damaged one, or one of another task or a newer release.

    >>> import regraft
    >>> regraft.load("model").classes
    ('across', 'checks', 'down')
    """
    model = read_model(Path(folder).expanduser(), Inference.on(device))
    if task is not None and task_named(task).name != model.task:
        raise RegraftError(f"{folder} holds a model for {model.task}, not {task}. Name another folder.")
    return model


def opened(model: ModelOrFolder, device: str) -> FittedModel[Any, Any]:
    return load(model, device=device) if isinstance(model, str | os.PathLike) else model
