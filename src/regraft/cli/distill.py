from time import monotonic
from typing import Any

from regraft.cli import options
from regraft.cli.output import show_run
from regraft.core.settings import DistillSettings


@options.with_flags(DistillSettings)
def distill(
    model: options.ModelFolder,
    data: options.Data,
    labels: options.Labels = None,
    test: options.Test = None,
    unlabelled: options.Unlabelled = None,
    recipe: options.Recipe = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    out: options.Out = "student",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Train a small, fast model to answer as a fitted one does.

    DATA holds the labelled images that MODEL was fitted to. The report compares the two models.
    """
    flags = dict(locals(), started=monotonic())
    from regraft.pipeline import preflight

    preflight.check_settings("distill", DistillSettings, recipe, settings)
    preflight.check_out(out, resume, overwrite)
    preflight.check_inputs(data, labels, test, unlabelled, model=model, device=settings["device"])

    from regraft.pipeline.distill import run_distill
    from regraft.pipeline.reading import Request

    student, comparison = run_distill(model, Request.of(flags))
    assert comparison is not None
    lines = [comparison.summary()]
    if comparison.teacher.scores and comparison.teacher.scores.figures():
        name, figure = comparison.teacher.scores.figures()[0]
        lines.insert(0, f"The teacher's {'test' if student.test else 'validation'} {name}: {figure}")
    show_run(student, out, json, comparison.to_json(), lines)
