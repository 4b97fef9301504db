"""Accurate image models from a folder of images and few labels. Start with `help(regraft.fit)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regraft import metrics, nn
    from regraft.core.errors import RegraftError
    from regraft.pipeline.check import check
    from regraft.pipeline.distill import distill
    from regraft.pipeline.estimators import Classifier, Regressor
    from regraft.pipeline.evaluate import evaluate
    from regraft.pipeline.export import export
    from regraft.pipeline.features import Features
    from regraft.pipeline.fit import fit
    from regraft.pipeline.load import load
    from regraft.pipeline.predict import predict
    from regraft.pipeline.suggest import suggest
    from regraft.pipeline.update import update
    from regraft.research.diagnosing import diagnose
    from regraft.research.pretraining import pretrain
    from regraft.research.studies.runner import study
    from regraft.tasks.anomaly.model import AnomalyModel
    from regraft.tasks.detection.model import Detector
    from regraft.tasks.segmentation.model import Segmenter
    from regraft.tasks.whole_image.model import Model
    from regraft.web.labelling.command import label
    from regraft.web.serving.command import serve

__version__ = "0.3.0"
__all__ = [
    "AnomalyModel",
    "Classifier",
    "Detector",
    "Features",
    "Model",
    "RegraftError",
    "Regressor",
    "Segmenter",
    "check",
    "diagnose",
    "distill",
    "evaluate",
    "export",
    "fit",
    "label",
    "load",
    "metrics",
    "nn",
    "predict",
    "pretrain",
    "serve",
    "study",
    "suggest",
    "update",
]

_HOMES = {
    "AnomalyModel": "tasks.anomaly.model",
    "Classifier": "pipeline.estimators",
    "Detector": "tasks.detection.model",
    "Features": "pipeline.features",
    "Model": "tasks.whole_image.model",
    "RegraftError": "core.errors",
    "Regressor": "pipeline.estimators",
    "Segmenter": "tasks.segmentation.model",
    "diagnose": "research.diagnosing",
    "label": "web.labelling.command",
    "pretrain": "research.pretraining",
    "serve": "web.serving.command",
    "study": "research.studies.runner",
}


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that `regraft --help` does not wait for torch."""
        if name not in __all__:
            raise AttributeError(f"module 'regraft' has no attribute '{name}'")
        if name in ("metrics", "nn"):
            return import_module(f"regraft.{name}")
        return getattr(import_module(f"regraft.{_HOMES.get(name, f'pipeline.{name}')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
