"""Accurate image models from a folder of images and few labels. Start with `help(regraft.fit)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regraft import metrics, nn
    from regraft.base.errors import RegraftError
    from regraft.commands.check import check
    from regraft.commands.diagnose import diagnose
    from regraft.commands.distill import distill
    from regraft.commands.estimators import Classifier, Regressor
    from regraft.commands.evaluate import evaluate
    from regraft.commands.export import export
    from regraft.commands.features import Features
    from regraft.commands.fit import fit
    from regraft.commands.load import load
    from regraft.commands.predict import predict
    from regraft.commands.pretrain import pretrain
    from regraft.commands.suggest import suggest
    from regraft.labelling.command import label
    from regraft.models.anomaly import AnomalyModel
    from regraft.models.detector import Detector
    from regraft.models.model import Model
    from regraft.studies.runner import study

__version__ = "0.1.0"
__all__ = [
    "AnomalyModel",
    "Classifier",
    "Detector",
    "Features",
    "Model",
    "RegraftError",
    "Regressor",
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
    "study",
    "suggest",
]

_HOMES = {
    "AnomalyModel": "models.anomaly",
    "Classifier": "commands.estimators",
    "Regressor": "commands.estimators",
    "Detector": "models.detector",
    "Features": "commands.features",
    "Model": "models.model",
    "RegraftError": "base.errors",
    "label": "labelling.command",
    "study": "studies.runner",
}


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that `regraft --help` does not wait for torch."""
        if name not in __all__:
            raise AttributeError(f"module 'regraft' has no attribute '{name}'")
        if name in ("metrics", "nn"):
            return import_module(f"regraft.{name}")
        return getattr(import_module(f"regraft.{_HOMES.get(name, f'commands.{name}')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
