"""The one thread that runs the model. Whatever has arrived while it was busy becomes its next batch."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice
from typing import Any, NamedTuple

from regraft.core.progress import without_progress
from regraft.data.image_set import ImageSet
from regraft.data.images.items import HeldItem
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.task import Outputs

_MOST_IMAGES_A_BATCH = 64  # unless one request has more
Answer = Callable[[str, Outputs | str, int], Any]  # given an image's name, its outputs, and its number in the request


class ClosedError(Exception):
    """The batcher takes no more work."""


class _Job(NamedTuple):
    images: list[HeldItem]
    draw: bool
    answer: Answer
    result: Future[list[Any]]


class Batcher:
    """No request waits for others to come, so one client alone loses no time."""

    def __init__(self, model: FittedModel[Any, Any]) -> None:
        self._model = model
        self._waiting: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="regraft-serve-model", daemon=True)
        self._thread.start()

    def submit(self, images: list[HeldItem], draw: bool, answer: Answer) -> Future[list[Any]]:
        """Return what `answer` will make of each image. It is called at once, as an image's outputs may be large."""
        job = _Job(images, draw, answer, Future())
        job.result.set_running_or_notify_cancel()  # from here on, it cannot be cancelled under the thread's hands
        with self._changed:
            if self._is_closed:
                raise ClosedError
            self._waiting.append(job)
            self._changed.notify()
        return job.result

    def close(self) -> None:
        """Finish what was accepted, and accept no more."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        with without_progress():
            while jobs := self._next_batch():
                self._run(jobs)
                del jobs  # their images must not stay in memory until the next request

    def _next_batch(self) -> list[_Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            jobs: list[_Job] = []
            room = _MOST_IMAGES_A_BATCH
            while self._waiting:
                job = self._waiting[0]
                if jobs and (len(job.images) > room or job.draw != jobs[0].draw):
                    break
                jobs.append(self._waiting.popleft())
                room -= len(job.images)
            return jobs

    def _run(self, jobs: list[_Job]) -> None:
        items = [image for job in jobs for image in job.images]
        try:
            results = self._model.run(ImageSet.of("the request", items, [None] * len(items)), jobs[0].draw)
            for job in jobs:
                own = enumerate(zip(job.images, islice(results, len(job.images)), strict=True), 1)
                job.result.set_result([job.answer(image.name, outputs, number) for number, (image, outputs) in own])
            next(results, None)  # lets the model tidy up
        except Exception as error:
            unanswered = [job for job in jobs if not job.result.done()]
            for job in unanswered:
                if len(jobs) == 1:
                    job.result.set_exception(error)
                else:  # so that one request cannot fail those that came with it
                    self._run([job])
