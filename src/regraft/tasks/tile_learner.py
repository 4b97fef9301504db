"""What the learners share whose heads read a frozen encoder's patches: that encoder, its tiles, and their cost."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from regraft.core.errors import RegraftError
from regraft.core.processes import broadcast
from regraft.core.progress import say, warn
from regraft.data.masks.mask_set import MaskSet
from regraft.data.objects.annotations import SceneSet
from regraft.data.store import typical_side
from regraft.features.branch import Branch
from regraft.features.extraction import FeatureExtractor
from regraft.features.tiled import TiledBranch
from regraft.features.tiling import Tiling
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.opening import open_encoder, resized_encoder
from regraft.networks.patches import patch_stages
from regraft.tasks.fitted_model import THUMBNAIL_SIDE
from regraft.tasks.learner import Job, Learner, TrainingData

Regions = TypeVar("Regions", MaskSet, SceneSet)
_STAGES, _COARSEST_PATCH = 4, 32
_MOST_FIRST_SIZE = 224  # at which the encoder is opened to be measured. It is opened again for the tiles.
_LARGER, _LARGER_COST = "facebook/dinov2-base", 3.2  # its time for a tile, as a multiple of the default encoder's
_ENCODING_SHARE = 0.6  # of a time limit, at most, for the larger encoder's views and scoring together


class TileLearner(Learner[Regions]):
    side = THUMBNAIL_SIDE
    branch: TiledBranch
    seconds_a_tile = 0.0  # measured only under a time limit. Without one, nothing depends on the machine.
    tiles_a_scored_area: ClassVar[float]  # more than 1, as tiles overlap and the heads take time too

    def __init__(self, job: Job[Any], task: Any, train: Regions) -> None:
        self.job, self.task, settings = job, task, job.settings
        first_size = settings.size if settings.scratch and (settings.size or 0) <= _MOST_FIRST_SIZE else None
        self.encoder = open_encoder(replace(settings, size=first_size), lambda: typical_side(train.images))
        self.stages = patch_stages(self.encoder, settings.cut, _STAGES, _COARSEST_PATCH)

    @abstractmethod
    def tiling(self, data: TrainingData[Regions]) -> Tiling: ...

    @abstractmethod
    def usual_views(self, data: TrainingData[Regions]) -> int:
        """Return how many tiles are learnt from without a time limit."""

    @abstractmethod
    def frames_to_score(self, data: TrainingData[Regions]) -> float:
        """Return how many frames are encoded after training."""

    @property
    def tiles_a_frame(self) -> float:
        return math.prod(self.branch.tiling.usual_frame) / self.branch.branch.size**2

    def tiles_to_score(self, data: TrainingData[Regions]) -> float:
        return self.tiles_a_scored_area * self.frames_to_score(data) * self.tiles_a_frame

    def prepare(self, data: TrainingData[Regions]) -> None:
        tiling = self.tiling(data)
        self._use(resized_encoder(self.encoder, self.job.settings, tiling.tile * tiling.stride), tiling, data)
        if not self._wants_larger(data):
            return
        try:
            larger = open_encoder(replace(self.job.settings, encoder=_LARGER, size=self.branch.branch.size))
        except RegraftError as error:
            warn(f"The fit goes on without the larger network that there is time for. {error}")
            return
        say(f"There is time for a larger network, {_LARGER}.")
        larger.round_to_float16()
        self.encoder, self.stages = larger, patch_stages(larger, None, _STAGES, _COARSEST_PATCH)
        self._use(larger, tiling, data)

    def _use(self, encoder: Encoder, tiling: Tiling, data: TrainingData[Regions]) -> None:
        self.branch = TiledBranch(Branch(encoder, self.stages, "map"), tiling)
        if self.job.budget:
            extractor = FeatureExtractor(self.job.inference)
            self.seconds_a_tile = extractor.seconds_per_image(self.branch.branch, data.train.store)

    def _wants_larger(self, data: TrainingData[Regions]) -> bool:
        """It must have time for twice the usual views. A resumed run keeps its encoder, whatever the pace is now."""
        job = self.job
        if job.pinned.keys() & {"encoder", "cut"} or job.settings.scratch:
            return False
        if job.run and (begun_with := job.run.resumed_input("encoder")):
            return begun_with != self.encoder.fingerprint()
        if not job.budget:
            return False
        tiles = (job.settings.cached_views or 2 * self.usual_views(data)) + self.tiles_to_score(data)
        return _LARGER_COST * self.seconds_a_tile * tiles <= _ENCODING_SHARE * broadcast(job.budget.left)
