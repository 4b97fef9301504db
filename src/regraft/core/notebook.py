"""HTML for a notebook to show a result with. Users' text stays text."""

from collections.abc import Iterable, Sequence
from html import escape

from regraft.core.text import printable

_MOST_ROWS = 100


def html_paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{_text(line)}</p>" for line in lines)


def html_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows[:_MOST_ROWS])
    rest = html_paragraphs([f"and {len(rows) - _MOST_ROWS:,} more"]) if len(rows) > _MOST_ROWS else ""
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{rest}"


def _text(value: object) -> str:
    return escape(printable(str(value)))
