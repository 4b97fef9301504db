"""`regraft check`: its flags, and its result as text."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from regraft.cli import options
from regraft.cli.output import show, show_json, show_table
from regraft.core.errors import RegraftError
from regraft.core.settings import FitSettings

if TYPE_CHECKING:
    from regraft.data.inventory import Contents

_LISTED_CLASSES = 50
_LISTED_ITEMS = 10


@options.with_flags(FitSettings)
def check(
    data: options.Data,
    labels: options.Labels = None,
    task: options.Task = None,
    test: options.Test = None,
    unlabelled: options.Unlabelled = None,
    recipe: options.Recipe = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    group_column: options.GroupColumn = None,
    out: Annotated[str | None, Option(metavar="FOLDER", help="Where `fit` would write. Nothing is written.")] = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Say how the data is read, what is in it, and what is wrong with it.

    It takes the flags of `fit`, and fails if that would stop. --json lists every file.
    """
    flags = dict(locals())
    from regraft.pipeline.check import run_check
    from regraft.pipeline.reading import Request

    checked = run_check(Request.of(flags))
    if json:
        show_json(asdict(checked))
    else:
        show(f"{checked.understood}\n")
        _show_contents(checked.splits)
        if checked.unused:
            _show_list("Not used:", checked.unused)
        for finding in checked.findings:
            _show_list(f"{finding.split}: {finding.problem} {finding.cure}".rstrip(), finding.items)
        if not (checked.findings or checked.error):
            show("\nNo faults found.")
    if checked.error:
        raise RegraftError(checked.error)


def _show_contents(splits: Mapping[str, "Contents"]) -> None:
    rows = []
    for name, contents in splits.items():
        sizes = [f"{width}×{height}" for width, height in contents.sizes.values()] or ["–"] * 3
        rows.append((name, contents.images, contents.unlabelled, len(contents.classes), *sizes))
    show_table(("split", "images", "unlabelled", "classes", "smallest", "median", "largest"), rows)
    classes = list(dict.fromkeys(name for contents in splits.values() for name in contents.classes))
    if classes:
        show("")
        counts = [(name, *(contents.classes.get(name, 0) for contents in splits.values())) for name in classes]
        show_table(("class", *splits), counts[:_LISTED_CLASSES])
        _show_rest(len(classes) - _LISTED_CLASSES)


def _show_list(title: str, items: Sequence[str]) -> None:
    show(f"\n{title}")
    for item in items[:_LISTED_ITEMS]:
        show(f"  {item}")
    _show_rest(len(items) - _LISTED_ITEMS)


def _show_rest(count: int) -> None:
    if count > 0:
        show(f"  and {count:,} more, which --json lists")
