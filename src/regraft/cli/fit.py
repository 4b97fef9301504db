from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import regraft
from regraft.cli import options
from regraft.cli.output import show, show_json


def fit(
    data: options.Data,
    labels: options.Labels = None,
    test: Annotated[str | None, Option(metavar="DATA", help="Labelled images to score once, at the end.")] = None,
    unlabelled: Annotated[
        str | None, Option(metavar="IMAGES", help="More images of the same kind, to learn from.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="LENGTH", help="Search for up to this long, such as 90s or 10m.")
    ] = None,
    encoder: options.Encoder = None,
    scratch: options.Scratch = False,
    cut: Annotated[str | None, Option(metavar="STAGE", help="A stage such as layer3 or block9, or pixels.")] = None,
    head: Annotated[
        str | None, Option(metavar="NAME", help="joined, linear, finetune, or one like vit-4/2, cvt-7/4 or cct-2/3x1.")
    ] = None,
    size: options.Size = None,
    epochs: options.Epochs = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    device: options.Device = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: Annotated[
        str | None, Option(metavar="NAME", help="The table's column of patients or parts, each held out whole.")
    ] = None,
    out: options.Out = "model",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Fit a classifier to labelled images, or a detector to COCO annotations.

    With no flags: DINOv2-S, with a linear head on its joined stages. With --time: the best model that the time allows.
    """
    model = regraft.fit(
        data,
        labels,
        out=out,
        test=test,
        unlabelled=unlabelled,
        time=time,
        group_column=group_column,
        image_column=image_column,
        label_column=label_column,
        recipe=recipe,
        resume=resume,
        overwrite=overwrite,
        encoder=encoder,
        scratch=scratch or None,
        cut=cut,
        head=head,
        size=size,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        device=device,
    )
    report, scores = str(Path(out, "report.html")), {"validation": model.validation, "test": model.test}
    if json:
        facts = {"model": out, "report": report, "classes": model.classes, "cut": model.cut, "head": model.head}
        show_json(facts | {name: each and asdict(each) for name, each in scores.items()})
        return
    for name, each in scores.items():
        if each:
            show(f"{name.capitalize()}{' accuracy' if hasattr(each, 'accuracy') else ''}: {each}")
    show(f"Model: {out}\nReport: {report}")
