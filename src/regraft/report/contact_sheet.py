"""The contact sheet of `suggest`."""

from collections.abc import Sequence
from pathlib import Path

from regraft.core.text import counted
from regraft.data.store import PixelStore
from regraft.report.figures import thumbnail
from regraft.report.page import Section, write_page


def write_contact_sheet(path: Path, picked: PixelStore, table: str, warnings: Sequence[str], is_random: bool) -> None:
    pictures = [thumbnail(picked, row, f"Row {row + 2}") for row in range(len(picked))]
    reading = f"Write each image's label in its row of {table}, and pass that file to regraft fit --labels. " + (
        "They were picked at random, so regraft evaluate --labels also shows on them how a model really does."
        if is_random
        else "The most useful come first. Skip none, and keep the column 'picked': it marks the images that were "
        "picked at random, from which fit states the accuracy."
    )
    answer = f"Label {'these' if len(picked) > 1 else 'this'} {counted(len(picked), 'image')} next."
    write_page(
        path,
        f"regraft suggest: {picked.images.origin}",
        answer,
        [Section("Images", reading, pictures=pictures)],
        warnings,
    )
