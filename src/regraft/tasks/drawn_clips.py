"""Writing the drawings of a clip's frames as a clip that any player opens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from regraft.core.files import atomic
from regraft.tasks.drawing import free_path

DRAWN_CLIP = ".mp4"
_TICK = Fraction(1, 10_000)  # seconds: the precision of a frame's time
_BT601 = 6  # the colour matrix that frames are converted with. Unless the file says so, players guess from its size.


@contextmanager
def drawn_clip(place: Path, name: str) -> Iterator[Callable[[float, np.ndarray], None]]:
    """Yield a function that adds a frame at a time in seconds. `place` is the file, or the folder for it.

    The file appears when the block ends without an error, if there was any frame.
    """
    import av

    stream: Any = None
    last_tick = -1

    def add(time: float, pixels: np.ndarray) -> None:
        nonlocal stream, last_tick
        if stream is None:
            path = resources.enter_context(
                atomic(place if place.suffix == DRAWN_CLIP else free_path(place, name, ".mp4"))
            )
            container = resources.enter_context(av.open(resources.enter_context(path.open("wb")), "w", "mp4"))
            # Without reordered frames, the file's length stays right at a variable frame rate.
            stream = container.add_stream("h264", options={"preset": "veryfast", "bf": "0"})
            codec = stream.codec_context
            codec.height, codec.width = (side + side % 2 for side in pixels.shape[:2])  # as its colours are halved
            codec.pix_fmt, codec.time_base, codec.colorspace = "yuv420p", _TICK, _BT601
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        last_tick = max(last_tick + 1, round(time / _TICK))  # the times of a damaged clip may run backwards
        frame.pts, frame.time_base = last_tick, _TICK
        stream.container.mux(stream.encode(frame))

    with ExitStack() as resources:
        yield add
        if stream is not None:
            stream.container.mux(stream.encode(None))
