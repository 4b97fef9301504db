from typing import Annotated, Any, cast

from typer import Argument, Option

import regraft
from regraft.cli import options
from regraft.core.settings import EncoderSettings


@options.with_flags(EncoderSettings, "encoder", "size", "device")
def label(
    images: Annotated[str, Argument(metavar="IMAGES", help="A folder of images or clips, or one clip.")],
    out: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="By default labels.csv, boxes.json or the folder masks. If it exists, labelling goes on from it.",
        ),
    ] = None,
    classes: Annotated[str, Option(metavar="A,B", help="Names to start with. More can be added on the page.")] = "",
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="classification, multilabel for tags, detection for boxes, or segmentation for strokes.",
        ),
    ] = None,
    model: Annotated[str | None, Option(metavar="FOLDER", help="A model whose answers you want to review.")] = None,
    every: options.Every = "1s",
    words: Annotated[
        bool | None,
        Option(
            "--words/--no-words",
            help="Find images by the classes' names and by a search, with an 800 MB download. On unless you name an "
            "--encoder.",
        ),
    ] = None,
    port: Annotated[int, Option(metavar="N", help="The port on this machine. 0 takes any free one.")] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the page's address.")] = False,
    **settings: Any,
) -> None:
    """Label images on a page in your browser.

    A model learns as you go, and offers labels to accept. Gives the labels for `fit --labels`. Ctrl-C ends it.
    """
    regraft.label(
        images,
        out,
        classes=classes,
        task=cast(Any, task),
        model=model,
        words=words,
        every=cast(str, every),
        port=port,
        browser=not no_browser,
        **settings,
    )
