"""What the page shows: which images each view holds and in what order, and the figures around them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.core.errors import unknown
from regraft.web.labelling.session import Session
from regraft.web.labelling.worker import Worker

_FEW_CLIPS = "A figure needs 30 clips or photos, as the frames of one clip cannot score each other."
GRID_SIZE = 24  # as many as fit on one screen, so that nobody accepts an image that they have not seen
_SMALL_GRID_SIZE = 12  # for tags, in a small window, and for offers that rest on little but a name
_NONE = np.empty(0, np.int64)


class Views:
    """The views at one moment. Making this object is cheap, and it does not follow later changes."""

    def __init__(self, session: Session, worker: Worker, is_small: bool = False) -> None:
        self._session = session
        self._worker = worker
        self._folder = session.folder
        self._snapshot = session.snapshot
        self._embeddings = worker.embeddings
        self._predictions = worker.predictions
        self._found = worker.found
        self._grid_size = _SMALL_GRID_SIZE if session.is_tags or is_small else GRID_SIZE
        self._unreadable = dict(session.folder.unreadable)

        snapshot, groups = self._snapshot, worker.groups
        self._is_readable = np.ones(len(self._folder), bool)
        self._is_readable[list(self._unreadable)] = False
        self._is_waiting = self._is_readable & ~snapshot.is_labelled & ~snapshot.is_skipped
        # To show the model's answer for a copy of a held-out image would be to show it for that image.
        self._is_hidden = np.isin(groups, groups[snapshot.is_held_out])
        self._is_open = self._is_waiting & ~self._is_hidden

    def grid(self, view: str, name: str = "", passed: Sequence[int] = ()) -> dict[str, Any]:
        """Return one screen of a view. `name` is a class, an image's name for `similar`, or a search's words.

        Each label reorders the view, so a later screen is known by the images that were `passed`, not by a position.
        """
        images = self.images(view, name)
        rest = images[~np.isin(images, passed)]
        is_by_name = bool(view == "offers" and self._predictions and name in self._predictions.by_name)
        size = _SMALL_GRID_SIZE if is_by_name else self._grid_size
        return {
            "tiles": self.tiles(rest[:size].tolist()),
            "start": len(images) - len(rest),
            "size": size,
            "total": len(images),
            "informed": self._embeddings is not None,
            "isByName": is_by_name,
            "searched": len(self._found[1]),
        }

    def images(self, view: str, name: str = "") -> np.ndarray:
        """Return a view's images, in the order in which they are shown."""
        snapshot = self._snapshot
        match view:
            case "start":
                return self._typical()
            case "offers":
                return self._offers(name)
            case "unsure":
                return self._unsure()
            case "unlike":
                return self._unlike()
            case "similar":
                return self._similar(name)
            case "search":
                query, images = self._found
                return images[self._is_open[images]] if query == name else _NONE
            case "check":
                shuffled = self._folder.shuffled[::-1]
                return shuffled[(self._is_waiting & snapshot.is_validation)[shuffled]]
            case "mistakes":
                return self._mistakes()
            case "labelled":
                newest_first = reversed(snapshot.labels.items())
                return np.array([image for image, labels in newest_first if not name or name in labels], np.int64)
            case "unlabelled":
                return np.flatnonzero(self._is_waiting)
            case "skipped":
                return np.flatnonzero(snapshot.is_skipped & self._is_readable)
            case "unreadable":
                return np.flatnonzero(~self._is_readable)
        raise unknown("view", view, ("start", "offers", "unsure", "unlike", "similar", "check", "mistakes", "labelled"))

    def tiles(self, images: list[int]) -> list[dict[str, Any]]:
        """Return what the page shows of each image."""
        snapshot, predictions = self._snapshot, self._predictions
        return [
            {
                "id": image,
                "name": self._folder.names[image],
                "labels": snapshot.labels.get(image),
                "guess": predictions.labels_of(image) if predictions and not self._is_hidden[image] else None,
                "isSuspect": bool(predictions and predictions.is_suspect[image] and not self._is_hidden[image]),
                "skipped": bool(snapshot.is_skipped[image]),
                "error": self._unreadable.get(image),
            }
            for image in images
        ]

    def summary(self) -> dict[str, Any]:
        """Return the classes, the counts, the accuracy and the worker's progress."""
        snapshot, predictions = self._snapshot, self._predictions
        sizes = Counter(name for labels in snapshot.labels.values() for name in labels)
        offers = {}
        if predictions:
            counts = predictions.chosen[self._is_open & predictions.is_known].sum(axis=0).tolist()
            offers = dict(zip(predictions.classes, counts, strict=True))
        checks, words = len(self.images("check")), self._worker.words
        return {
            "version": snapshot.version,
            "classes": [
                {"name": name, "count": sizes[name], "offers": offers.get(name, 0)} for name in snapshot.classes
            ],
            "renamed": snapshot.renamed,
            "counts": {
                "images": int(self._is_readable.sum()),
                "labelled": len(snapshot.labels),
                "unlabelled": int(self._is_waiting.sum()),
                "check": checks,
                "mistakes": int(predictions.is_suspect[self._mistakes()].sum()) if predictions else 0,
                "skipped": len(self.images("skipped")),
                "unreadable": len(self._unreadable),
            },
            "accuracy": predictions.accuracy._asdict() if predictions and predictions.accuracy else None,
            "noFigure": _FEW_CLIPS if self._folder.has_few_clips else predictions.no_figure if predictions else "",
            "checksDue": min(checks, self._session.checks_due) if predictions else 0,
            "hasModel": predictions is not None,
            "hasFeatures": self._embeddings is not None,
            "isFresh": self._worker.is_fresh,
            "read": self._worker.images_read,
            "toRead": len(self._folder),
            "failure": self._worker.failure,
            "hasWords": self._worker.has_words,
            "wordsRead": (int(words.is_read.sum()) if words else 0) if self._worker.is_reading_words else None,
            "wordsFailure": words.failure if words else "",
            "search": self._found[0],
            "searched": len(self._found[1]),
        }

    def _typical(self) -> np.ndarray:
        """Return the images that best stand for all, or random ones for as long as there are no features."""
        images = self._folder.shuffled[self._is_open[self._folder.shuffled]]
        if self._embeddings is not None:
            picks = self._embeddings.most_typical(images, np.flatnonzero(self._snapshot.is_labelled), self._grid_size)
            if len(picks):
                return picks
        return images[: self._grid_size]

    def _offers(self, name: str) -> np.ndarray:
        predictions = self._predictions
        if not predictions or name not in predictions.classes:
            return _NONE
        column = predictions.classes.index(name)
        is_offered = self._is_open & predictions.is_known & predictions.chosen[:, column]
        return _lowest_first(-predictions.margins[:, column], is_offered)

    def _unsure(self) -> np.ndarray:
        if not self._predictions:
            return _NONE
        return _lowest_first(self._predictions.certainty, self._is_open & self._predictions.is_known)

    def _unlike(self) -> np.ndarray:
        if self._embeddings is None or not self._snapshot.labels:
            return _NONE
        similarity = self._embeddings.similarity(np.flatnonzero(self._snapshot.is_labelled))
        return _lowest_first(similarity, self._is_open & self._embeddings.is_ready)

    def _similar(self, name: str) -> np.ndarray:
        image = self._folder.positions.get(name)
        if image is None or self._embeddings is None or not self._embeddings.is_ready[image]:
            return _NONE
        is_shown = self._is_open & self._embeddings.is_ready
        is_shown[image] = not self._is_hidden[image]
        return _lowest_first(-self._embeddings.similarity(np.array([image])), is_shown)

    def _mistakes(self) -> np.ndarray:
        """Return the labels that are probably wrong, and then all others with which the model disagrees.

        Held-out ones are left alone: correcting them on the model's word would flatter its accuracy.
        """
        snapshot, predictions = self._snapshot, self._predictions
        if not predictions:
            return _NONE
        may_be_doubted = snapshot.is_labelled & ~snapshot.is_reviewed & ~self._is_hidden & predictions.is_known
        return _lowest_first(-predictions.doubt - 10 * predictions.is_suspect, may_be_doubted & (predictions.doubt > 0))


def _lowest_first(values: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    images = np.flatnonzero(is_included)
    return images[np.argsort(values[images], kind="stable")]
