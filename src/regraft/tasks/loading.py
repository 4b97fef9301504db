"""Opening a model's folder, whatever its task."""

from pathlib import Path
from typing import Any

from regraft.core.errors import RegraftError
from regraft.core.model_config import read_config
from regraft.networks.encoders.weights import SkippingInitialisation
from regraft.networks.model_files import damage_named, read_weights
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.seeds import seeded
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.registry import task_of_model
from regraft.tasks.whole_image.model import Model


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
    from regraft.tasks.detection.model import Detector  # it needs an extra

    return Detector
