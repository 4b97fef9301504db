"""Results on stdout, from the first process only."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from regraft.core.text import printable


def show(text: str) -> None:
    from regraft.core.progress import is_first_process

    if is_first_process():
        print(printable(text))


def show_json(content: object) -> None:
    show(json.dumps(content, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    for line in table_lines(header, rows, text_columns):
        show(line)


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> Iterator[str]:
    """Yield aligned columns: the first `text_columns` to the left, and the others to the right."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(
            cell.ljust(widths[column]) if column < text_columns else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        )


def show_run(model: Any, out: str, as_json: bool, facts: Mapping[str, Any], lines: Sequence[str] = ()) -> None:
    """Print what `fit` or `distill` has made. `facts` add to the JSON, and `lines` to the text."""
    file, report = str(Path(out, "model.safetensors")), str(Path(out, "report.html"))
    scores, point = {"validation": model.validation, "test": model.test}, model.operating_point
    if as_json:
        places = {"model": out, "model_file": file, "report": report}
        kind = {"task": model.task, "classes": model.classes, "cut": model.cut, "head": model.head}
        measured = scores | ({"operating_point": point} if point else {})
        show_json(places | kind | {name: own and asdict(own) for name, own in measured.items()} | dict(facts))
        return
    for split, own in scores.items():
        for line in [*own.summary(split), *(own.caveats() if own is (model.test or own) else ())] if own else ():
            show(line)
    for line in [*(point.summary() if point else ()), *lines, f"Model: {out}", f"Report: {report}"]:
        show(line)
    show(f"To pass the model on, send only {file}. The rest of that folder shows your images and their names.")
