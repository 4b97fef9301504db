"""Gathering what the report of `distill` shows, so that the page itself is given only plain results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from regraft.core.run_folder import REPORT, RunFolder
from regraft.data.store import PixelStore
from regraft.networks.runtime.timing import seconds_on_one_core
from regraft.report.distill_page import Comparison, Side, write_distill_page
from regraft.tasks.task import Evaluation
from regraft.tasks.whole_image.distilling.student import Student
from regraft.tasks.whole_image.distilling.transfer_set import TransferSet
from regraft.tasks.whole_image.model import Model
from regraft.train.loop import History

Evaluations = Mapping[str, Evaluation[Any, Any]]  # by "held-out", "validation" or "test"


def measured_side(model: Model[Any, Any]) -> Side:
    """Return a model's networks, speed and size."""
    network = model._network
    return Side(
        networks=[(branch.encoder.spec.origin, branch.size) for branch in network.branches],
        seconds=seconds_on_one_core(network, torch.full((1, 3, network.size, network.size), 0.5)),
        megabytes=sum(tensor.nbytes for tensor in model._contents()[1].values()) / 1e6,
    )


def compared(
    teacher: Model[Any, Any],
    teacher_side: Side,
    teacher_evaluations: Evaluations,
    student: Student,
    evaluations: Evaluations,
    onnx_seconds: float | None,
) -> Comparison:
    """Set the two side by side, on the images that are furthest from training."""
    student_side, images = measured_side(student.model), None
    split = next((name for name in ("test", "validation", "held-out") if name in evaluations), None)
    if split:
        ours, theirs = evaluations[split], teacher_evaluations.get(split)
        student_side, images = replace(student_side, scores=ours.scores, outputs=ours.outputs), ours.labelled
        if theirs:
            teacher_side = replace(teacher_side, scores=theirs.scores, outputs=theirs.outputs)
        else:  # the teacher has learnt these images, so its own answers for them would say nothing
            teacher_side = replace(teacher_side, scores=teacher.validation, outputs=student.surrogate_outputs)
    return Comparison(
        task=teacher._task,
        teacher=teacher_side,
        student=student_side,
        split=split,
        images=images,
        onnx_seconds=onnx_seconds,
    )


def write_report(
    run: RunFolder,
    comparison: Comparison,
    train: PixelStore,
    transfer: TransferSet,
    history: History,
    warnings: Sequence[str],
) -> None:
    write_distill_page(
        run.path / REPORT,
        comparison,
        train=train,
        counts=transfer.counts,
        held_out=len(transfer.held_out),
        student_folder=run.out,
        history=history,
        warnings=warnings,
    )
