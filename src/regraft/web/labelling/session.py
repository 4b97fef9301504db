"""What a person does on the page. Each action is on disk before its method returns."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError
from regraft.core.files import read_versioned, write_json
from regraft.core.text import counted, natural_order
from regraft.data.tables.label_cells import label_text, listed_tags
from regraft.web.labelling.images import ImageFolder
from regraft.web.labelling.table import NO_ENTRY, Changes, Entry, LabelTable, sorted_labels

_FORMAT = 1
_ACTIONS_A_CHECK = 8  # labelling actions for each random image that is asked for
_ACTIONS_AN_OFFER = 3  # what looking through a whole grid counts for
_MOST_CHECKS_AT_ONCE = 3
_MOST_UNDOS = 200
_HELD_OUT = ("validation", "test")


@dataclass
class Notes:
    """What the page remembers besides the labels, in a hidden file beside the table."""

    is_tags: bool | None = None
    classes: list[str] = field(default_factory=list)  # in the order of their keys, with those that have no image yet
    skipped: list[str] = field(default_factory=list)  # images
    rejected: dict[str, list[str]] = field(default_factory=dict)  # for each class, the images unticked in its offers
    reviewed: list[str] = field(default_factory=list)  # images whose label was doubted, and confirmed again
    renamed: dict[str, str] = field(default_factory=dict)  # today's name for a class that --model may still give
    place: list[str] = field(default_factory=lambda: ["start", ""])  # the view that was open, and its class

    @classmethod
    def beside(cls, table: Path) -> "Notes":
        """Return the notes on a table. If the table has been deleted, they start afresh."""
        path = _notes_path(table)
        if not path.exists():
            return cls()
        stored = read_versioned(path, _FORMAT)
        if stored.get("has_table") and not table.exists():
            return cls()
        return cls(**{name: stored[name] for name in asdict(cls()) if name in stored})


class Snapshot(NamedTuple):
    """The labels at one moment. Images are positions in the folder, and each mask has a value for every image."""

    version: int
    classes: list[str]
    labels: dict[int, tuple[str, ...]]  # in the table's order
    rejected: dict[str, list[int]]
    renamed: dict[str, str]
    is_labelled: np.ndarray
    is_held_out: np.ndarray  # never learnt from, and never shown with the model's answer
    is_validation: np.ndarray
    is_skipped: np.ndarray
    is_reviewed: np.ndarray


class _Step(NamedTuple):
    changes: Changes
    notes_before: Notes
    notes_after: Notes


class Session:
    """The labels and notes of one table. Any thread may call it, and `snapshot` is always the saved state."""

    def __init__(self, folder: ImageFolder, table: LabelTable, notes: Notes, classes: Sequence[str] = ()) -> None:
        self.folder = folder
        self.table = table
        self.is_tags = table.is_tags
        self.changed = threading.Event()
        self.notice = ""  # the latest thing that the person should hear of, and did not do on the page
        self._notes = notes
        self._lock = threading.RLock()
        self._steps: defaultdict[str, list[_Step]] = defaultdict(list)  # each tab undoes only its own
        self._unchecked_actions = 0
        self._version = 0
        notes.is_tags = self.is_tags
        notes.classes = list(dict.fromkeys([*notes.classes, *map(self._class_name, classes)]))
        self._publish()

    @property
    def place(self) -> list[str]:
        """Return the view that was opened last, and its class."""
        return self._notes.place

    @property
    def checks_due(self) -> int:
        """Return how many random images the page should ask for at its next pause."""
        return min(_MOST_CHECKS_AT_ONCE, self._unchecked_actions // _ACTIONS_A_CHECK)

    def can_undo(self, tab: str) -> bool:
        return bool(self._steps.get(tab))

    def refresh(self) -> None:
        """Take in what another program has changed in the table."""
        with self._lock:
            before = self.table.entries
            restored = self.table.refresh()
            if restored:
                self.notice = (
                    f"Another program saved an older copy of {self.table.path.name}. Its edits are kept, and "
                    f"{counted(restored, 'newer label')} from this page put back."
                )
            if self.table.entries is not before:
                self._publish()

    def remember_place(self, view: str, name: str) -> None:
        with self._lock:
            if self._notes.place != [view, name]:
                self._notes.place = [view, name]
                self._save_notes()

    def add_class(self, tab: str, name: str) -> None:
        with self._action(tab):
            self._add_classes([name])

    def label(self, tab: str, labels: dict[int, list[str] | None]) -> None:
        """Give each image its labels, which the person has chosen. None takes an image's labels away."""
        with self._action(tab) as entries:
            for image, names in labels.items():
                name = self.folder.names[image]
                entries[name] = self._entry(image, names)
                if entries[name].labels == self.table.entries.get(name, NO_ENTRY).labels and names is not None:
                    self._notes.reviewed.append(name)
            named = {self.folder.names[image] for image in labels}
            self._notes.skipped = [name for name in self._notes.skipped if name not in named]
        self._count_action(list(labels))

    def accept(self, tab: str, name: str, labels: dict[int, list[str]], rejected: list[int]) -> None:
        """Take an offer for the class `name`, less the `rejected` images, which it will not offer again.

        Without a name, the labels are answers that the model showed in another view.
        An offer may be old. So it changes no image that has been labelled or held out since.
        """
        with self._action(tab) as entries:
            for image, names in labels.items():
                if not (self.snapshot.is_labelled[image] or self.snapshot.is_held_out[image]):
                    entries[self.folder.names[image]] = self._entry(image, names)
            if rejected:
                self._notes.rejected.setdefault(name, []).extend(self.folder.names[image] for image in rejected)
        self._unchecked_actions += _ACTIONS_AN_OFFER if name else 1

    def skip(self, tab: str, images: list[int]) -> None:
        with self._action(tab):
            names = [self.folder.names[image] for image in images if not self.snapshot.is_labelled[image]]
            self._notes.skipped = list(dict.fromkeys(self._notes.skipped + names))
        self._count_action(images)

    def rename(self, tab: str, old: str, new: str) -> None:
        """Rename a class. If the new name is taken, the two classes become one."""
        with self._action(tab) as entries:
            new = self._class_name(new)
            notes = self._notes
            if old not in notes.classes:
                raise RegraftError(f"There is no class '{old}' any more. Choose one from the list.")
            for image, entry in self.table.entries.items():
                if entry.labels and old in entry.labels:
                    labels = sorted_labels([new if label == old else label for label in entry.labels])
                    entries[image] = entry._replace(labels=labels)
            rejected = notes.rejected.pop(old, [])
            if new in notes.classes and new != old:
                notes.classes.remove(old)
                notes.rejected.pop(new, None)  # an image that was not of one half may be of the other
            else:
                notes.classes[notes.classes.index(old)] = new
                notes.rejected[new] = rejected
            notes.renamed = {first: new if now == old else now for first, now in ({old: old} | notes.renamed).items()}

    def remove_class(self, tab: str, name: str) -> None:
        """Forget a class that no image has."""
        with self._action(tab):
            if any(name in (entry.labels or ()) for entry in self.table.entries.values()):
                raise RegraftError(f"Some images are labelled '{name}'. Merge it into another class by renaming it.")
            self._notes.classes = [other for other in self._notes.classes if other != name]

    def undo(self, tab: str) -> list[int]:
        """Take back this tab's last action, and return its images. What others have changed since stays."""
        with self._lock:
            self.refresh()
            if not self._steps[tab]:
                return []
            changes, before, after = self._steps[tab][-1]
            entries = self.table.entries
            self.table.change({name: old for name, (old, new) in changes.items() if entries.get(name, NO_ENTRY) == new})
            self._steps[tab].pop()
            for part in ("classes", "skipped", "rejected", "reviewed", "renamed"):
                if getattr(self._notes, part) == getattr(after, part):
                    setattr(self._notes, part, deepcopy(getattr(before, part)))
            self._publish()
            self._save_notes()
            return self._positions([*changes, *(set(after.skipped) - set(before.skipped))])

    @contextmanager
    def _action(self, tab: str) -> Iterator[dict[str, Entry]]:
        """Yield a dictionary for new entries. They and the notes are saved as one step to undo, or not at all."""
        with self._lock:
            self.refresh()
            before = self._notes
            self._notes = deepcopy(before)
            entries: dict[str, Entry] = {}
            try:
                yield entries
                changes = self.table.change(entries)
                if not changes:
                    self._save_notes()
            except RegraftError:
                self._notes = before
                raise
            if changes or self._notes != before:
                self._steps[tab] = [*self._steps[tab][1 - _MOST_UNDOS :], _Step(changes, before, self._notes)]
                self._publish()
            if changes:
                self._save_notes()

    def _entry(self, image: int, names: list[str] | None) -> Entry:
        stated = self.table.entries.get(self.folder.names[image], NO_ENTRY).split
        if self.snapshot.is_held_out[image]:
            split = stated if stated in _HELD_OUT else self.folder.folder_splits.get(image, "validation")
        else:
            split = "train"
        if names is None:
            return Entry(None, "test") if stated == "test" and not self.is_tags else NO_ENTRY
        if not self.is_tags and len(names) != 1:
            raise RegraftError("An image takes one class. For several labels, start again with --task multilabel.")
        if image in self.folder.unreadable:
            name, reason = self.folder.names[image], self.folder.unreadable[image]
            raise RegraftError(f"{name} cannot be read ({reason}), so it takes no label. Skip it.")
        return Entry(sorted_labels(self._add_classes(names)), split)

    def _add_classes(self, names: list[str]) -> list[str]:
        """Return the names as they are kept, after making a class of each that is new."""
        classes = self._notes.classes
        names = [name if name in classes else self._class_name(name) for name in names]
        classes.extend(name for name in dict.fromkeys(names) if name not in classes)
        return names

    def _class_name(self, typed: str) -> str:
        name = label_text(" ".join(typed.split()))
        limits.CLASS_NAME.check(len(name), f"The name '{name[:30]}…'")
        if not name or "\0" in name:
            raise RegraftError("A class needs a name. Type one.")
        if listed_tags(name) is not None or (self.is_tags and set(name) & set(";|")):
            raise RegraftError(f"'{name}' would be read as several labels. Choose a name without ; | or brackets.")
        return name

    def _count_action(self, images: list[int]) -> None:
        if images and self.snapshot.is_validation[images].all():
            owed = min(self._unchecked_actions, _MOST_CHECKS_AT_ONCE * _ACTIONS_A_CHECK)
            self._unchecked_actions = max(0, owed - _ACTIONS_A_CHECK * len(images))
        else:
            self._unchecked_actions += 1

    def _save_notes(self) -> None:
        stored = {"format": _FORMAT, "has_table": self.table.path.exists(), **vars(self._notes)}
        write_json(_notes_path(self.table.path), stored)

    def _positions(self, names: Sequence[str]) -> list[int]:
        return [self.folder.positions[name] for name in names if name in self.folder.positions]

    def _mask(self, images: Sequence[int]) -> np.ndarray:
        mask = np.zeros(len(self.folder), bool)
        mask[list(images)] = True
        return mask

    def _publish(self) -> None:
        """Make a new snapshot, and wake the worker."""
        folder, notes = self.folder, self._notes
        labels = {}
        splits = dict.fromkeys(folder.reserved.tolist(), "validation") | folder.folder_splits
        for name, entry in self.table.entries.items():
            image = folder.positions.get(name)
            if image is None:
                continue
            if entry.labels is not None:
                labels[image] = entry.labels
            if entry.split or entry.labels is not None:  # a label from elsewhere was not given to a random image
                splits[image] = entry.split or folder.folder_splits.get(image, "train")
        in_use = {name for own in set(labels.values()) for name in own}
        notes.classes = notes.classes + sorted(in_use - set(notes.classes), key=natural_order)
        is_labelled = self._mask(list(labels))
        self._version += 1
        self.snapshot = Snapshot(
            version=self._version,
            classes=list(notes.classes),
            labels=labels,
            rejected={name: self._positions(images) for name, images in notes.rejected.items()},
            renamed=dict(notes.renamed),
            is_labelled=is_labelled,
            is_held_out=self._mask([image for image, split in splits.items() if split in _HELD_OUT]),
            is_validation=self._mask([image for image, split in splits.items() if split == "validation"]),
            is_skipped=self._mask(self._positions(notes.skipped)) & ~is_labelled,
            is_reviewed=self._mask(self._positions(notes.reviewed)),
        )
        self.changed.set()


def _notes_path(table: Path) -> Path:
    return table.with_name(f".{table.name}.json")
