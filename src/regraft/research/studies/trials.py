"""A trial: one point of a study's grid with its images, and the places where its encoder and result are kept.

Those places are named after the settings and the images, so equal work has the same name in every study.
"""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.core.cache import fingerprint
from regraft.core.errors import RegraftError
from regraft.core.run_folder import CONFIG, FREE_TO_CHANGE
from regraft.core.settings import EncoderSettings, PretrainSettings
from regraft.networks.encoders.opening import open_encoder
from regraft.research.encoder_folders import snapshot_folder
from regraft.research.pretraining import resolved_settings
from regraft.research.studies.data_sets import DataSets, DetectionData
from regraft.research.studies.selection import DataSet, Subset
from regraft.research.studies.trial_settings import PRETRAINED, RANDOM, USERS_ENCODER, SubsetSettings, TrialSettings

_SWEEP_SEED = 0  # trials that differ only in the head's seed share one sweep


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    settings: TrialSettings
    work: Path  # the folder that all studies share
    source: Subset | None = None  # the images to pretrain on, or a student's unlabelled ones
    train: Subset | None = None
    scored: Subset | None = None
    scenes: DetectionData | None = None
    candidates: tuple["Trial", ...] = ()  # one for each point of the sweep, scored on validation images

    @cached_property
    def pretraining(self) -> PretrainSettings:
        return resolved_settings(self.settings.pretrain)

    @cached_property
    def encoder_folder(self) -> Path | None:
        """The folder of the encoder that the trial pretrains, if it pretrains one."""
        if not (self.settings.pretrains and self.source):
            return None
        # Defaults stay out of the name, so that a setting added by a later release renames nothing.
        defaults = asdict(PretrainSettings())
        changed = {name: value for name, value in asdict(self.pretraining).items() if value != defaults[name]}
        first_weights = "" if self.pretraining.scratch else _weights_fingerprint(self.pretraining.encoder)
        return self.work / "encoders" / _stored_name(changed, self.source.fingerprint, first_weights)

    @property
    def lacks_encoder(self) -> bool:
        return self.encoder_folder is not None and not (self.encoder_folder / CONFIG).exists()

    @cached_property
    def epoch(self) -> int:
        """The epoch of pretraining after which the trial takes the encoder."""
        snapshot = self.settings.plan.snapshot
        snapshots = self.pretraining.snapshots
        if snapshot > snapshots:
            raise RegraftError(f"There is no snapshot {snapshot} of {snapshots}. Raise pretrain.snapshots.")
        return math.ceil(snapshot * self.pretraining.epochs / snapshots) if snapshot else self.pretraining.epochs

    @cached_property
    def encoder(self) -> dict[str, Any]:
        """The settings that open the encoder to evaluate."""
        folder = self.encoder_folder
        if folder is None:
            name = self.settings.plan.encoder
            return self.settings.architecture if name in (RANDOM, PRETRAINED) else {"encoder": name}
        if self.epoch < self.pretraining.epochs:
            folder = snapshot_folder(folder, self.epoch)
        return {"encoder": str(folder)}

    @cached_property
    def result_file(self) -> Path:
        plan = self.settings.plan
        encoder: object
        if self.encoder_folder:
            encoder = (self.encoder_folder.name, self.epoch)
        elif self.encoder.get("scratch"):
            encoder = self.encoder
        else:
            encoder = _weights_fingerprint(plan.encoder) or plan.encoder
        data = [each.fingerprint for each in (self.source, self.train, self.scored, self.scenes) if each is not None]
        method = (plan.judge, plan.every_stage, plan.maps, plan.seed)
        sweep = [candidate.result_file.stem for candidate in self.candidates]
        return self.work / "results" / f"{_stored_name(self.settings.evaluation, encoder, data, method, *sweep)}.json"

    def with_evaluation(self, changes: Mapping[str, Any]) -> "Trial":
        """Return the trial with other settings for its evaluator, and without a sweep."""
        settings = replace(self.settings, evaluation={**self.settings.evaluation, **changes}, sweep=())
        return replace(self, settings=settings, candidates=())


def trials_of(settings: TrialSettings, data_sets: DataSets, users_encoder: str | None) -> Iterator[Trial]:
    """Yield one trial, or one for each domain. Yield none if it needs an encoder that the user has not named."""
    plan, source, target = settings.plan, settings.source, settings.target
    if plan.encoder == USERS_ENCODER:
        if users_encoder is None:
            return
        settings = replace(settings, plan=replace(plan, encoder=users_encoder))
    trial = Trial(settings=settings, work=data_sets.work)
    if settings.pretrains or plan.judge == "distill":
        images = data_sets.open(source.data, is_source=True).source(source, plan)
        if source.plus:
            images = images.plus_unlabelled(data_sets.open(source.plus, is_source=False).source(SubsetSettings(), plan))
        trial = replace(trial, source=images)
    name = target.data or source.data
    if plan.judge == "simulate":
        yield trial
    elif plan.judge == "detect":
        yield replace(trial, scenes=data_sets.detection_data(target.data))
    elif target.each:
        for domain, subfolder in data_sets.domains(name).items():
            labelled = replace(trial, settings=replace(settings, labels=settings.labels | {"domain": domain}))
            yield _with_target(labelled, data_sets.open(name, name == source.data, subfolder))
    else:
        yield _with_target(trial, data_sets.open(name, name == source.data))


def _with_target(trial: Trial, data_set: DataSet) -> Trial:
    settings = trial.settings
    candidates = []
    for point in settings.sweep:
        train, validation = data_set.target(settings.target, settings.plan, for_sweep=True)
        candidate = trial.with_evaluation(point | {"seed": _SWEEP_SEED})
        candidates.append(replace(candidate, train=train, scored=validation))
    train, scored = data_set.target(settings.target, settings.plan)
    return replace(trial, train=train, scored=scored, candidates=tuple(candidates))


def _stored_name(settings: Mapping[str, Any], *others: object) -> str:
    """Return a hash of the settings that affect the result, and of the other arguments."""
    relevant = {name: value for name, value in settings.items() if name == "time" or name not in FREE_TO_CHANGE}
    return fingerprint(sorted(relevant.items()), *others)[:16]


def _weights_fingerprint(name: str) -> str:
    """Return a hash of a local encoder, whose weights may change under one name. For a hub's name, return ""."""
    is_local = os.path.exists(os.path.expanduser(name.rpartition("=")[2]))
    return open_encoder(EncoderSettings(encoder=name)).fingerprint() if is_local else ""
