"""What boxes and masks share: the images, the classes, and the rules by which a tab may change a drawing."""

import os
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.core.progress import warn
from regraft.data.images.clips import clip_and_time, is_clip
from regraft.data.images.items import FileItem
from regraft.data.images.reader import read_image
from regraft.data.names import one_spelling
from regraft.data.tables.label_cells import label_text
from regraft.web.labelling.drawing.guarded_file import GuardedFile
from regraft.web.labelling.images import ImageFolder
from regraft.web.labelling.table import Question

DrawingT = TypeVar("DrawingT")
_MOST_SHOWN_SIDE = 3072
_MOST_STEPS = 200  # that a tab can undo


class _Step(NamedTuple):
    image: int
    before: Any
    revision: str  # after the step


class Drawings(ABC, Generic[DrawingT]):
    """The drawing of each image, as it is saved. An image is its position in `files`. Hold `lock` to use this.

    Attributes:
        done: The images that `fit` would learn from, with the one that was changed last at the end.
        held_out: Those in a folder of test or validation images. Offers there would flatter the model's figures.
        version: A number that grows with each change.
    """

    task: ClassVar[str]

    def __init__(self, folder: ImageFolder, path: Path) -> None:
        self.folder, self.path = folder, path
        clips = [clip for clip, _ in map(clip_and_time, folder.files) if is_clip(clip)]
        rows = [
            row
            for row, file in enumerate(folder.files)
            if not is_clip(clip_and_time(file)[0]) and not Path(file).resolve().is_relative_to(path)
        ]
        if not rows:
            raise RegraftError(f"{folder.path} holds no photo to draw on. Save the frames of any clips as images.")
        if clips:
            warn(f"Clips are left out: {some(dict.fromkeys(clips))}. To draw on their frames, save those as images.")
        self.files, self.names = [folder.files[row] for row in rows], [folder.names[row] for row in rows]
        self.positions = {os.path.abspath(file): image for image, file in enumerate(self.files)}
        self.held_out = {image for image, row in enumerate(rows) if row in folder.folder_splits}
        self.done: dict[int, None] = {}
        self.version = 0
        self.lock = threading.RLock()
        self._guarded: list[GuardedFile] = []
        self._unsaved_classes: list[str] = []  # they are written with the next drawing
        self._steps: defaultdict[str, deque[_Step]] = defaultdict(lambda: deque(maxlen=_MOST_STEPS))
        self._sizes: dict[FileItem, tuple[int, int]] = {}

    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @abstractmethod
    def revision(self, image: int) -> str:
        """Return a text that changes whenever the image's drawing does."""

    @abstractmethod
    def view(self, image: int) -> dict[str, Any]:
        """Return the drawing as the page shows it. An UnreadableError says why there can be none."""

    @abstractmethod
    def _drawing(self, image: int) -> DrawingT: ...

    @abstractmethod
    def _edited(self, image: int, order: dict[str, Any]) -> DrawingT: ...

    @abstractmethod
    def _save(self, image: int, drawing: DrawingT) -> None: ...

    @abstractmethod
    def _reload(self) -> None:
        """Take in the guarded files' content."""

    def item(self, image: int) -> FileItem:
        return FileItem(self.files[image])

    def size(self, image: int) -> tuple[int, int]:
        """Return the width and height of the image, turned as it is shown."""
        return self._size_of(self.item(image))

    def shown_size(self, image: int, most: int = _MOST_SHOWN_SIDE) -> tuple[int, int]:
        size = self.size(image)
        width, height = (max(1, round(side * min(1, most / max(size)))) for side in size)
        return width, height

    def waiting(self, after: int, count: int) -> list[int]:
        """Return the next few images that are not done, going round past the last."""
        order = chain(range(after + 1, len(self.files)), range(after))
        return list(islice((image for image in order if image not in self.done), count))

    def add_class(self, name: str) -> str:
        """Add a class unless it is there in some spelling, and return that spelling."""
        limits.CLASS_NAME.check(len(name := label_text(name)), "That name")
        if not name:
            raise RegraftError("A class needs a name. Type one.")
        name = one_spelling({name: 1}, self.path.name, self.classes)[name]
        if name not in self.classes:
            self._check_class(name)
            self._unsaved_classes.append(name)
        return name

    def edit(self, tab: str, image: int, seen: str, order: dict[str, Any]) -> None:
        """Carry out what a tab has drawn, if the drawing is still the revision that it has `seen`."""
        self._require(image, seen)
        before = self._drawing(image)
        self._change(image, self._edited(image, order))
        self._steps[tab].append(_Step(image, before, self.revision(image)))

    def can_undo(self, tab: str) -> bool:
        return bool(self._steps.get(tab))

    def undo(self, tab: str) -> int:
        """Take the tab's last step back, and return its image."""
        if not (steps := self._steps[tab]):
            raise RegraftError("There is nothing to undo in this tab.")
        step = steps[-1]
        if step.revision != self.revision(step.image):
            steps.pop()
        self._require(step.image, step.revision)
        self._change(step.image, step.before)
        return steps.pop().image

    def question(self) -> Question | None:
        return next(filter(None, (file.question() for file in self._guarded)), None)

    def answer(self, about: str, restores: bool) -> None:
        """Settle the question. That about a missing file stands for all of them, as a folder may have been moved."""
        files = [file for file in self._guarded if (question := file.question()) and question.about == about]
        if not files:
            raise RegraftError("The file has changed again since that question.")
        for file in files:
            file.answer(restores)
        if not restores:
            self._steps.clear()  # the classes' numbers may mean something else now
            self._reload()
            self.version += 1

    def _check_class(self, name: str) -> None:
        limits.CLASSES.check(len(self.classes) + 1, self.path.name)

    def _size_of(self, item: FileItem) -> tuple[int, int]:
        if item not in self._sizes:
            self._sizes[item] = read_image(item.content(), 8, self.folder.scale).size
        return self._sizes[item]

    def _require(self, image: int, revision: str) -> None:
        if self.question():
            raise RegraftError(f"{self.path.name} has changed. Answer the question about it first.")
        if revision != self.revision(image):
            raise RegraftError(f"{self.names[image]} has been changed elsewhere, so that was not saved. Look again.")

    def _change(self, image: int, drawing: DrawingT) -> None:
        self._save(image, drawing)
        self._unsaved_classes.clear()
        if image in self.done:
            self.done[image] = self.done.pop(image)
        self.version += 1
