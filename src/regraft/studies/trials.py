"""A trial with its images, and where its encoder and result are kept. Equal work has equal names in every study."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.base.cache import fingerprint
from regraft.base.errors import RegraftError
from regraft.base.settings import EncoderSettings, PretrainSettings
from regraft.commands.pretrain import resolved_settings
from regraft.models.encoders import open_encoder, snapshot_folder
from regraft.studies.data_sets import DataSets, Scenes
from regraft.studies.selection import Chosen
from regraft.studies.trial import GIVEN, PRETRAINED, RANDOM, Trial
from regraft.train.run_folder import FREE_TO_CHANGE, REPORT


@dataclass(frozen=True, eq=False)
class Job:
    trial: Trial
    work: Path
    source: Chosen | None = None
    train: Chosen | None = None
    scored: Chosen | None = None
    scenes: Scenes | None = None

    @cached_property
    def pretraining(self) -> PretrainSettings:
        return resolved_settings(self.trial.pretrain)

    @cached_property
    def encoder_folder(self) -> Path | None:
        if not (self.trial.pretrains and self.source):
            return None
        # Only what differs from the defaults, so that a setting of a later release renames nothing.
        defaults = asdict(PretrainSettings())
        own = {name: value for name, value in asdict(self.pretraining).items() if value != defaults[name]}
        start = "" if self.pretraining.scratch else _weights_mark(self.pretraining.encoder)
        return self.work / "encoders" / _name(own, self.source.identity, start)

    @property
    def lacks_encoder(self) -> bool:
        return self.encoder_folder is not None and not (self.encoder_folder / REPORT).exists()

    @cached_property
    def epoch(self) -> int:
        """Of pretraining, at which the trial takes the encoder."""
        snapshot, epochs, snapshots = self.trial.plan.snapshot, self.pretraining.epochs, self.pretraining.snapshots
        if snapshot > snapshots:
            raise RegraftError(f"There is no snapshot {snapshot} of {snapshots}. Raise pretrain.snapshots.")
        return math.ceil(snapshot * epochs / snapshots) if snapshot else epochs

    @cached_property
    def encoder(self) -> dict[str, Any]:
        """The settings that open it."""
        if (folder := self.encoder_folder) is None:
            named = self.trial.plan.encoder
            return self.trial.architecture if named in (RANDOM, PRETRAINED) else {"encoder": named}
        return {
            "encoder": str(folder if self.epoch == self.pretraining.epochs else snapshot_folder(folder, self.epoch))
        }

    @cached_property
    def result_file(self) -> Path:
        plan, folder = self.trial.plan, self.encoder_folder
        if folder:
            encoder: object = folder.name, self.epoch
        else:
            encoder = self.encoder if self.encoder.get("scratch") else _weights_mark(plan.encoder) or plan.encoder
        data = [each.identity for each in (self.source, self.train, self.scored, self.scenes) if each is not None]
        how = plan.judge, plan.every_stage, plan.maps, plan.seed
        return self.work / "results" / f"{_name(self.trial.judging, encoder, data, how)}.json"


def jobs_of(trial: Trial, data_sets: DataSets, given: str | None) -> Iterator[Job]:
    """One, or one for each domain. None if the trial needs an encoder that the user has not given."""
    plan, source, target = trial.plan, trial.source, trial.target
    if plan.encoder == GIVEN:
        if given is None:
            return
        trial = replace(trial, plan=replace(plan, encoder=given))
    job = Job(trial, data_sets.work)
    if plan.judge == "simulate":
        yield job
        return
    if trial.pretrains:
        job = replace(job, source=data_sets.collection(source.data, is_source=True).source(source, plan))
    if plan.judge == "detect":
        yield replace(job, scenes=data_sets.scenes(target.data))
        return
    name = target.data or source.data
    for domain, member in data_sets.members(name).items() if target.each else [("", "")]:
        train, scored = data_sets.collection(name, name == source.data, member).target(target, plan)
        labelled = replace(trial, labels=trial.labels | {"domain": domain}) if target.each else trial
        yield replace(job, trial=labelled, train=train, scored=scored)


def _name(settings: Mapping[str, Any], *others: object) -> str:
    binding = {name: value for name, value in settings.items() if name == "time" or name not in FREE_TO_CHANGE}
    return fingerprint(sorted(binding.items()), *others)[:16]


def _weights_mark(name: str) -> str:
    """A file or folder goes by its weights, as they may change while its name stays. A hub name goes by itself."""
    is_local = os.path.exists(os.path.expanduser(name.rpartition("=")[2]))
    return open_encoder(EncoderSettings(encoder=name)).fingerprint() if is_local else ""
