"""What a run of `distill` settles by the clock: the student that meets a latency, and how much the teacher sees."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from regraft.core import cache
from regraft.core.distill_settings import DistillSettings
from regraft.core.errors import RegraftError
from regraft.core.extras import require_extra
from regraft.core.files import read_versioned, write_json
from regraft.core.progress import say
from regraft.core.run_folder import PLAN
from regraft.core.settings import DEFAULT_ENCODER
from regraft.data.copies.duplicates import stated_groups
from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.networks.encoders.encoder import POOLED, Encoder
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.pooling import SPREAD
from regraft.networks.runtime.seeds import seeded
from regraft.networks.runtime.timing import milliseconds
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.whole_image.distilling.student import MOST_REFERENCES
from regraft.tasks.whole_image.distilling.transfer_set import Counts
from regraft.tasks.whole_image.model import Model, Network, head_on
from regraft.tasks.whole_image.out_of_distribution import OutOfDistributionDetector
from regraft.tasks.whole_image.task import ImageTask

_PLAN_FORMAT = 1
_DEFAULT_SIZE = 192
_SIZES = (224, 192, 160, 128, 96, 64)
# With time to spare, the student is the default encoder. On smaller images, it is no better than a MobileNet.
_LARGER_SIZES = (126, 168, 224)
_LEAST_COST_OF_LARGER = 2  # times that of the usual student
_SPARE = 1.05  # a latency must be met with this much room, as no two measurements agree


class StudentChoice(NamedTuple):
    encoder: str
    size: int
    seconds: float = 0.0  # for one image in ONNX Runtime; measured only if a latency was asked for

    def opened(self, settings: DistillSettings) -> Encoder:
        encoder = open_encoder(replace(settings, encoder=self.encoder, size=self.size))
        for stage in (settings.cut, settings.freeze):
            encoder.stages_through(stage or encoder.stages[-1])  # a misspelt one stops before any training
        if settings.freeze == POOLED:
            raise RegraftError("Freezing every stage leaves nothing to train. Set freeze to an earlier one.")
        return encoder


class Plan(NamedTuple):
    """It is kept in the run's folder, as a resumed run must make the same choices whatever its own clock says."""

    student: StudentChoice
    counts: Counts
    teacher_seconds: float

    def write(self, folder: Path) -> None:
        parts = {"student": self.student._asdict(), "counts": self.counts._asdict()}
        write_json(folder / PLAN, {"format": _PLAN_FORMAT, **parts, "teacher_seconds": self.teacher_seconds})

    @classmethod
    def read(cls, folder: Path) -> "Plan | None":
        """Return None if the run was stopped before it had a plan."""
        if not (folder / PLAN).exists():
            return None
        stored = read_versioned(folder / PLAN, _PLAN_FORMAT)
        try:
            return cls(StudentChoice(**stored["student"]), Counts(**stored["counts"]), float(stored["teacher_seconds"]))
        except (KeyError, TypeError, ValueError):
            raise RegraftError(f"{folder / PLAN} is damaged. Start again with --overwrite, not --resume.") from None


def distilling_fingerprints(
    teacher: FittedModel[Any, Any], train: PixelStore, unlabelled: PixelStore | None
) -> dict[str, str]:
    """Return what a resumed run's inputs must match."""
    inputs = {"data": train.fingerprint(), "teacher": _weights_fingerprint(teacher)}
    if unlabelled:
        inputs["unlabelled"] = unlabelled.fingerprint()
    if any(groups := stated_groups(train)):
        inputs["groups"] = cache.fingerprint(groups)
    return inputs


def _weights_fingerprint(model: FittedModel[Any, Any]) -> str:
    digest = hashlib.sha256()
    for tensor in model._contents()[1].values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]


def choose_student(teacher: Model[Any, Any], settings: DistillSettings, pinned: Mapping[str, Any]) -> StudentChoice:
    """Unless its size is pinned, a student gets no larger images than its teacher."""
    largest = teacher._network.size
    if settings.latency is None:
        if settings.size or "encoder" not in pinned:
            return StudentChoice(settings.encoder, settings.size or min(_DEFAULT_SIZE, largest))
        return StudentChoice(settings.encoder, min(open_encoder(settings).spec.size, largest))

    require_extra("export")
    latency = settings.latency / _SPARE

    def timed(encoder: str, size: int) -> StudentChoice:
        choice = StudentChoice(encoder, size)
        seconds = _seconds(choice.opened(settings), teacher._task, settings)
        say(f"{encoder} at {size} px takes {milliseconds(seconds)} an image.")
        return choice._replace(seconds=seconds)

    sizes = [settings.size] if settings.size else [size for size in _SIZES if size <= largest] or [largest]
    best = largest_within_latency((timed(settings.encoder, size) for size in sizes), settings.latency)
    is_free = not pinned.keys() & {"encoder", "size", "scratch", "cut", "freeze"}
    if is_free and _LEAST_COST_OF_LARGER * best.seconds <= latency:
        for size in _LARGER_SIZES:
            if size > largest or (larger := timed(DEFAULT_ENCODER, size)).seconds > latency:
                break
            best = larger
    return best


def largest_within_latency(choices: Iterable[StudentChoice], latency: float) -> StudentChoice:
    """Return the first of the timed choices that is fast enough. They come from the largest to the smallest."""
    for choice in choices:
        if _SPARE * choice.seconds <= latency:
            return choice
    raise RegraftError(
        f"No student meets a latency of {milliseconds(latency)} on one core of this machine. The fastest, "
        f"{choice.encoder} at {choice.size} px, needs {milliseconds(_SPARE * choice.seconds)}. "
        "Raise --latency, or name a smaller --encoder or --size."
    )


def _seconds(encoder: Encoder, task: ImageTask, settings: DistillSettings) -> float:
    """Time a whole model of the student's shape, with an untrained head."""
    from regraft.pipeline.exporting.running import onnx_seconds  # it needs an extra

    stages = encoder.stages_through(settings.cut or encoder.stages[-1])
    spreads = [stage + SPREAD for stage in stages if task.reads_spreads and encoder.shapes[stage][1] > 1]
    branch = Branch(encoder, [*stages, *spreads])
    with seeded(0):
        head = head_on([branch], "joined", task.output_count)
        references = torch.rand(MOST_REFERENCES, sum(encoder.shapes[stage][0] for stage in stages))
    detector = OutOfDistributionDetector.fitted(references, range(len(stages)))
    network = Network([branch], head, task.new_calibration(), detector)
    return onnx_seconds(network, [*task.output_names, "unfamiliar"], branch.size, branch.size)
