"""The flags that several commands share. None stands for a flag that was not given."""

from typing import Annotated

from typer import Argument, Option

Data = Annotated[str, Argument(metavar="DATA", help="Class folders, a folder of splits, a table, Parquet or COCO.")]
ModelFolder = Annotated[str, Argument(metavar="MODEL", help="A folder that `fit` wrote, or its model.safetensors.")]

Task = Annotated[
    str | None, Option(metavar="NAME", help="classification, multilabel, regression, anomaly or detection.")
]
Labels = Annotated[str | None, Option(metavar="TABLE", help="A CSV table that labels the images under DATA.")]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="The table's column of images.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The table's column of labels.")]
GroupColumn = Annotated[
    str | None, Option(metavar="NAME", help="The table's column of patients or parts, whose images belong together.")
]

Encoder = Annotated[
    str | None, Option(metavar="NAME", help="A timm or hub name, a folder that `pretrain` wrote, or a checkpoint.")
]
Scratch = Annotated[bool, Option("--scratch", help="Keep the encoder's architecture, and drop its weights.")]
Size = Annotated[int | None, Option(metavar="PX", help="The side of the square that images are resized to.")]
Epochs = Annotated[int | None, Option(metavar="N", help="Passes over the images.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images a step, over all processes.")]
Seed = Annotated[int | None, Option(metavar="N", help="The seed of every random choice.")]
Recipe = Annotated[
    str | None, Option(metavar="NAME|FILE", help="A TOML file that can give every setting. Flags win over it.")
]
Device = Annotated[str | None, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]

Out = Annotated[str, Option(metavar="FOLDER", help="Where to write.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what regraft wrote to --out before.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
