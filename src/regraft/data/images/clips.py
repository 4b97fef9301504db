"""Clips of video, read through PyAV as upright frames at their own times.

A frame has a path of its own, in the form that browsers know: `clip.mp4#t=12.5` is the one on screen after 12.5 s.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from regraft.core.extras import require_extra
from regraft.data.images.files import UnreadableError, starts_like_an_image

CLIP_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"),
)
SECONDS_BETWEEN_EXAMPLES = 1.0  # frames that are closer are too alike to be worth a label each

# FFmpeg is handed an open file, and may open nothing itself. Nor may it take the file for a playlist.
_ONLY_THIS_FILE = {"protocol_whitelist": "none", "format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv"}
_FRAME_PATH = re.compile(r"(.+)#t=([0-9]{1,9}(?:\.[0-9]+)?)", re.DOTALL)
_DECIMALS = 4  # of a time in seconds, as in the CSV files of `predict`
_SLACK_SECONDS = 0.25  # by which a whole file may end before the length that it states
_NOT_A_CLIP = "not a clip in a known format, or cut off before its index was written"


def is_clip(path: str) -> bool:
    """Return whether a file has the name of a clip, and is no image in disguise."""
    return path.lower().endswith(CLIP_SUFFIXES) and os.path.isfile(path) and not starts_like_an_image(path)


def frame_path(clip: str, time: float) -> str:
    return f"{clip}#t={f'{time:.{_DECIMALS}f}'.rstrip('0').rstrip('.')}"


def clip_and_time(path: str) -> tuple[str, float | None]:
    """Return the clip and the time that the path of a frame names. Any other path comes back as it is, with None.

    >>> clip_and_time("walk.mp4#t=12.5"), clip_and_time("photo.jpg")
    (('walk.mp4', 12.5), ('photo.jpg', None))
    """
    match = "#t=" in path and _FRAME_PATH.fullmatch(path)
    return (match[1], float(match[2])) if match and match[1].lower().endswith(CLIP_SUFFIXES) else (path, None)


@contextmanager
def open_clip(path: str) -> Iterator["Clip"]:
    """Yield the clip in a file. If it cannot be read, then or inside the block, UnreadableError gives the reason."""
    require_extra("video")
    import av

    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise UnreadableError(error.strerror if os.path.lexists(path) else "the file is missing") from None
    with file:
        try:
            container = av.open(file, "r", container_options=_ONLY_THIS_FILE)
        except (av.FFmpegError, OSError):
            raise UnreadableError(_NOT_A_CLIP) from None
        with container:
            yield Clip(container)


def frame_at(path: str, time: float) -> np.ndarray:
    """Return the frame that is on screen at a time."""
    # Some formats land on a key frame after the time that was asked for.
    for start in (time, time - 2, time - 30, 0):
        with open_clip(path) as clip:
            if (pixels := clip.frame_at(time, start)) is not None:
                return pixels
    raise UnreadableError(f"the clip has no frame at {time:g} s")


class Clip:
    """The video stream of an open file. It can be gone through once. Times are in seconds from its first frame."""

    def __init__(self, container: Any) -> None:
        from av.video.reformatter import VideoReformatter

        self._container = container
        self._stream = stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise UnreadableError("it holds no video that can be decoded")
        self._start = stream.start_time or 0
        self._stated_seconds = (container.duration or 0) / 1e6
        self._reformatter = VideoReformatter()
        self._is_damaged = False

    def expected_frames(self, every: float | None) -> int:
        """Return about how many frames `frames` gives, for a progress bar."""
        count = self._stream.frames or round(self._stated_seconds * (self._stream.average_rate or 30))
        return max(1, min(count, math.ceil(self._stated_seconds / every)) if every else count)

    def frames(self, every: float | None) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the time and the pixels of each frame, or of the first in each span of `every` seconds.

        A cut or damaged file gives the frames that it has, and then raises UnreadableError.
        """
        self._stream.codec_context.thread_type = "AUTO"
        is_wanted, time = _sampler(every), None
        for time, frame in self._decoded():
            if is_wanted(time):
                yield time, self._upright(frame)
        if time is None:
            raise UnreadableError("none of its frames can be decoded")
        if self._is_damaged:
            raise UnreadableError(f"it is cut off or damaged, so frames are missing; the last one is at {time:g} s")

    def times(self, every: float) -> tuple[list[float], bool]:
        """Return the times that `frames` would give, without decoding any, and whether the file is cut or damaged."""
        whole = (each for each in self._packets() if each.pts is not None and not (each.is_discard or each.is_corrupt))
        times = sorted(self._seconds(packet.pts) for packet in whole)
        return list(filter(_sampler(every), times)), self._is_damaged

    def frame_at(self, time: float, start: float) -> np.ndarray | None:
        """Return the frame that is on screen at `time`, if decoding from the key frame before `start` reaches it."""
        import av

        if start > 0:
            try:
                self._container.seek(self._start + round(start / self._stream.time_base), stream=self._stream)
            except av.FFmpegError:
                return None
        shown, shown_until = None, -math.inf
        for own, frame in self._decoded():
            if own > time and (shown or start > 0):
                return shown and self._upright(shown)
            if own >= time:
                return self._upright(frame)
            shown, shown_until = frame, own + frame.duration * self._stream.time_base
        return self._upright(shown) if time < shown_until else None

    def _packets(self) -> Iterator[Any]:
        """Yield the packets of the video, and note whether the file ends before the length that it states."""
        import av

        end = 0.0
        try:
            for packet in self._container.demux():  # the sound counts for that length too
                if packet.pts is not None:
                    end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
                if packet.stream is self._stream and packet.size:
                    self._is_damaged |= packet.is_corrupt
                    yield packet
        except (av.FFmpegError, OSError):
            self._is_damaged = True
        self._is_damaged |= end < self._stated_seconds - _SLACK_SECONDS

    def _decoded(self) -> Iterator[tuple[float, Any]]:
        import av

        for packet in chain(self._packets(), [None]):  # None asks for the frames that the decoder still holds
            if packet is not None and packet.is_corrupt:
                continue
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._is_damaged = True
                continue
            for frame in frames:
                if frame.is_corrupt or frame.pts is None:
                    self._is_damaged = True
                else:
                    yield self._seconds(frame.pts), frame

    def _seconds(self, timestamp: int) -> float:
        return max(0.0, round(float((timestamp - self._start) * self._stream.time_base), _DECIMALS))

    def _upright(self, frame: Any) -> np.ndarray:
        """Return a frame as a player shows it: with square pixels, and turned or mirrored by its display matrix."""
        stretch = min(max(self._stream.sample_aspect_ratio or 1, 1 / 4), 4)
        width = max(1, round(frame.width * stretch))
        pixels = self._reformatter.reformat(frame, width=width, format="rgb24", threads=1).to_ndarray()
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return pixels
        a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()  # (x, y) is shown at (ax + cy, bx + dy)
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _sampler(every: float | None) -> Callable[[float], bool]:
    """Return a function that is given times in order, and says which is the first in its span of `every` seconds."""
    last_span = None

    def is_first(time: float) -> bool:
        nonlocal last_span
        if every is None:
            return True
        before, last_span = last_span, math.floor(time / every + 1e-9)  # 0.3 / 0.1 is just under 3
        return last_span != before

    return is_first
