"""`distill`: a fitted model and its images in, a small and fast model out."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from regraft.core.errors import RegraftError
from regraft.core.extras import require_extra
from regraft.core.files import PathLike, read_versioned, write_json
from regraft.core.keywords import DistillKeywords
from regraft.core.processes import on_first_process
from regraft.core.progress import collected_warnings, say
from regraft.core.recipes import pinned_settings
from regraft.core.run_folder import PLAN, REPORT
from regraft.core.settings import DistillSettings
from regraft.data.sources import Data, training_split
from regraft.data.store import build_store
from regraft.networks.augment.presets import preset_named
from regraft.networks.encoders.model_files import checksum_of
from regraft.networks.runtime.timing import milliseconds
from regraft.pipeline.comparison import Comparison, compared, measured_side, write_distill_page
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.pipeline.reading import Request, read_images, read_labels
from regraft.pipeline.running import score_and_save, started_job, training_data
from regraft.tasks.distillation import Counts, Distillation, StudentChoice
from regraft.tasks.entry import Ability
from regraft.tasks.fitted_model import FittedModel

_TIMED_DEFAULTS = {"cached_views": 16, "epochs": 40}  # these are upper limits, for a machine that has time to spare
_PLAN_FORMAT = 1


def distill(
    model: ModelOrFolder,
    data: Data,
    labels: object = None,
    *,
    out: PathLike | None = None,
    unlabelled: Data = None,
    test: Data = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    groups: Iterable[object] | None = None,
    recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Unpack[DistillKeywords],
) -> Any:
    """Train a small, fast model, the student, to answer as a fitted one does, the teacher.

    Args:
        model: The teacher, or its folder: a model of classes, tags, a number or anomalies.
        data, labels: The labelled images that it was fitted to, in any form that `fit` takes.
        out: The folder to write the student and its report to. Without it, nothing is written.
        unlabelled: More images of the same kind. The more there are, the closer the student comes to the teacher.
        test: Labelled images to score both models on. They steer no choice.
        image_column, label_column: A table's columns, where their names leave it unclear.
        group_column: A table's column of patients or parts. The images of each are held out together.
        groups: The same for images in memory: a patient or part for each.
        recipe: A TOML file of settings. Keywords win over it.
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.
        **settings: Any setting of docs/distilling.md. The usual ones are `time`, such as "10m"; and either `latency`,
            such as "10ms", or `encoder` and `size`.

    Returns:
        The student, an ordinary model of the teacher's task. Its `validation` and `test` hold its own scores.

    Raises:
        RegraftError: The model is a detector, the data does not suit it, or no student meets the latency.

    >>> import regraft
    >>> student = regraft.distill("model", "photos/train", encoder="resnet10-narrow", scratch=True, epochs=1)
    >>> student.classes
    ('across', 'checks', 'down')
    """
    return run_distill(model, Request.of(locals()))[0]


def run_distill(model: ModelOrFolder, request: Request) -> tuple[FittedModel[Any, Any], Comparison | None]:
    """Return the student, and the comparison of its report if it has one."""
    pinned = pinned_settings("distill", DistillSettings, request.recipe, request.settings)
    settings = DistillSettings.from_layers(_TIMED_DEFAULTS if "time" in pinned else {}, pinned)
    preset_named(settings.augment)  # a misspelt one stops before any work
    if settings.latency:
        require_extra("export")
    with started_job(request, pinned, settings, model) as job, collected_warnings() as warnings:
        teacher, run = opened(model, str(job.fabric.device)), job.run
        entry = teacher.task_definition.entry
        entry.require(Ability.DISTILL)
        if not entry.takes(request.source):
            raise RegraftError(f"This data does not suit a {entry.model_kind}. Give it {entry.labels_needed}.")
        labels = read_labels(request, [entry])
        say(labels.understood)
        distillation: Distillation[Any] = entry.imported("distillation")(job, teacher)
        task, train = distillation.for_training(training_split(labels.splits))
        images = read_images(
            request,
            labels,
            train,
            task.classes,
            distillation.label_settings,
            lambda _name, _scale, own: build_store(own, distillation.side, teacher.scale),
        )
        data = training_data(task, images, labels.unlabelled, distillation.most_unlabelled, settings.seed)
        distillation.check(data)
        if not labels.unlabelled:
            say("A student comes closer to its teacher with more images. They need no labels: see --unlabelled.")

        plan, inputs = None, data.fingerprints() | {"teacher": checksum_of(teacher.contents()[1].values())[:32]}
        if run and request.resume:
            run.begin("distill", settings, **inputs)
            plan = on_first_process(lambda: _Plan.read(run.path))
        choice = plan.student if plan else on_first_process(lambda: _chosen(distillation))
        if run and not request.resume:  # only now, so that --out stays free if no such student can be had
            run.begin("distill", settings, **inputs)
        say(f"Distilling into {choice.encoder} at {choice.size} px.")

        # All that the teacher has to do comes first, so that the student can have whatever time is left.
        split = next(reversed(images.scored), None)
        teacher_side = run and measured_side(teacher, teacher.evaluation(images.scored[split]) if split else None)
        started, budget = time.monotonic(), job.budget
        targets = distillation.ask_teacher(data, choice, plan.counts if plan else None)
        seconds = time.monotonic() - started
        if plan:  # the teacher's features may have come from the cache, but were paid for
            budget = budget and budget.less(max(0, plan.teacher_seconds - seconds))
        elif run:
            on_first_process(lambda: _Plan(choice, targets.counts, seconds).write(run.path))

        student = distillation.train(data, choice, targets, budget)
        evaluation = score_and_save(job, student.model, student.held_out, images.scored)
        if not (run and teacher_side):
            return student.model, None
        comparison = compared(teacher_side, student, evaluation, split, choice.seconds or None)
        on_first_process(
            lambda: write_distill_page(run.path / REPORT, comparison, student, images.train.labelled, run.out, warnings)
        )
    return student.model, comparison


def _chosen(distillation: Distillation[Any]) -> StudentChoice:
    def timed(choice: StudentChoice) -> StudentChoice:
        from regraft.pipeline.exporting.running import onnx_seconds  # it needs an extra

        seconds = onnx_seconds(distillation.untrained(choice))
        say(f"{choice.encoder} at {choice.size} px takes {milliseconds(seconds)} an image.")
        return choice._replace(seconds=seconds)

    return distillation.choose(timed)


class _Plan(NamedTuple):
    """What a run has settled by the clock. A resumed run must make the same choices, whatever its own clock says."""

    student: StudentChoice
    counts: Counts
    teacher_seconds: float

    def write(self, folder: Path) -> None:
        parts = {"student": self.student._asdict(), "counts": self.counts._asdict()}
        write_json(folder / PLAN, {"format": _PLAN_FORMAT, **parts, "teacher_seconds": self.teacher_seconds})

    @classmethod
    def read(cls, folder: Path) -> "_Plan | None":
        """Return None if the run was stopped before it had a plan."""
        if not (folder / PLAN).exists():
            return None
        stored = read_versioned(folder / PLAN, _PLAN_FORMAT)
        try:
            return cls(StudentChoice(**stored["student"]), Counts(**stored["counts"]), float(stored["teacher_seconds"]))
        except (KeyError, TypeError, ValueError):
            raise RegraftError(f"{folder / PLAN} is damaged. Start again with --overwrite, not --resume.") from None
