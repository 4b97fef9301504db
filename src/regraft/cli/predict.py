import sys
from typing import Annotated, Any

from typer import Argument, Option

from regraft.cli import options
from regraft.core.settings import RunSettings


@options.with_flags(RunSettings, "device")
def predict(
    model: options.ModelFolder,
    images: Annotated[list[str], Argument(metavar="IMAGES...", help="Image files, clips, folders or Parquet.")],
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="In place of stdout: .csv or .jsonl. A detector: .json, or .csv for counts."),
    ] = None,
    every: options.Every = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add p_NAME for each class or tag.")] = False,
    draw: Annotated[
        str | None, Option(metavar="FOLDER", help="Where to draw each image with its heat map, boxes or mask.")
    ] = None,
    masks: Annotated[str | None, Option(metavar="FOLDER", help="Where to write a segmenter's masks, as PNG.")] = None,
    sort_into: Annotated[
        str | None, Option(metavar="FOLDER", help="Copy the images here, into a folder for each class or tag.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Label images with a model.

    Gives a row for each image, with its class, tags, number, score or areas. A detector gives COCO results.
    """
    from regraft.core.progress import printing_to
    from regraft.pipeline import preflight

    preflight.check_inputs(preflight.lone_path(images), model=model, device=settings["device"])
    preflight.check_new_file(out, [".csv", ".jsonl", ".json"], overwrite)

    from regraft.pipeline.predict import PredictionStream

    stream = PredictionStream(
        model,
        images,
        out=out,
        every=every,
        probabilities=probabilities,
        draw=draw,
        masks=masks,
        sort_into=sort_into,
        overwrite=overwrite,
        device=settings["device"] or "auto",
    )
    if out is None:
        with printing_to(sys.stdout):
            stream.print(sys.stdout, json)
    else:
        stream.save(stream.rows)
