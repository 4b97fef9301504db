"""Results on stdout, from the first process only."""

import json
from collections.abc import Iterable, Sequence

from regraft.core.text import printable


def show(text: str) -> None:
    from regraft.core.progress import is_first_process

    if is_first_process():
        print(printable(text))


def show_json(content: object) -> None:
    show(json.dumps(content, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """Print aligned columns: the first `text_columns` to the left, and the others to the right."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [
            cell.ljust(widths[column]) if column < text_columns else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        show("  ".join(padded))
