from time import monotonic
from typing import Annotated

from typer import Option

from regraft.cli import options
from regraft.cli.output import show_run


def fit(
    data: options.Data,
    labels: options.Labels = None,
    task: options.Task = None,
    test: Annotated[str | None, Option(metavar="DATA", help="Labelled images to score once, at the end.")] = None,
    unlabelled: Annotated[
        str | None, Option(metavar="IMAGES", help="More images of the same kind, to learn from.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="LENGTH", help="Search for up to this long, such as 90s or 10m.")
    ] = None,
    normal: Annotated[
        str | None, Option(metavar="CLASS", help="The class that needs no attention, if it is not good, ok or normal.")
    ] = None,
    recall: Annotated[
        float | None, Option(metavar="SHARE", help="The share of the other classes to catch, such as 0.95.")
    ] = None,
    false_alarms: Annotated[
        float | None, Option(metavar="SHARE", help="The share of the normal class that may be flagged, such as 0.05.")
    ] = None,
    encoder: options.Encoder = None,
    scratch: options.Scratch = False,
    cut: Annotated[str | None, Option(metavar="STAGE", help="A stage such as layer3 or block9, or pixels.")] = None,
    head: Annotated[
        str | None,
        Option(metavar="NAME", help="joined, linear, patches, finetune, or one like vit-4/2, cvt-7/4 or cct-2/3x1."),
    ] = None,
    size: options.Size = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    out: options.Out = "model",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Fit a model to labelled images, and write it with a report.

    With no flags it takes seconds. With --time it searches for the most accurate model that the time allows.
    """
    started = monotonic()
    from regraft.data.tables.columns import Columns
    from regraft.pipeline import preflight
    from regraft.pipeline.reading import Request, pinned_for_fit
    from regraft.tasks.entry import LabelledData

    settings = {
        "time": time,
        "normal": normal,
        "recall": recall,
        "false_alarms": false_alarms,
        "encoder": encoder,
        "scratch": scratch or None,
        "cut": cut,
        "head": head,
        "size": size,
        "epochs": epochs,
        "batch_size": batch_size,
        "seed": seed,
        "device": device,
    }
    request = Request(
        source=LabelledData(data, labels, Columns(image_column, label_column, group_column)),
        settings=settings,
        recipe=recipe,
        task=task,
        test=test,
        unlabelled=unlabelled,
        out=out,
        resume=resume,
        overwrite=overwrite,
        started=started,
    )
    pinned_for_fit(request)
    preflight.check_out(out, resume, overwrite)
    preflight.check_inputs(data, labels, test, unlabelled, device=device)

    from regraft.pipeline.fit import run_fit

    show_run(run_fit(request), out, json, {})
