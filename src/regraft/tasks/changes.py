"""What an update has changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from regraft.core.errors import some
from regraft.core.text import counted
from regraft.tasks.task import TaskScores


class Correction(NamedTuple):
    file: str  # as the model knew it
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What `update` has done to a model.

    `added`, `known` and `forgotten` count images. `before` and `after` are the held-out scores of both models on the
    same old images, which are those that are neither corrected nor forgotten. They are None if there are none.
    """

    added: int
    known: int  # given again, with the labels that they had
    forgotten: int
    corrections: Sequence[Correction]
    new_classes: Sequence[str]
    dropped_classes: Sequence[str]
    before: TaskScores | None = None
    after: TaskScores | None = None

    def summary(self) -> list[str]:
        """Return a sentence for each kind of change."""
        corrected = some((f"{file} ({before} → {after})" for file, before, after in self.corrections), 3)
        with_images = f", with {counted(self.forgotten, 'image')}" if self.forgotten else ""
        sentences = [
            (self.dropped_classes, f"Forgot {some(self.dropped_classes, 10)}{with_images}."),
            (self.added, f"Learnt {counted(self.added, 'new image')}."),
            (self.new_classes, f"New to the model: {some(self.new_classes, 10)}."),
            (self.corrections, f"Corrected {counted(len(self.corrections), 'label')}: {corrected}."),
            (self.known, f"Already knew {counted(self.known, 'image')}."),
        ]
        return [sentence for applies, sentence in sentences if applies]

    def table(self) -> tuple[Sequence[str], list[Sequence[object]]]:
        """Return the header, and a row for each old class with its figures before and after. Changed ones lead."""
        if not (self.before and self.after):
            return (), []
        header, rows = self.before.table()
        after = {name: cells for name, *cells in self.after.table()[1]}
        pairs = [(name, cells, after[name]) for name, *cells in rows if cells[0] and name in after]
        return header, [
            (name, *(old if old == new else f"{old} → {new}" for old, new in zip(first, second, strict=True)))
            for name, first, second in sorted(pairs, key=lambda pair: pair[1] == pair[2])
        ]
