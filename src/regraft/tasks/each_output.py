"""Running a model over photos and clips in their order, and saving what it draws. Memory stays flat throughout."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

import numpy as np

from regraft.core.progress import progress
from regraft.data.image_set import ImageSet
from regraft.data.images.clips import frame_path, open_clip
from regraft.data.images.files import UnreadableError
from regraft.data.images.items import ClipItem, HeldItem
from regraft.tasks.drawn_clips import drawn_clip
from regraft.tasks.task import Outputs

Run = Callable[[ImageSet, bool], Iterator[Outputs | str]]
_Named = Iterator[tuple[str, Outputs | str]]

# Of the decoded frames that a model is given at once.
_MOST_FRAMES = 128
_MOST_BYTES = 200_000_000


def each_output(run: Run, images: ImageSet, draw: Path | None) -> _Named:
    """Yield the name of each photo or frame with its outputs, or with the reason why it has none."""
    for are_clips, rows in groupby(range(len(images)), lambda row: isinstance(images.items[row], ClipItem)):
        part = images.subset(np.fromiter(rows, np.int64))
        if not are_clips:
            yield from _each_photo(run, part, draw)
        for item in part.items:
            if isinstance(item, ClipItem):
                yield from _each_frame(run, item, draw)


def _each_photo(run: Run, images: ImageSet, draw: Path | None) -> _Named:
    with progress("Predicting", len(images)) as advance:
        for item, outputs in zip(images.items, run(images, bool(draw)), strict=True):
            if draw and not isinstance(outputs, str):
                outputs.pop("drawing").save(draw, item.name)
            yield item.name, outputs
            advance(1)


def _each_frame(run: Run, item: ClipItem, draw: Path | None) -> _Named:
    """A clip that cannot be read to its end gets one more entry, under its own name, with the reason."""
    with drawn_clip(draw, item.name) if draw else nullcontext() as add_drawing:
        try:
            with open_clip(item.path) as clip, progress("Predicting", clip.expected_frames(item.every)) as advance:
                for chunk in _in_chunks(clip.frames(item.every)):
                    frames = [HeldItem(frame_path(item.name, time), pixels) for time, pixels in chunk]
                    results = run(ImageSet.of(item.name, frames, [None] * len(frames)), bool(draw))
                    for (time, _), frame, outputs in zip(chunk, frames, results, strict=True):
                        if add_drawing and not isinstance(outputs, str):
                            add_drawing(time, outputs.pop("drawing").pixels)
                        yield frame.name, outputs
                        advance(1)
                    del frames, results, chunk[:]  # before the next ones are decoded
        except UnreadableError as error:
            yield item.name, str(error)


def _in_chunks(frames: Iterator[tuple[float, np.ndarray]]) -> Iterator[list[tuple[float, np.ndarray]]]:
    """Yield the frames a few at a time. Those before an error come first."""
    chunk, failure = [], None
    try:
        for time, pixels in frames:
            chunk.append((time, pixels))
            if len(chunk) >= min(_MOST_FRAMES, _MOST_BYTES / pixels.nbytes):
                yield chunk
                chunk = []
    except UnreadableError as error:
        failure = error
    if chunk:
        yield chunk
    if failure:
        raise failure
