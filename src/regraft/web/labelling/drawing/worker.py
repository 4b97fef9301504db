"""The one thread that runs networks. It makes offers first, then looks ahead, and learns in the time that is left.

This module imports torch only inside that thread: the first image is on screen while it loads.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from regraft.core.errors import RegraftError
from regraft.core.progress import warn, without_progress
from regraft.core.settings import FitSettings
from regraft.data.images.files import UnreadableError
from regraft.web.labelling.drawing.box_file import BoxFile
from regraft.web.labelling.drawing.mask_folder import MaskFolder

Offer = dict[str, Any] | None
_QUIET_SECONDS = 0.3  # without a change, before learning starts: the offer that follows an action must not wait for it
_IMAGES_AHEAD = 2


class Assistant(Protocol):
    def prepare(self, image: int) -> None:
        """Do the slow part of an offer ahead of time."""

    def offer(self, image: int) -> Offer:
        """Return what the page may show on an image, or None if there is too little to go on."""

    def learn(self, pause: Callable[[], None]) -> bool:
        """Take in the drawings, and return whether the offers have changed. `pause` is called after each short step."""


class _ClosedError(Exception):
    pass


class DrawingWorker:
    """`generation` grows whenever the offers may have become better."""

    def __init__(self, drawings: BoxFile | MaskFolder, settings: FitSettings, model: Any) -> None:
        self.generation = 0
        self.failure = ""
        self._drawings = drawings
        self._learnt_version = -1
        self._current: int | None = None
        self._unreadable: set[int] = set()
        self._requests: queue.SimpleQueue[tuple[int, Future[Offer]] | None] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._run, args=(settings, model), name="regraft-draw-worker", daemon=True
        )
        self._thread.start()

    @property
    def is_learning(self) -> bool:
        return not self.failure and self._learnt_version != self._drawings.version

    def offer(self, image: int) -> Offer:
        future = Future[Offer]()
        self._requests.put((image, future))
        while not (self.failure or self._is_closed):
            with suppress(TimeoutError):
                return future.result(_QUIET_SECONDS)
        return None

    def stop(self) -> None:
        """Answer every request that waits, so that the server can end at once."""
        self._is_closed = True
        self._requests.put(None)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _run(self, settings: FitSettings, model: Any) -> None:
        try:
            with without_progress(), suppress(_ClosedError):
                self._assistant = _assistant(self._drawings, settings, model)
                while True:
                    version = self._drawings.version
                    self._attend(_QUIET_SECONDS)
                    if self._learnt_version != version == self._drawings.version:
                        self.generation += self._assistant.learn(self._attend)
                        self._learnt_version = version
        except Exception as error:  # drawing by hand must go on, whatever has stopped the model
            reason = str(error) if isinstance(error, RegraftError) else f"{type(error).__name__}: {error}"
            reason = reason.replace("Add --scratch, or pretrain it first", "Choose another --encoder")
            self.failure = f"The model cannot help, but you can go on by hand. {reason}"
            warn(self.failure)

    def _attend(self, seconds: float = 0) -> None:
        """Answer the requests, and prepare the images that come next."""
        while True:
            with self._drawings.lock:
                ahead = [] if self._current is None else self._drawings.waiting(self._current, _IMAGES_AHEAD)
            for image in ahead:
                if self._requests.empty():
                    self._with_image(self._assistant.prepare, image)
            try:
                request = self._requests.get(timeout=seconds)
            except queue.Empty:
                return
            if request is None:
                raise _ClosedError
            self._current, future = request
            future.set_result(self._with_image(self._assistant.offer, self._current))

    def _with_image(self, work: Callable[[int], Offer], image: int) -> Offer:
        try:
            return None if image in self._unreadable or image in self._drawings.held_out else work(image)
        except UnreadableError:
            self._unreadable.add(image)
            return None


def _assistant(drawings: BoxFile | MaskFolder, settings: FitSettings, model: Any) -> Assistant:
    if isinstance(drawings, MaskFolder):
        from regraft.web.labelling.drawing.filler import Filler

        return Filler(drawings, settings, model)
    from regraft.web.labelling.drawing.proposer import Proposer

    return Proposer(drawings, settings, model)
