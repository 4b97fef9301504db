"""The background thread that extracts features and refits the head, so that the page never waits for either.

This module imports torch only inside that thread: the first images are on screen while it loads.
"""

import re
import threading
import time
from collections import Counter
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from regraft.core.errors import RegraftError
from regraft.core.progress import progress, warn
from regraft.core.settings import FitSettings
from regraft.web.labelling.session import Session, Snapshot

if TYPE_CHECKING:
    from regraft.data.store import PixelStore
    from regraft.tasks.fitted_model import FittedModel
    from regraft.web.labelling.head import Answers, Embeddings, Predictions
    from regraft.web.labelling.words import Words

_FIRST_IMAGES = 96  # whose features the first picks are made from
_GROWTH = 1.25  # the embeddings are made anew once there are this many times the features,
_LEAST_SECONDS = 3  # but not more often than this
_ENOUGH_LABELS = 20  # of every class, from which their names are needed no more
_MOST_NAMES = 200  # each takes a fifth of a second on one core


class Worker:
    """Keeps `embeddings` and `predictions` up to date with a session. Each is None until there is enough to go on."""

    def __init__(
        self, session: Session, settings: FitSettings, model: "FittedModel[Any, Any] | None", has_words: bool
    ) -> None:
        self.has_words = has_words
        self.words: Words | None = None  # until they are first needed
        self.found = "", np.empty(0, np.int64)  # the last search, and its images with the likeliest first
        self.embeddings: Embeddings | None = None
        self.predictions: Predictions | None = None
        self.groups = np.arange(len(session.folder))  # copies of one photo share a number, and so do a clip's frames
        self.images_read = 0
        self.failure = ""
        self._session = session
        self._settings = settings
        self._model = model
        self._query = ""
        self._answers: Answers | None = None
        self._features: list[np.ndarray] = []
        self._is_ready = np.zeros(len(session.folder), bool)
        self._thumbnails: list[tuple[np.ndarray, PixelStore]] = []  # some images' positions, and their small copies
        self._order = self._reading_order()
        self._copies: Future[np.ndarray] | None = None
        self._is_complete = False
        self._fitted_version = 0
        self._refitted = threading.Condition()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="regraft-label-worker", daemon=True)
        self._thread.start()

    @property
    def is_fresh(self) -> bool:
        """Return whether the predictions take the latest action into account, or there can be none yet."""
        return self.embeddings is None or bool(self.failure) or self._fitted_version == self._session.snapshot.version

    def wait(self, seconds: float | None = None, *, for_all_images: bool = False) -> None:
        """Wait until the predictions are fresh."""

        def is_done() -> bool:
            return bool(self.failure) or (self.is_fresh and (self._is_complete or not for_all_images))

        with self._refitted:
            self._refitted.wait_for(is_done, seconds)

    @property
    def is_reading_words(self) -> bool:
        is_needed = self.has_words and bool(self._query or self._names_to_read(self._session.snapshot))
        return is_needed and not self.failure and not (self.words and self.words.is_finished)

    def search(self, text: str, seconds: float) -> None:
        """Search for some words from now on, or for none, and wait a little for the first result."""
        self._query = text
        if text:
            self._session.changed.set()
        if text and self.words and self.words.is_read.any():
            with self._refitted:
                self._refitted.wait_for(lambda: self.found[0] == text, seconds)

    def close(self) -> None:
        self._stopping.set()
        self._session.changed.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            with ThreadPoolExecutor(1) as helper:
                self._work(helper)
        except Exception as error:  # labelling by hand must go on, whatever has stopped the model
            reason = str(error) if isinstance(error, RegraftError) else f"{type(error).__name__}: {error}"
            reason = reason.replace("Add --scratch, or pretrain it first", "Choose another --encoder")
            self.failure = f"The model cannot help, but you can go on labelling by hand. {reason}"
            self.predictions = None
            warn(self.failure)
        if self.words:
            self.words.close()
        with self._refitted:
            self._refitted.notify_all()

    def _work(self, helper: ThreadPoolExecutor) -> None:
        from regraft.web.labelling.head import Embeddings

        embedded, embedded_at = 0, time.monotonic()
        with closing(self._extract()) as chunks:
            for _ in chunks:
                if self._stopping.is_set():
                    return
                ready = int(self._is_ready.sum())
                has_grown = ready >= max(_FIRST_IMAGES, _GROWTH * embedded)
                is_due = has_grown and time.monotonic() - embedded_at > _LEAST_SECONDS
                if ready and (is_due or self.images_read == len(self._is_ready)):
                    self.embeddings = Embeddings(self._features, self._is_ready, self.embeddings)
                    self._search_for_copies(helper)
                    self._session.changed.set()
                    embedded, embedded_at = ready, time.monotonic()
                self._read_words()
                if self._session.changed.is_set():
                    self._refit()
        self._features, self._thumbnails = [], []
        while not self._stopping.is_set():
            if self._session.changed.wait(0 if self._read_words() else None):
                self._refit()

    def _names_to_read(self, snapshot: Snapshot) -> list[str]:
        """Return the classes, for as long as their names may know more than the labels."""
        are_numbered = len({re.sub(r"\d", "", name) for name in snapshot.classes}) < 2  # such as c01 and c02
        if self._model or self._session.is_tags or are_numbered or len(snapshot.classes) > _MOST_NAMES:
            return []
        sizes = Counter(name for labels in snapshot.labels.values() for name in labels)
        return snapshot.classes if any(sizes[name] < _ENOUGH_LABELS for name in snapshot.classes) else []

    def _read_words(self) -> bool:
        """Let SigLIP look at a few more images if it is needed, and return whether it has."""
        from regraft.web.labelling.words import Words

        if not self.is_reading_words:
            return False
        session = self._session
        self.words = self.words or Words(session.folder, self._order, self._settings.device, session.changed.set)
        return self.words.step()

    def _refit(self) -> None:
        from regraft.web.labelling.head import refit

        self._session.changed.clear()
        snapshot, is_reading_words = self._session.snapshot, self.is_reading_words
        if self._copies and self._copies.done():
            self.groups, self._copies = self._copies.result(), None
        by_name, words = None, self.words
        if words and words.is_read.any():
            if names := self._names_to_read(snapshot):
                by_name = words.probabilities(names)
            if query := self._query:
                order = np.argsort(-words.cosines([query])[:, 0])
                self.found = query, order[words.is_read[order]]
        if self.embeddings is not None:
            is_tags = self._session.is_tags
            self.predictions = refit(snapshot, self.embeddings, self.groups, is_tags, self._answers, by_name)
        with self._refitted:
            self._fitted_version = snapshot.version
            self._is_complete = self.images_read == len(self._is_ready) and not (self._copies or is_reading_words)
            self._refitted.notify_all()

    def _extract(self) -> Generator[None, None, None]:
        """Extract every image's features, and yield after each few images."""
        from regraft.data.streaming import read_in_chunks
        from regraft.features.branch import Branch
        from regraft.features.extraction import FeatureExtractor
        from regraft.networks.encoders.opening import open_encoder
        from regraft.networks.runtime.inference import Inference

        folder = self._session.folder
        inference = Inference.on(self._settings.device)
        encoder = open_encoder(self._settings)
        branch, extractor = Branch(encoder, encoder.stages), FeatureExtractor(inference, alone=True)
        self._features = [np.zeros((len(folder), *shape), np.float32) for shape in branch.shapes]
        order = self._order
        chunk_size = inference.workers * inference.batch_size(branch.size)
        with progress("Looking at the images", len(folder)) as advance:
            for chunk in read_in_chunks(folder.images.subset(order), branch.size, folder.scale, chunk_size):
                images = order[self.images_read : self.images_read + len(chunk.names)]
                folder.unreadable |= {int(image): why for image, why in zip(images, chunk.errors, strict=True) if why}
                readable = images[[error is None for error in chunk.errors]]
                if len(readable):
                    for stage, values in zip(self._features, extractor([branch], chunk.readable), strict=True):
                        stage[readable] = values
                    self._thumbnails.append((readable, _shrunk(chunk.readable)))
                    self._ask_model(readable)
                    self._is_ready[readable] = True
                self.images_read += len(images)
                advance(len(images))
                yield

    def _reading_order(self) -> np.ndarray:
        """Return all images: those on the first screens, the labelled and the random ones, and then the rest."""
        folder, snapshot = self._session.folder, self._session.snapshot
        is_urgent = (snapshot.is_labelled | snapshot.is_validation)[folder.shuffled]
        is_urgent[:_FIRST_IMAGES] = True
        return folder.shuffled[np.argsort(~is_urgent, kind="stable")]

    def _ask_model(self, images: np.ndarray) -> None:
        """Note what the model of --model says of these images."""
        from regraft.features.coverage import is_known
        from regraft.web.labelling.head import Answers

        if (model := self._model) is None:
            return
        classes, folder = model.classes, self._session.folder
        if self._answers is None:
            scores = np.zeros((len(folder), len(classes)), np.float32)
            self._answers = Answers(classes, scores, np.zeros(len(folder), bool))
        for image, row in zip(images, model.predict(folder.images.subset(images)), strict=True):
            if row.error is None:
                answered = [classes.index(name) for name in model.task_definition.answers(row)]
                self._answers.scores[image, answered] = getattr(row, "confidence", 1.0)  # tags have none
        if len(checks := images[self._session.snapshot.is_validation[images]]):
            _, embeddings, learnt = cast(Any, model).embeddings(folder.images.subset(checks))
            self._answers.is_new[checks] = ~is_known(embeddings, learnt).numpy()

    def _search_for_copies(self, helper: ThreadPoolExecutor) -> None:
        """Start the search in another thread, as it takes many seconds among thousands of images."""
        from regraft.data.folds import groups_of

        folder, parts = self._session.folder, list(self._thumbnails)

        def search() -> np.ndarray:
            images = np.concatenate([positions for positions, _ in parts])
            store = replace(
                parts[0][1],
                images=folder.images.subset(images),
                aspects=np.concatenate([part.aspects for _, part in parts]),
                digests=np.concatenate([part.digests for _, part in parts]),
                pixels=np.concatenate([part.take(np.arange(len(part))) for _, part in parts]),
                rows=np.arange(len(images)),
            )
            groups = len(folder) + np.arange(len(folder))
            groups[images] = groups_of(store)
            return groups

        if self._copies:
            self._copies.cancel()
        self._copies = helper.submit(search)
        self._copies.add_done_callback(lambda _: self._session.changed.set())


def _shrunk(store: "PixelStore") -> "PixelStore":
    """Return the images at the size at which copies are compared. Thousands at full size would fill the memory."""
    from regraft.data.copies.signatures import SIDE

    originals = map(Image.fromarray, store.take(np.arange(len(store))))
    small = [np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=3)) for image in originals]
    return replace(store, side=SIDE, pixels=np.stack(small))
