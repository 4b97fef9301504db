"""The report of `distill`: the teacher and the student side by side, and the images on which they differ."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from regraft.core.text import counted, percent, significant
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.networks.runtime.timing import milliseconds, seconds_on_one_core
from regraft.report.figures import originals
from regraft.report.measures import curves, network_name
from regraft.report.page import Section, Table, left_out, write_page
from regraft.tasks.distillation import Student
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.task import Evaluation, Outputs, Task, TaskScores, outputs_of_row

_SHOWN_DIFFERENCES = 48
_HOW_SCORED = {
    "test": "Both were scored on the test images, which steered no choice.",
    "validation": "Both were scored on the validation split, which neither has learnt from.",
    "held-out": (
        "The student was scored on labelled images that its network never saw, each without its label. The teacher has "
        "learnt those labels, so its figures are the ones that its own fit stated, and its answers below come from its "
        "features with a last layer that was fitted again without the image. To compare the two directly, give --test."
    ),
    "stated": "Each has the figures from its own held-out images. To compare the two directly, give --test.",
    None: "No image could test the student, so its accuracy is unknown. Give --test, or run regraft evaluate.",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Side:
    """The teacher or the student."""

    networks: Sequence[tuple[str, int]]  # each encoder's name and image size
    seconds: float  # for one image in regraft, on one core
    megabytes: float
    scores: TaskScores | None = None
    outputs: Outputs = field(default_factory=dict)  # for the images that the two are compared on


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison:
    task: Task[Any]
    teacher: Side
    student: Side
    split: str | None  # "test", "validation", "held-out" or "stated": where the scores are from, if there are any
    images: ImageSet | None
    onnx_seconds: float | None  # the student's, if a latency was asked for

    @cached_property
    def agrees(self) -> np.ndarray:
        """Whether the two give the same answer, for each image."""
        return self.task.agreement(self.teacher.outputs, self.student.outputs)

    @property
    def agreement(self) -> float | None:
        return float(self.agrees.mean()) if self.images else None

    def to_json(self) -> dict[str, Any]:
        sides = {
            name: {
                "networks": [{"encoder": encoder, "size": size} for encoder, size in side.networks],
                "milliseconds": 1000 * side.seconds,
                "megabytes": side.megabytes,
                "scores": side.scores and asdict(side.scores),
            }
            for name, side in (("teacher", self.teacher), ("student", self.student))
        }
        onnx_milliseconds = self.onnx_seconds and 1000 * self.onnx_seconds
        return {"compared_on": self.split, "agreement": self.agreement, "onnx_milliseconds": onnx_milliseconds} | sides

    def summary(self) -> str:
        teacher, student = self.teacher, self.student
        ratio = teacher.seconds / student.seconds
        speed = f"{significant(ratio, 2)} times as fast as" if ratio > 1.1 else "no faster than"
        sentence = f"Before export, the student is {speed} its teacher"
        if not self.images or (student.scores and student.scores.lacking()):
            return f"{sentence}."
        images = counted(len(self.images), f"{self.split} image")
        return f"{sentence}, and gives the same answer for {percent(self.agreement)} of {images}."


def measured_side(model: FittedModel[Any, Any], evaluation: Evaluation[Any] | None) -> Side:
    """Return a model's networks, speed and size. Without an evaluation, it has the figures that were stated for it."""
    width, height = model.frame
    sizes = [encoder.spec.size for encoder in model.encoders]
    zoom = math.sqrt(width * height) / max(sizes)  # an encoder may read the frame in tiles
    return Side(
        networks=[(encoder.spec.origin, round(zoom * encoder.spec.size)) for encoder in model.encoders],
        seconds=seconds_on_one_core(model.network, torch.full((1, 3, height, width), 0.5)),
        megabytes=sum(tensor.nbytes for tensor in model.contents()[1].values()) / 1e6,
        scores=evaluation.scores if evaluation else model.validation,
        outputs=evaluation.outputs if evaluation else {},
    )


def compared(
    teacher: Side, student: Student, evaluation: Evaluation[Any] | None, split: str | None, onnx_seconds: float | None
) -> Comparison:
    """Set the two side by side, on the split that both were scored on, or else on the student's held-out images."""
    if evaluation and not split:  # the teacher has learnt these images, so its own answers for them would say nothing
        assert student.held_out
        held_out, scored = ([id(item) for item in own.labelled.items] for own in (student.held_out, evaluation))
        rows = np.flatnonzero(np.isin(held_out, scored))  # fewer, if only some were picked at random
        teacher = replace(teacher, outputs=outputs_of_row(student.teacher_outputs, rows))
        split = "held-out" if student.teacher_outputs else "stated"
    return Comparison(
        task=student.model.task_definition,
        teacher=teacher,
        student=measured_side(student.model, evaluation),
        split=split,
        images=evaluation.labelled if evaluation and teacher.outputs else None,
        onnx_seconds=onnx_seconds,
    )


def write_distill_page(
    path: Path, comparison: Comparison, student: Student, train: ImageSet, student_folder: Path, warnings: Sequence[str]
) -> None:
    """Write the page to `path`. `student_folder` is where the user will find the student."""
    answer, scores = comparison.summary(), comparison.student.scores
    if scores:
        if scores.lacking():
            answer += f" {scores.summary(comparison.split or '')[0]}"
        elif scores.figures():
            answer += " Its {} is {}.".format(*scores.main_figure())
        warnings = [*scores.caveats(), *warnings]
    sections = [_side_by_side(comparison), *_differences(comparison, student.model.scale)]
    if scores:
        header, rows = scores.table()
        table = Table([name.replace("_", " ").capitalize() for name in header], rows)
        sections.append(Section("The student in detail", f"On the {comparison.split} images.", table=table))
    sections += [
        _shipping(comparison, student_folder),
        _training(student),
        *left_out(train.skipped),
    ]
    write_page(path, f"regraft distill: {train.origin}", answer, sections, warnings)


def _side_by_side(comparison: Comparison) -> Section:
    sides = (comparison.teacher, comparison.student)
    teacher_figures, student_figures = (dict(side.scores.figures()) if side.scores else {} for side in sides)
    rows: list[Sequence[object]] = [
        (name[0].upper() + name[1:], teacher_figures.get(name, "unknown"), figure)
        for name, figure in student_figures.items()
    ]
    if comparison.images and (scores := comparison.student.scores):
        rows.append(("Same answer as the teacher", "", scores.stated(percent(comparison.agreement))))
    rows += [
        ("An image in regraft, on one core", *(milliseconds(side.seconds) for side in sides)),
        ("Size", *(f"{significant(side.megabytes)} MB" for side in sides)),
        (
            "Network",
            *(", ".join(f"{network_name(name)} at {size} px" for name, size in side.networks) for side in sides),
        ),
    ]
    return Section("Side by side", _HOW_SCORED[comparison.split], table=Table(("", "Teacher", "Student"), rows, 3))


def _differences(comparison: Comparison, scale: DepthScale) -> list[Section]:
    task, images = comparison.task, comparison.images
    if not images or comparison.agrees.all():
        return []
    rows = np.flatnonzero(~comparison.agrees)
    captions = {
        row: (
            f"Label: {task.label_text(images.classes[images.labels[row]]) or 'none'}",
            f"Teacher: {task.answer_text(outputs_of_row(comparison.teacher.outputs, row))}",
            f"Student: {task.answer_text(outputs_of_row(comparison.student.outputs, row))}",
        )
        for row in rows[:: -(-len(rows) // _SHOWN_DIFFERENCES)].tolist()
    }
    reading = f"They differ on {len(rows):,} of {counted(len(images), 'image')}"
    reading += f", of which {len(captions)} are shown." if len(captions) < len(rows) else "."
    reading += " More --unlabelled images like these, and more --time, bring the student closer."
    return [Section("Where they differ", reading, pictures=originals(images, captions, scale))]


def _shipping(comparison: Comparison, folder: Path) -> Section:
    reading = "The student is an ordinary model. Exported, it runs without regraft, and usually faster: "
    if comparison.onnx_seconds:
        reading += (
            f"an image took {milliseconds(comparison.onnx_seconds)} in ONNX Runtime, on one core of this machine."
        )
    else:
        reading += "this command says how fast."
    command = shlex.join(["regraft", "export", str(folder), "--portable", "--out", "student.onnx"])
    return Section("Running it elsewhere", reading, command=command)


def _training(student: Student) -> Section:
    counts, history = student.encoder_learnt, student.history
    learnt = [counted(counts.labelled, "labelled image"), counted(counts.unlabelled, "unlabelled image")]
    learnt += [counted(counts.crops, "fixed crop")] if counts.crops else []
    minutes = sum(row["seconds"] for row in history) / 60
    terms = [
        ("Its network learnt", f"the teacher's features for {', '.join(learnt)}"),
        ("Its last layer learnt", student.head_learnt),
        ("Training", f"{counted(int(history[-1]['step']), 'step')} in {minutes:.1f} minutes"),
    ]
    reading = (
        "The loss says how far the student's features are from the teacher's, and should fall. "
        "run.json, beside this page, lists every setting."
    )
    return Section("Training", reading, curves([("", None, history)]), terms=terms)
