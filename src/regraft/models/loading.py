"""Opening a model's folder, whatever its task."""

from pathlib import Path
from typing import Any

from regraft.base.errors import RegraftError
from regraft.models.anomaly import AnomalyModel
from regraft.models.config import read_config
from regraft.models.fitted_model import FittedModel
from regraft.models.folder import damage_named, read_weights
from regraft.models.model import Model
from regraft.networks.weights import SkippingInitialisation
from regraft.runtime.inference import Inference
from regraft.runtime.seeds import seeded
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.table import task_of_model


def read_model(folder: Path, inference: Inference) -> FittedModel[Any, Any]:
    config = read_config(folder)
    if config.get("kind") == "encoder":
        raise RegraftError(
            f"{folder} holds an encoder, which has no head. Fit one: regraft fit DATA --encoder {folder}"
        )
    with damage_named(folder), seeded(0), SkippingInitialisation():  # the caller's generator must not move
        task = task_of_model(config["kind"]).from_json(config)
        model = _model_type(config)._from_contents(task, config, read_weights(folder), inference)
        model.validation = config["validation"] and task.scores_type.from_json(config["validation"])
        model.test = config["test"] and task.scores_type.from_json(config["test"])
        model.operating_point = OperatingPoint(**point) if (point := config.get("operating_point")) else None
    model._name = f"The model in {folder}"
    return model


def _model_type(config: dict[str, Any]) -> type[FittedModel[Any, Any]]:
    if "branches" in config:
        return Model
    if "tiling" in config:
        return AnomalyModel
    from regraft.models.detector import Detector  # it needs an extra

    return Detector
