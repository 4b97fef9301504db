"""What a person does on the page. Each action is on disk before its method returns."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted, some
from regraft.core.files import read_versioned, write_json
from regraft.core.text import natural_order
from regraft.data.names import known_spellings, name_key
from regraft.data.tables.label_cells import label_text, listed_tags
from regraft.web.labelling.images import ImageFolder
from regraft.web.labelling.table import NO_ENTRY, Changes, Entry, LabelTable, hidden_beside, sorted_labels

_FORMAT = 1
_ACTIONS_A_CHECK = 8  # labelling actions for each random image that is asked for
_ACTIONS_AN_OFFER = 3  # what looking through a whole grid counts for
_MOST_CHECKS_AT_ONCE = 3
_MOST_UNDOS = 200
_HELD_OUT = ("validation", "test")
Seen = Mapping[int, list[str] | None]  # the labels that some images had on the person's screen


@dataclass
class Notes:
    """What the page remembers besides the labels, in a hidden file beside the table."""

    is_tags: bool | None = None
    classes: list[str] = field(default_factory=list)  # in the order of their keys, with those that have no image yet
    skipped: list[str] = field(default_factory=list)  # images
    rejected: dict[str, list[str]] = field(default_factory=dict)  # for each class, the images unticked in its offers
    reviewed: list[str] = field(default_factory=list)  # images whose label was doubted, and confirmed again
    renamed: dict[str, str] = field(default_factory=dict)  # today's name for a class that a model or an old tab gives
    place: list[str] = field(default_factory=lambda: ["start", ""])  # the view that was open, and its class

    @classmethod
    def beside(cls, table: Path) -> "Notes":
        """Return the notes on a table. If the table has been deleted, they start afresh."""
        path = hidden_beside(table, "json")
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
        self._notes = notes
        self._lock = threading.RLock()
        self._steps: defaultdict[str, list[_Step]] = defaultdict(list)  # each tab undoes only its own
        self._unchecked_actions = 0
        self._version = 0
        notes.is_tags = self.is_tags
        self._publish([self._todays_name(self._class_name(name)) for name in classes])

    @property
    def place(self) -> list[str]:
        """Return the view that was opened last, and its class."""
        return self._notes.place

    @property
    def checks_due(self) -> int:
        """Return how many random images the page should ask for at its next pause."""
        return min(_MOST_CHECKS_AT_ONCE, self._unchecked_actions // _ACTIONS_A_CHECK)

    def last_step(self, tab: str) -> object | None:
        """Return something that stands for the action which this tab would undo, if there is one."""
        return next(reversed(self._steps.get(tab, [])), None)

    def refresh(self) -> None:
        """Take in what another program has changed in the table."""
        with self._following_the_table():
            self.table.refresh()

    def answer(self, about: str, restores: bool) -> None:
        """Answer the table's question."""
        with self._following_the_table():
            self.table.answer(about, restores)

    def remember_place(self, view: str, name: str) -> None:
        with self._lock:
            if self._notes.place != [view, name]:
                self._notes.place = [view, name]
                self._save_notes()

    def add_class(self, tab: str, name: str) -> str:
        """Add a class unless it is there in some spelling, and return that spelling."""
        with self._action(tab):
            name = self._class_name(name)
            if not (known := known_spellings([name], self._notes.classes)):
                self._notes.classes.append(name)
        return known.get(name, name)

    def label(self, tab: str, labels: Seen, seen: Seen | None = None) -> None:
        """Give each image the labels that the person has chosen. None takes its labels away, and its skip."""
        with self._action(tab) as entries:
            now, names = self.snapshot.labels, self.folder.names
            if changed := [
                names[image] for image, own in (seen or {}).items() if _as_set(own) != _as_set(now.get(image))
            ]:
                raise RegraftError(f"The label of {some(changed)} has just been changed elsewhere. Look at it again.")
            for image, own in labels.items():
                if own is None or _as_set(own) != _as_set(now.get(image)):
                    entries[names[image]] = self._entry(image, own)
            self._notes.skipped = [name for name in self._notes.skipped if name not in entries]
            self._notes.reviewed = [name for name in self._notes.reviewed if name not in entries]
        self._count_action(list(labels))

    def keep(self, tab: str, images: list[int]) -> None:
        """Doubt these images' labels no more, until they change."""
        with self._action(tab):
            self._notes.reviewed += [self.folder.names[image] for image in images]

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

    def rename(self, tab: str, old: str, new: str, may_merge: bool = False) -> str:
        """Rename a class. If another has the new name, return it, and make the two one only with `may_merge`."""
        with self._action(tab) as entries:
            notes, new = self._notes, self._class_name(new)
            self._require([old])
            taken = known_spellings([new], [name for name in notes.classes if name != old]).get(new, "")
            if taken and not may_merge:
                return taken
            new = taken or new
            for image, entry in self.table.entries.items():
                labels = [new if self._spellings.get(own, own) == old else own for own in entry.labels or ()]
                if labels and tuple(labels) != entry.labels:
                    entries[image] = entry._replace(labels=sorted_labels(labels))
            rejected = notes.rejected.pop(old, [])
            if taken:
                notes.classes.remove(old)
                notes.rejected.pop(new, None)  # an image that was not of one half may be of the other
            else:
                notes.classes[notes.classes.index(old)] = new
                notes.rejected[new] = rejected
            notes.renamed = {first: new if now == old else now for first, now in (notes.renamed | {old: old}).items()}
        return taken

    def remove_class(self, tab: str, name: str) -> None:
        """Forget a class that no image has."""
        with self._action(tab):
            if any(name in labels for labels in self.snapshot.labels.values()):
                raise RegraftError(f"Some images are labelled '{name}'. Merge it into another class by renaming it.")
            self._notes.classes = [other for other in self._notes.classes if other != name]

    def undo(self, tab: str) -> list[int]:
        """Take back this tab's last action, and return its images. What others have changed since stays."""
        with self._following_the_table():
            self.table.settle()
            if not self._steps[tab]:
                return []
            changes, before, after = self._steps[tab][-1]
            restored = {}
            for name, (old, new) in changes.items():
                if (now := self.table.entries.get(name, NO_ENTRY)).labels == new.labels:
                    names = [self._todays_name(own, since=after) for own in old.labels or ()]
                    restored[name] = Entry(old.labels and sorted_labels(names), (old if now == new else now).split)
            self.table.change(restored)
            self._steps[tab].pop()
            for part in ("classes", "skipped", "rejected", "reviewed", "renamed"):
                if getattr(self._notes, part) == getattr(after, part):
                    setattr(self._notes, part, deepcopy(getattr(before, part)))
            self._publish()
            self._save_notes()
            return self._positions([*changes, *(set(after.skipped) ^ set(before.skipped))])

    @contextmanager
    def _following_the_table(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                if self.table.entries is not self._published:
                    self._publish()

    @contextmanager
    def _action(self, tab: str) -> Iterator[dict[str, Entry]]:
        """Yield a dictionary for new entries. They and the notes are saved as one step to undo, or not at all."""
        with self._following_the_table():
            with self._following_the_table():
                self.table.settle()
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
        name = self.folder.names[image]
        stated = self.table.entries.get(name, NO_ENTRY).split
        if names is None:
            return Entry(None, stated)
        if not self.is_tags and len(names) != 1:
            raise RegraftError("An image takes one class. For several labels, start again with --task multilabel.")
        if reason := self.folder.unreadable.get(image):
            raise RegraftError(f"{name} cannot be read ({reason}), so it takes no label. Skip it.")
        self._require(names)
        usual = "validation" if self.snapshot.is_validation[image] else self.folder.usual_split(name)
        return Entry(sorted_labels(names), stated or usual)

    def _require(self, names: list[str]) -> None:
        if gone := [name for name in names if name not in self._notes.classes]:
            raise RegraftError(f"There is no class {quoted(gone[0])} any more. Choose one from the list.")

    def _todays_name(self, name: str, since: Notes | None = None) -> str:
        """Return a class's name after the renamings that were made `since` some notes, or after all."""
        notes = self._notes
        is_as_then = name in notes.classes or (since is not None and name not in since.classes)
        return name if is_as_then else notes.renamed.get(name, name)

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
        write_json(hidden_beside(self.table.path, "json"), stored)

    def _positions(self, names: Iterable[str]) -> list[int]:
        return [self.folder.positions[name] for name in names if name in self.folder.positions]

    def _mask(self, images: Sequence[int]) -> np.ndarray:
        mask = np.zeros(len(self.folder), bool)
        mask[list(images)] = True
        return mask

    def _publish(self, new_classes: Sequence[str] = ()) -> None:
        """Make a new snapshot, and wake the worker."""
        folder, notes = self.folder, self._notes
        self._published = entries = self.table.entries
        labels = {}
        at_random = [*folder.reserved.tolist(), *self._positions(self.table.drawn)]
        splits = dict.fromkeys(at_random, "validation") | folder.folder_splits
        for name, entry in entries.items():
            if (image := folder.positions.get(name)) is not None:
                splits[image] = entry.split
                if entry.labels is not None:
                    labels[image] = entry.labels
        # As for `fit`, names that differ only in case or spaces are one class. Their cells stay as they are.
        in_use = sorted({name for own in set(labels.values()) for name in own}, key=natural_order)
        classes = {name_key(name): name for name in notes.classes}
        as_in_table = known_spellings(new_classes, in_use)
        for name in [*(as_in_table.get(name, name) for name in new_classes), *in_use]:
            if name_key(name) not in classes:
                classes[name_key(name)] = name
                notes.classes = [*notes.classes, name]
        self._spellings = known_spellings(in_use, notes.classes)
        spelt = {own: sorted_labels([self._spellings[name] for name in own]) for own in set(labels.values())}
        labels = {image: spelt[own] for image, own in labels.items()}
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


def _as_set(labels: Sequence[str] | None) -> set[str] | None:
    return None if labels is None else set(labels)
