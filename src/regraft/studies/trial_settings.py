"""One cell of a study's grid: which encoder, on which images, judged how."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from regraft.base.errors import look_up
from regraft.base.recipes import pinned_settings
from regraft.base.settings import (
    DetectSettings,
    DiagnoseSettings,
    FitSettings,
    PretrainSettings,
    Settings,
    within,
)

PRETRAINED, RANDOM, GIVEN = "pretrained", "random", "given"
Label = str | int | float


@dataclass(frozen=True, kw_only=True)
class Selection(Settings):
    """Some of a data set's images. A count of 0 stands for all."""

    data: str = ""
    each: bool = False  # `data` is a folder of data sets, and each gets a trial
    side: Literal["all", "seen", "unseen"] = "all"
    classes: int = within(0, 0)
    a_class: int = within(0, 0)
    share: float = within(1.0, 0, 1)
    unlabelled: bool = False  # the unlabelled split in place of the training one, where there is one


@dataclass(frozen=True, kw_only=True)
class Simulation(Settings):
    """Two clouds of class centres. The seen one has a spread of 1."""

    distance: float = within(0.0, 0, 1e6)
    spread: float = within(1.0, 1e-6, 1e6)


@dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    judge: Literal["diagnose", "fit", "detect", "simulate"] = "diagnose"
    encoder: str = PRETRAINED  # or RANDOM, GIVEN, or what --encoder takes
    longer: int = within(1, 1, 1000)  # times the epochs of pretraining
    snapshot: int = within(0, 0)  # counted from 1; 0 is the finished encoder
    split: Literal["semantic", "random"] = "semantic"
    unseen: tuple[str, ...] = ()  # in place of the data set's own list
    patch: int = within(0, 0)  # in place of that in the name of the head
    every_stage: bool = False
    maps: bool = False
    seed: int = within(0, 0, 2**32 - 1)


_TRAINED: dict[str, tuple[str, type[Settings]]] = {
    "pretrain": ("pretrain", PretrainSettings),
    "fit": ("fit", FitSettings),
    "detect": ("fit", DetectSettings),
}
TABLES = ("source", "target", "diagnose", "simulate", *_TRAINED)


@dataclass(frozen=True, eq=False)
class Trial:
    labels: dict[str, Label]
    plan: Plan
    source: Selection
    target: Selection
    pretrain: dict[str, Any]  # only what is pinned: the rest follows the objective
    judging: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: dict[str, Label], settings: Mapping[str, Any]) -> "Trial":
        """From dotted names, such as `pretrain.epochs`. Every table is checked, used or not."""
        tables: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in settings.items():
            table, dot, own = name.partition(".")
            tables[look_up("table", table, {each: each for each in TABLES}) if dot else ""][own or name] = value
        plan = Plan.from_layers(tables[""])
        for name, (command, kind) in _TRAINED.items():
            recipe = tables[name].pop("recipe", None)
            tables[name] = {"seed": plan.seed} | pinned_settings(command, kind, recipe and str(recipe), tables[name])
        tables["diagnose"].setdefault("seed", plan.seed)
        DiagnoseSettings.from_layers(tables["diagnose"])
        Simulation.from_layers(tables["simulate"])
        tables["pretrain"]["epochs"] = tables["pretrain"].get("epochs", PretrainSettings.epochs) * plan.longer
        if plan.patch:
            tables["fit"]["head"] = f"{tables['fit'].get('head', '').partition('/')[0]}/{plan.patch}"
        source, target = (Selection.from_layers(tables[name]) for name in ("source", "target"))
        return cls(labels, plan, source, target, tables["pretrain"], tables[plan.judge])

    @property
    def pretrains(self) -> bool:
        return self.plan.encoder == PRETRAINED and self.plan.judge != "simulate"

    @property
    def architecture(self) -> dict[str, Any]:
        """The settings that give the pretrained network's shape with random weights."""
        shape: dict[str, Any] = {name: self.pretrain[name] for name in ("size", "stem_stride") if name in self.pretrain}
        return {"encoder": self.pretrain.get("encoder", PretrainSettings.encoder), "scratch": True, **shape}

    def __str__(self) -> str:
        return ", ".join(f"{column} {label}" for column, label in self.labels.items()) or "the only trial"
