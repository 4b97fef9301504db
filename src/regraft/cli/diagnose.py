from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import regraft
from regraft.cli import options
from regraft.cli.output import show, show_json, show_table
from regraft.core.settings import DiagnoseSettings


@options.with_flags(DiagnoseSettings)
def diagnose(
    encoders: Annotated[
        list[str], Argument(metavar="ENCODER...", help="timm or hub names, folders that `pretrain` wrote, checkpoints.")
    ],
    on: Annotated[str, Option(metavar="DATA", help="The labelled images to transfer to.")],
    seen: Annotated[str | None, Option(metavar="DATA", help="Labelled images of the pretraining classes.")] = None,
    labels: options.Labels = None,
    task: options.Task = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    out: Annotated[str | None, Option(metavar="FOLDER", help="Where to write; a new diagnosis-N if unset.")] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Rank encoders and their stages on your images."""
    from regraft.pipeline import preflight

    out = out or next(name for number in count(1) if not Path(name := f"diagnosis-{number}").exists())
    preflight.check_settings("diagnose", DiagnoseSettings, None, settings)
    preflight.check_out(out, overwrite=overwrite)
    preflight.check_inputs(on, seen, labels, task=task, device=settings["device"])

    from regraft.research.diagnosis.page import ranking_table

    diagnosis = regraft.diagnose(
        encoders,
        on,
        labels,
        task=task,
        seen=seen,
        out=out,
        image_column=image_column,
        label_column=label_column,
        group_column=group_column,
        overwrite=overwrite,
        **settings,
    )
    report = str(Path(out, "report.html"))
    if json:
        show_json(asdict(diagnosis) | {"report": report})
        return
    show_table(*ranking_table(diagnosis), text_columns=2)
    show(f"\nReport: {report}\n\n{diagnosis.recommendation}\n  {diagnosis.command}")
