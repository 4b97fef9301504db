"""The settings of one point of a study's grid: which encoder, on which images, and how it is evaluated."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from regraft.core.declaring import Settings, within
from regraft.core.errors import RegraftError, look_up
from regraft.core.recipes import pinned_settings
from regraft.core.settings import DiagnoseSettings, DistillSettings, FitSettings, PretrainSettings
from regraft.networks.head_names import with_patch
from regraft.tasks.detection.settings import DetectSettings

# The special values of a study's `encoder`.
PRETRAINED = "pretrained"  # the study pretrains it
RANDOM = "random"  # the same architecture, with random weights
USERS_ENCODER = "given"  # the one that --encoder names

Label = str | int | float


@dataclass(frozen=True, kw_only=True)
class SubsetSettings(Settings):
    """Which of a data set's images to use. A count of 0 means all."""

    data: str = ""
    each: bool = False  # `data` is a folder of data sets, and each gets a trial of its own
    side: Literal["all", "seen", "unseen"] = "all"
    classes: int = within(0, 0)
    a_class: int = within(0, 0)  # the most images of one class
    share: float = within(1.0, 0, 1)
    unlabelled: bool = False  # use the unlabelled split in place of the training split, if there is one
    plus: str = ""  # for a source: another data set, whose training images are added without their labels


@dataclass(frozen=True, kw_only=True)
class SimulationSettings(Settings):
    """Two Gaussian clouds of class centres. The seen classes' cloud has a standard deviation of 1."""

    distance: float = within(0.0, 0, 1e6)
    spread: float = within(1.0, 1e-6, 1e6)  # the standard deviation of the unseen classes' cloud


@dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    """The settings at the top level of a study's file."""

    judge: Literal["diagnose", "fit", "detect", "distill", "simulate"] = "diagnose"  # the name of the evaluator
    encoder: str = PRETRAINED  # or RANDOM, USERS_ENCODER, or any name that --encoder takes
    longer: int = within(1, 1, 1000)  # multiplies the epochs of pretraining
    snapshot: int = within(0, 0)  # counted from 1; 0 is the finished encoder
    split: Literal["semantic", "random"] = "semantic"
    unseen: tuple[str, ...] = ()  # replaces the data set's own list of unseen classes
    patch: int = within(0, 0)  # replaces the patch size in the head's name
    every_stage: bool = False
    maps: bool = False
    seed: int = within(0, 0, 2**32 - 1)


# The tables that may name a recipe, with the command that the recipe must be for.
_TRAINING_TABLES: dict[str, tuple[str, type[Settings]]] = {
    "pretrain": ("pretrain", PretrainSettings),
    "fit": ("fit", FitSettings),
    "detect": ("fit", DetectSettings),
    "distill": ("distill", DistillSettings),
}
_TABLES = ("source", "target", "diagnose", "simulate", *_TRAINING_TABLES)
_TOP_LEVEL = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class TrialSettings:
    labels: dict[str, Label]  # its value in each column of the study's table
    plan: Plan
    source: SubsetSettings  # the images to pretrain on, or a student's unlabelled ones
    target: SubsetSettings  # the images to evaluate on
    pretrain: dict[str, Any]  # only what the study states; the objective supplies the rest
    evaluation: dict[str, Any]  # the table that `plan.judge` names
    sweep: Sequence[dict[str, Any]] = ()  # changes to `evaluation`, of which validation images choose one

    @classmethod
    def of(
        cls, labels: dict[str, Label], settings: Mapping[str, Any], sweep: Sequence[Mapping[str, Any]] = ()
    ) -> "TrialSettings":
        """Return checked settings from dotted names, such as `pretrain.epochs`. Unused tables are checked too."""
        tables = _by_table(settings)
        plan = Plan.from_layers(tables[_TOP_LEVEL])
        for name, (command, settings_type) in _TRAINING_TABLES.items():
            recipe = tables[name].pop("recipe", None)
            pinned = pinned_settings(command, settings_type, recipe and str(recipe), tables[name])
            tables[name] = {"seed": plan.seed} | pinned
        tables["diagnose"].setdefault("seed", plan.seed)
        DiagnoseSettings.from_layers(tables["diagnose"])
        SimulationSettings.from_layers(tables["simulate"])
        tables["pretrain"]["epochs"] = tables["pretrain"].get("epochs", PretrainSettings.epochs) * plan.longer
        if plan.patch:
            tables["fit"]["head"] = with_patch(tables["fit"].get("head", ""), plan.patch)
        if "plus" in tables["target"]:
            raise RegraftError("`plus` adds images to pretrain on. Move it from `target` to `source`.")
        return cls(
            labels=labels,
            plan=plan,
            source=SubsetSettings.from_layers(tables["source"]),
            target=SubsetSettings.from_layers(tables["target"]),
            pretrain=tables["pretrain"],
            evaluation=tables[plan.judge],
            sweep=[_swept_fit_settings(point, plan) for point in sweep],
        )

    @property
    def pretrains(self) -> bool:
        return self.plan.encoder == PRETRAINED and self.plan.judge != "simulate"

    @property
    def architecture(self) -> dict[str, Any]:
        """The settings that open the pretrained network's architecture with random weights."""
        shape: dict[str, Any] = {name: self.pretrain[name] for name in ("size", "stem_stride") if name in self.pretrain}
        return {"encoder": self.pretrain.get("encoder", PretrainSettings.encoder), "scratch": True, **shape}

    def __str__(self) -> str:
        return described(self.labels) or "the only trial"


def described(values: Mapping[str, Any]) -> str:
    """Return names with their values as text, such as `lr 0.001, epochs 30`."""
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _by_table(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for dotted_name, value in settings.items():
        table, dot, name = dotted_name.partition(".")
        if dot:
            look_up("table", table, dict.fromkeys(_TABLES))
            tables[table][name] = value
        else:
            tables[_TOP_LEVEL][dotted_name] = value
    return tables


def _swept_fit_settings(point: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    if plan.judge != "fit" or not all(name.startswith("fit.") for name in point):
        raise RegraftError('A sweep chooses settings of `fit`. Set judge = "fit", and list only such as fit.lr in it.')
    settings = _by_table(point)["fit"]
    FitSettings.from_layers(settings)
    return settings
