import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import regraft
from regraft.cli import options
from regraft.cli.output import show, show_json
from regraft.core.settings import RunSettings


@options.with_flags(RunSettings, "seed", "device")
def suggest(
    images: Annotated[list[str], Argument(metavar="IMAGES...", help="The images to choose from.")],
    count: Annotated[int, Option(metavar="N", help="How many to pick.")] = 50,
    model: Annotated[str | None, Option(metavar="FOLDER", help="A model fitted to what is labelled so far.")] = None,
    random: Annotated[bool, Option("--random", help="Pick at random, to check a model's accuracy.")] = False,
    out: Annotated[
        str | None, Option(metavar="FILE", help="A .csv file, in place of stdout. A contact sheet goes beside it.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Pick the images to label next.

    Gives a table to fill in, and to pass to `fit --labels`.
    """
    from regraft.pipeline import preflight

    preflight.check_inputs(preflight.lone_path(images), model=model, device=settings["device"])
    preflight.check_new_file(out, [".csv"], overwrite)

    from regraft.pipeline.suggest import write_suggestions

    files = regraft.suggest(images, count, model=model, random=random, out=out, overwrite=overwrite, **settings)
    if json:
        show_json(files)
    elif out is None:
        write_suggestions(files, sys.stdout, random)
    else:
        show(f"Table: {out}\nContact sheet: {Path(out).with_suffix('.html')}")
