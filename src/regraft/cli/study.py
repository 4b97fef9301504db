from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

import regraft
from regraft.cli import options
from regraft.cli.output import show, show_json, show_table
from regraft.core.settings import RunSettings


@options.with_flags(RunSettings, "device")
def study(
    name: Annotated[str | None, Argument(metavar="NAME|FILE", help="A shipped study, or a TOML file.")] = None,
    listed: Annotated[bool, Option("--list", help="Show the shipped studies.")] = False,
    scale: Annotated[str, Option(metavar="NAME", help="smoke (seconds), small, medium or paper.")] = "small",
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="Your images, or a folder with the study's data sets.")
    ] = None,
    on: Annotated[str | None, Option(metavar="DATA", help="The domains or COCO scenes to transfer to.")] = None,
    encoder: Annotated[
        str | None, Option(metavar="NAME", help="The checkpoint that some studies compare with.")
    ] = None,
    out: options.Out = "studies",
    part: Annotated[str, Option(metavar="K/N", help="Do only this machine's part of the work.")] = "1/1",
    validate: Annotated[bool, Option("--validate", help="Score on held-out training images, not the test's.")] = False,
    estimate: Annotated[bool, Option("--estimate", help="Only say how long it would take.")] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Run one of the papers' experiments, or your own, and write its table and figure."""
    if listed or name is None:
        _list(json)
        return
    result = regraft.study(
        name,
        scale=scale,
        data=data,
        on=on,
        encoder=encoder,
        out=out,
        part=part,
        validate=validate,
        estimate=estimate,
        overwrite=overwrite,
        device=settings["device"] or "auto",
    )
    if json:
        show_json(asdict(result) | {"folder": str(result.folder)})
    elif not estimate:
        show(f"{result.table}\nTable and figure: {result.folder}")


def _list(json: bool) -> None:
    from regraft.research.studies.config import read_study, shipped_studies

    layouts = {name: read_study(name, "smoke").layout for name in shipped_studies()}
    rows = [{"name": name, "title": each.title, "reproduces": each.reproduces} for name, each in layouts.items()]
    if json:
        show_json(rows)
    else:
        show_table(("Name", "Title", "Reproduces"), (list(row.values()) for row in rows), text_columns=3)
