"""`distill` for an anomaly model: read the images, train the student's encoder, fit its head, and compare the two."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from regraft.core.distill_settings import DistillSettings
from regraft.core.errors import RegraftError
from regraft.core.extras import require_extra
from regraft.core.processes import on_first_process
from regraft.core.progress import say
from regraft.core.run_folder import REPORT, RunFolder
from regraft.core.settings import FitSettings
from regraft.data.folds import Folds
from regraft.data.image_set import ImageSet
from regraft.data.sources import training_split
from regraft.data.store import PixelStore
from regraft.features.branch import Branch
from regraft.features.tiled import TiledBranch
from regraft.features.tiling import Tiling
from regraft.networks.encoders.encoder import Encoder
from regraft.networks.encoders.opening import open_encoder, resized_encoder
from regraft.networks.patches import AnomalyHead, patch_side, patch_stages
from regraft.networks.runtime.inference import Inference
from regraft.networks.runtime.seeds import seeded
from regraft.networks.runtime.timing import milliseconds, seconds_on_one_core
from regraft.pipeline.distill_plan import Plan, StudentChoice, distilling_fingerprints, largest_within_latency
from regraft.pipeline.fit_data import read_splits, scored_splits, unlabelled_sample
from regraft.pipeline.fit_request import FitRequest
from regraft.report.distill_page import Comparison, Side, write_distill_page
from regraft.tasks.anomaly.fitting import thumbnails_and_folds
from regraft.tasks.anomaly.learner import AnomalyContext, fit_anomaly_model
from regraft.tasks.anomaly.model import AnomalyModel, AnomalyNetwork
from regraft.tasks.anomaly.patch_distillation import PatchDistillation
from regraft.tasks.anomaly.patch_targets import MOST_FRAMES, PatchCrops, patch_targets
from regraft.tasks.anomaly.task import AnomalyOutputs
from regraft.tasks.task import Evaluation
from regraft.tasks.whole_image.distilling.transfer_set import Counts
from regraft.train.launching import Fabric
from regraft.train.loop import Loop

_MEMORY_SIZE = 2048  # with more, comparing the patches would take longer than the student's encoder
_ZOOMS = (1, 0.75, 0.5, 0.35, 0.25)  # of the teacher's frame, that a latency chooses among
_LEAST_SIZE = 32
_TEACHER_SHARE = 0.35  # of the time
_TRAINING_SHARE = 0.6  # of what is left after that


def distill_anomalies(
    teacher: AnomalyModel,
    request: FitRequest,
    settings: DistillSettings,
    *,
    fabric: Fabric,
    run: RunFolder | None,
    warnings: Sequence[str],
) -> tuple[AnomalyModel, Comparison | None]:
    alarm, budget = teacher._task.alarm, request.budget
    task_type, splits = read_splits(request)
    asked = FitSettings(normal=alarm.normal, recall=alarm.recall, false_alarms=alarm.false_alarms)
    task, images = task_type.for_training(training_split(splits), asked)
    train, folds = thumbnails_and_folds(task, images, request.source.columns.group, teacher._scale)
    scored = scored_splits(task, splits, train)
    unlabelled = splits.get("unlabelled") and unlabelled_sample(
        splits["unlabelled"], FitSettings(seed=settings.seed), train, *scored.values(), most=MOST_FRAMES
    )

    pretrained = open_encoder(replace(settings, size=None))
    stages = patch_stages(pretrained, settings.cut)
    fingerprints, plan = distilling_fingerprints(teacher, train, unlabelled or None), None
    if run and request.resume:
        run.begin("distill", settings, **fingerprints)
        plan = on_first_process(lambda: Plan.read(run.path))
    choice = plan.student if plan else on_first_process(lambda: _choice(teacher, pretrained, settings))
    if run and not request.resume:  # only now, so that --out stays free if no such student can be had
        run.begin("distill", settings, **fingerprints)
    say(f"Distilling into {choice.encoder} at {choice.size} px.")

    # The teacher's work comes first, so that the student can have whatever time is left.
    compared_on = list(scored)[-1] if scored else None
    theirs = teacher._evaluate(scored[compared_on]) if compared_on else None
    was_shown, shown = _shown(train, folds, unlabelled or None, settings.seed)
    started = time.monotonic()
    if plan:
        targets = patch_targets(teacher, shown.subset(np.arange(sum(plan.counts))), None)
    else:
        targets = patch_targets(teacher, shown, budget and budget.less((1 - _TEACHER_SHARE) * budget.left))
    labelled = min(len(targets.frames), int(was_shown.sum()))
    counts = Counts(labelled, len(targets.frames) - labelled, 0)
    if run and not plan:
        on_first_process(lambda: Plan(choice, counts, time.monotonic() - started).write(run.path))

    zoom, stride = choice.size / _size_of(teacher), patch_side(pretrained, stages[0])
    crops = PatchCrops(targets, zoom, stride, settings.seed, fabric.device)
    encoder = resized_encoder(pretrained, settings, crops.side)
    with seeded(settings.seed, 1):
        width = targets.features[0].shape[2]
        objective = PatchDistillation(
            encoder, stages, width, projector=settings.projector, is_pretrained=not settings.scratch
        )
    training_budget = budget and budget.less((1 - _TRAINING_SHARE) * budget.left)
    is_pinned = "batch_size" in request.pinned
    history = Loop(objective, crops, settings, fabric, run, pinned_batch=is_pinned, budget=training_budget).train()

    student, ours, _ = fit_anomaly_model(
        AnomalyContext(
            settings=FitSettings(encoder=choice.encoder, size=choice.size, cut=settings.cut, seed=settings.seed),
            pinned={},
            fabric=fabric,
            inference=Inference.on(fabric.device, settings.precision),
            run=run,
            budget=budget,
            task=task,
            train=train,
            folds=folds,
            encoder=encoder,
            images_to_score=sum(map(len, scored.values())),
            memory_size=_MEMORY_SIZE,
            was_shown=was_shown,
        )
    )
    for name, store in scored.items():
        ours = student._evaluate(store)
        setattr(student, name, ours.scores)
    if not run:
        return student, None

    comparison = Comparison(
        task=task,
        teacher=_side(teacher, theirs),
        student=_side(student, ours if theirs else None),
        split=compared_on or "stated",
        images=ours.labelled if theirs else None,
        onnx_seconds=choice.seconds or None,
    )
    on_first_process(lambda: student._write(run.path))
    on_first_process(
        lambda: write_distill_page(
            run.path / REPORT,
            comparison,
            train=train,
            counts=counts._replace(labelled=len(train)),
            held_out=len(train) - labelled,
            student_folder=run.out,
            history=history,
            warnings=warnings,
        )
    )
    return student, comparison


def _shown(train: PixelStore, folds: Folds, unlabelled: PixelStore | None, seed: int) -> tuple[np.ndarray, ImageSet]:
    """Return which training images the encoder may see, and those followed by the unlabelled ones."""
    rows = folds.split(0.5, seed)[0]
    rows = rows[~np.isin(folds.groups[rows], folds.groups[folds.strata > 0])]
    rows = np.random.default_rng(seed).permutation(rows)[:MOST_FRAMES]
    parts = [train.images.subset(rows), *([unlabelled.images] if unlabelled else [])]
    if not sum(map(len, parts)):
        raise RegraftError("Every normal image shares a group with a defect. Name more images with --unlabelled.")
    was_shown = np.isin(folds.groups, folds.groups[rows])
    return was_shown, ImageSet.joined(parts, train.images.origin)


def _size_of(model: AnomalyModel) -> int:
    """Return the side of a square with the area of the model's frame."""
    return round(math.sqrt(math.prod(model._network.branch.tiling.usual_frame)))


def _choice(teacher: AnomalyModel, encoder: Encoder, settings: DistillSettings) -> StudentChoice:
    """A student sees as much detail as its teacher, unless a latency forbids it."""
    if settings.latency is None:
        return StudentChoice(settings.encoder, settings.size or _size_of(teacher))
    require_extra("export")
    from regraft.pipeline.exporting.running import onnx_seconds

    def timed(size: int) -> StudentChoice:
        stages, (width, height) = patch_stages(encoder, settings.cut), teacher._network.branch.tiling.usual_frame
        tiling = Tiling.planned(size, width / height, patch_side(encoder, stages[0]))
        branch = TiledBranch(
            Branch(resized_encoder(encoder, settings, tiling.tile * tiling.stride), stages, "map"), tiling
        )
        head = AnomalyHead(sum(branch.widths), _MEMORY_SIZE, pools_all=False)
        seconds = onnx_seconds(AnomalyNetwork(branch, head), ["score", "map"], *tiling.usual_frame[::-1])
        say(f"{settings.encoder} at {size} px takes {milliseconds(seconds)} an image.")
        return StudentChoice(settings.encoder, size, seconds)

    sizes = [settings.size] if settings.size else [max(_LEAST_SIZE, round(zoom * _size_of(teacher))) for zoom in _ZOOMS]
    return largest_within_latency(map(timed, dict.fromkeys(sizes)), settings.latency)


def _side(model: AnomalyModel, evaluation: Evaluation[ImageSet, AnomalyOutputs] | None) -> Side:
    """Without images to compare the two on, each has the figures that were stated for it."""
    branch, outputs = model._network.branch, evaluation and evaluation.outputs
    return Side(
        networks=[(branch.branch.encoder.spec.origin, _size_of(model))],
        seconds=seconds_on_one_core(model._network, torch.full((1, 3, *branch.tiling.usual_frame[::-1]), 0.5)),
        megabytes=sum(tensor.nbytes for tensor in model._contents()[1].values()) / 1e6,
        scores=evaluation.scores if evaluation else model.validation,
        outputs={"score": outputs.scores, "defect": outputs.scores > outputs.threshold} if outputs else {},
    )
