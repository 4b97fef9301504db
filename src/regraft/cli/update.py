from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from regraft.cli import options
from regraft.cli.output import show_run, table_lines
from regraft.core.settings import FitSettings

_SHOWN_CLASSES = 20


@options.with_flags(FitSettings, "normal", "recall", "false_alarms", "device")
def update(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder that `fit` or `update` wrote.")],
    data: Annotated[str | None, Argument(metavar="[DATA]", help="New labelled images, as `fit` takes them.")] = None,
    labels: options.Labels = None,
    drop: Annotated[
        list[str] | None, Option(metavar="CLASS", help="A class or tag to forget. May be repeated.")
    ] = None,
    test: options.Test = None,
    unlabelled: options.Unlabelled = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    out: options.Out = "updated",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Teach a model more images, new classes or corrections, without its old images.

    With no DATA, --recall or --false-alarms only sets the threshold anew.
    """
    flags = dict(locals())
    from regraft.pipeline import preflight

    preflight.check_settings("update", FitSettings, None, settings)
    preflight.check_out(out, resume, overwrite)
    preflight.check_inputs(data, labels, test, unlabelled, model=model, device=settings["device"])

    from regraft.pipeline.reading import Request
    from regraft.pipeline.update import run_update

    updated = run_update(model, Request.of(flags), drop or ())
    assert updated.changes is not None
    lines, (header, rows) = updated.changes.summary(), updated.changes.table()
    if rows:
        lines += ["Its old images, held out, before → after:", *table_lines(header, rows[:_SHOWN_CLASSES])]
    if len(rows) > _SHOWN_CLASSES:
        lines.append(f"The report lists all {len(rows):,}.")
    changes = asdict(updated.changes) | {"corrections": [each._asdict() for each in updated.changes.corrections]}
    show_run(updated, out, json, {"changes": changes}, lines)
