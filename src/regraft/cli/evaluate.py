from dataclasses import asdict
from typing import Any

import regraft
from regraft.cli import options
from regraft.cli.output import show, show_json, show_table
from regraft.core.settings import RunSettings


@options.with_flags(RunSettings, "device")
def evaluate(
    model: options.ModelFolder,
    data: options.Data,
    labels: options.Labels = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Score a model on labelled images, or a detector on COCO annotations."""
    from regraft.pipeline import preflight

    preflight.check_inputs(data, labels, model=model, device=settings["device"])
    scores = regraft.evaluate(
        model,
        data,
        labels,
        image_column=image_column,
        label_column=label_column,
        group_column=group_column,
        device=settings["device"] or "auto",
    )
    if json:
        show_json(asdict(scores))
        return
    show("\n".join([*scores.summary(), *scores.caveats(), ""]))
    show_table(*scores.table())
