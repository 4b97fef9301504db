from time import monotonic
from typing import Annotated

from typer import Option

from regraft.cli import options
from regraft.cli.output import show_run


def distill(
    model: options.ModelFolder,
    data: options.Data,
    labels: options.Labels = None,
    unlabelled: Annotated[
        str | None, Option(metavar="IMAGES", help="More images of the same kind. The more, the better the student.")
    ] = None,
    test: Annotated[str | None, Option(metavar="DATA", help="Labelled images to score both models on.")] = None,
    time: Annotated[str | None, Option(metavar="LENGTH", help="Take up to this long, such as 10m.")] = None,
    latency: Annotated[
        str | None, Option(metavar="LENGTH", help="The most that an image may take on one core, such as 10ms.")
    ] = None,
    encoder: options.Encoder = None,
    scratch: options.Scratch = False,
    size: options.Size = None,
    cut: Annotated[str | None, Option(metavar="STAGE", help="The student's last stage, such as stage5.")] = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    out: options.Out = "student",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Train a small, fast model to answer as a fitted one does.

    DATA holds the labelled images that MODEL was fitted to. The report compares the two models.
    """
    started = monotonic()
    from regraft.core.distill_settings import DistillSettings
    from regraft.pipeline import preflight

    settings = {"time": time, "latency": latency, "encoder": encoder, "scratch": scratch or None, "size": size}
    settings |= {"cut": cut, "epochs": epochs, "batch_size": batch_size, "seed": seed, "device": device}
    preflight.check_settings("distill", DistillSettings, recipe, settings)
    preflight.check_out(out, resume, overwrite)
    preflight.check_inputs(data, labels, test, unlabelled, model=model, device=device)

    from regraft.data.tables.columns import Columns
    from regraft.pipeline.distill import run_distill
    from regraft.pipeline.reading import Request
    from regraft.tasks.entry import LabelledData

    request = Request(
        source=LabelledData(data, labels, Columns(image_column, label_column, group_column)),
        settings=settings,
        recipe=recipe,
        test=test,
        unlabelled=unlabelled,
        out=out,
        resume=resume,
        overwrite=overwrite,
        started=started,
    )
    student, comparison = run_distill(model, request)
    assert comparison is not None
    lines = [comparison.summary()]
    if comparison.teacher.scores and comparison.teacher.scores.figures():
        name, figure = comparison.teacher.scores.figures()[0]
        lines.insert(0, f"The teacher's {'test' if student.test else 'validation'} {name}: {figure}")
    show_run(student, out, json, comparison.to_json(), lines)
