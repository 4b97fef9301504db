"""The flags that several commands share. None stands for a flag that was not given."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from typer import Argument, Option

from regraft.core.declaring import Declaration, Settings

Command = Callable[..., None]

Data = Annotated[str, Argument(metavar="DATA", help="Class folders, splits, a table, Parquet, masks or boxes.")]
ModelFolder = Annotated[str, Argument(metavar="MODEL", help="A folder that `fit` wrote, or its model.safetensors.")]

Task = Annotated[
    str | None,
    Option(metavar="NAME", help="classification, multilabel, regression, anomaly, segmentation or detection."),
]
Labels = Annotated[
    str | None, Option(metavar="TABLE", help="A CSV table or a folder of masks that labels the images under DATA.")
]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="The table's column of images.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The table's column of labels.")]
GroupColumn = Annotated[
    str | None, Option(metavar="NAME", help="The table's column of patients or parts, whose images belong together.")
]

Test = Annotated[str | None, Option(metavar="DATA", help="Labelled images to score once, at the end.")]
Unlabelled = Annotated[str | None, Option(metavar="IMAGES", help="More images of the same kind, to learn from.")]

Every = Annotated[str | None, Option(metavar="TIME", help="The time between the frames taken of a clip, such as 0.5s.")]

Recipe = Annotated[
    str | None, Option(metavar="NAME|FILE", help="A TOML file that can give every setting. Flags win over it.")
]

Out = Annotated[str, Option(metavar="FOLDER", help="Where to write.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what regraft wrote to --out before.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]


def with_flags(kind: type[Settings], *only: str) -> Callable[[Command], Command]:
    """Return a decorator that gives a command's `**settings` the flags that are declared for them, or `only` some."""

    def add_flags(command: Command) -> Command:
        hints = get_type_hints(kind)
        flags = [
            _flag(name, declared, hints[name])
            for name, declared in kind.declarations().items()
            if declared.flag is not None and (name in only or not only)
        ]
        own = [each for each in signature(command).parameters.values() if each.kind != Parameter.VAR_KEYWORD]
        command.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return add_flags


def _flag(name: str, declared: Declaration, hint: Any) -> Parameter:
    choices = get_args(hint) if get_origin(hint) is Literal else ()
    text = declared.meaning + (f" One of {', '.join(choices)}." if choices else "")
    kind: Any = next((each for each in (bool, int) if each in (hint, *get_args(hint))), str)
    kind = float if declared.flag == "SHARE" else kind
    option = Option(f"--{name.replace('_', '-')}", metavar=declared.flag or None, help=text, show_default=False)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])
