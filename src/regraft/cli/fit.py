from time import monotonic
from typing import Any

from regraft.cli import options
from regraft.cli.output import show_run
from regraft.core.settings import FitSettings


@options.with_flags(FitSettings)
def fit(
    data: options.Data,
    labels: options.Labels = None,
    task: options.Task = None,
    test: options.Test = None,
    unlabelled: options.Unlabelled = None,
    recipe: options.Recipe = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    out: options.Out = "model",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Fit a model to labelled images, and write it with a report.

    With no flags it takes seconds. With --time it searches for the most accurate model that the time allows.
    """
    flags = dict(locals(), started=monotonic())
    from regraft.pipeline import preflight
    from regraft.pipeline.reading import Request, pinned_for_fit

    request = Request.of(flags)
    pinned_for_fit(request)
    preflight.check_out(out, resume, overwrite)
    preflight.check_inputs(data, labels, test, unlabelled, device=settings["device"])

    from regraft.pipeline.fit import run_fit

    show_run(run_fit(request), out, json, {})
