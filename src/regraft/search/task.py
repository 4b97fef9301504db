"""What a way of fitting a head is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from regraft.base.settings import FitSettings
from regraft.data.store import PixelStore
from regraft.fitted.classifier import Branch
from regraft.models.encoder import Encoder
from regraft.models.heads import Head
from regraft.protocols.probe import Verdict
from regraft.runtime.inference import Inference
from regraft.runtime.processes import Fabric
from regraft.train.loop import History
from regraft.train.run_folder import RunFolder


@dataclass(frozen=True, eq=False)
class Task:
    train: PixelStore
    groups: np.ndarray  # training images that are held out together
    validation: PixelStore | None
    encoder: Encoder
    settings: FitSettings
    pinned: Mapping[str, Any]  # the settings that the user gave
    fabric: Fabric
    run: RunFolder | None

    @property
    def classes(self) -> int:
        return len(self.train.images.classes)

    @property
    def inference(self) -> Inference:
        return Inference.on(self.fabric.device, self.settings.precision)


class Embedded(NamedTuple):
    store: PixelStore
    embeddings: Tensor


@dataclass(frozen=True, eq=False)
class Graft:
    branch: Branch
    head: Head
    cut: str
    references: Embedded  # some of the images that the head was trained on
    held_out: Embedded | None
    logits: Tensor | None  # for `held_out`, each from a head that was not trained on that image
    stage_verdicts: dict[str, Verdict]
    shares: dict[str, float] = field(default_factory=dict)  # of each stage in a joined head
    history: History = field(default_factory=list)


class Candidate(NamedTuple):
    fit: Callable[[Task], Graft]
    defaults: Mapping[str, Any]  # settings, for those that the user leaves open
