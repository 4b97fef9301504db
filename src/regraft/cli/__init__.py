"""The command line: flags in, text out. Each command imports its work only when it runs."""

import sys
from typing import Annotated

import typer

import regraft
from regraft.cli import (
    cache,
    check,
    diagnose,
    distill,
    evaluate,
    export,
    fit,
    label,
    predict,
    pretrain,
    serve,
    study,
    suggest,
    update,
)
from regraft.core.allocator import collect_garbage_less_often, keep_freed_memory
from regraft.core.errors import RegraftError
from regraft.core.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    label.label,
    fit.fit,
    predict.predict,
    serve.serve,
    evaluate.evaluate,
    suggest.suggest,
    update.update,
    distill.distill,
    pretrain.pretrain,
    diagnose.diagnose,
    study.study,
    check.check,
    export.export,
    cache.cache,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"regraft {regraft.__version__}")
        raise typer.Exit


@app.callback()
def _regraft(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Teach a model to sort your images from a few examples. Start with: regraft fit photos/"""


def main() -> None:
    keep_freed_memory()
    collect_garbage_less_often()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app(prog_name="regraft")
    except (RegraftError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except SystemExit as exit:
        if exit.code == 130 and {"fit", "update", "distill", "pretrain"} & set(sys.argv[1:2]):
            print("Stopped. Repeat the command with --resume to go on.", file=sys.stderr)
        if exit.code == 130 and sys.argv[1:2] == ["study"]:
            print("Stopped. Repeat the command to go on.", file=sys.stderr)
        raise
