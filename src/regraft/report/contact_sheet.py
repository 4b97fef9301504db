"""The contact sheet of `suggest`."""

from collections.abc import Sequence
from pathlib import Path

from regraft.base.text import counted
from regraft.data.store import PixelStore
from regraft.report.figures import thumbnail
from regraft.report.page import Section, write_page


def write_contact_sheet(path: Path, picked: PixelStore, table: str, warnings: Sequence[str]) -> None:
    pictures = [thumbnail(picked, row, f"Row {row + 2}") for row in range(len(picked))]
    reading = f"Most useful first, by their rows in {table}. Fill in its label column, and pass it to fit --labels."
    answer = f"Label {'these' if len(picked) > 1 else 'this'} {counted(len(picked), 'image')} next."
    write_page(
        path,
        f"regraft suggest: {picked.images.origin}",
        answer,
        [Section("Images", reading, pictures=pictures)],
        warnings,
    )
