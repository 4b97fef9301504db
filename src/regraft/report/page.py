"""The one page that every report is: an answer, then sections of evidence. It needs no other file, and no script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from regraft.core.files import write_bytes
from regraft.core.text import printable
from regraft.report.figures import Figure, Picture

_LISTED_FILES = 500


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    text_columns: int = 1
    shown: int = 20  # the rest is folded away


@dataclass(frozen=True)
class Matrix:
    names: Sequence[str]
    counts: Sequence[Sequence[int]]
    totals: Sequence[int]  # of each row, the columns that are left out included


@dataclass(frozen=True)
class Section:
    title: str
    reading: str  # one line on how to read it
    figures: Sequence[Figure] = ()
    table: Table | None = None
    matrix: Matrix | None = None
    pictures: Sequence[Picture] = ()
    terms: Sequence[tuple[str, str]] = ()
    command: str = ""
    in_pairs: bool = False  # pictures that are large, two to a row


@dataclass(frozen=True)
class Report:
    """A task's part of a run's report. Its four texts are the first screen, for a reader new to machine learning."""

    answer: str  # one sentence on how good the model is
    sections: Sequence[Section]
    tables: Mapping[str, Table] = field(default_factory=dict)  # CSV files that go beside the page, by name
    certainty: str = ""  # what the answer was measured on, and what to expect of new images
    weakness: str = ""  # what the model confuses or misses most
    next_step: str = ""  # the one thing to do next

    @property
    def lead(self) -> list[tuple[str, str]]:
        terms = {"How sure that is": self.certainty, "What goes wrong": self.weakness, "What to do": self.next_step}
        return [(term, text) for term, text in terms.items() if text]


def left_out(skipped: Sequence[Sequence[str]]) -> list[Section]:
    reading = f"{len(skipped):,} in all; at most {_LISTED_FILES} are listed."
    table = Table(("File", "Reason"), skipped[:_LISTED_FILES], 2)
    return [Section("Left out", reading, table=table)] if skipped else []


def write_page(
    path: Path,
    title: str,
    answer: str,
    sections: Sequence[Section],
    warnings: Sequence[str],
    lead: Sequence[tuple[str, str]] = (),
) -> None:
    environment = Environment(
        loader=PackageLoader("regraft.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        title=title, answer=answer, sections=sections, warnings=warnings, lead=lead
    )
    write_bytes(path, page.encode())
