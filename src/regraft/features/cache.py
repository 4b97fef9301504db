"""Features on disk, found again by the content of the image and of the encoder."""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from regraft.core import cache
from regraft.core.progress import warn


class FeatureCache:
    """One encoder's features in an SQLite file, which is safe against crashes and parallel runs.

    If the file cannot be used, the work goes on without it.
    """

    def __init__(self, key: str, *, create: bool = True) -> None:
        self.path = cache.entry(key, ".features")
        self.database: sqlite3.Connection | None = None
        if not (create or self.path.exists()):
            return
        with self._failing_softly():
            self.database = sqlite3.connect(self.path, timeout=60)
            self.database.execute("PRAGMA synchronous = OFF")  # each value has a checksum
            self.database.execute(
                "CREATE TABLE IF NOT EXISTS features (image BLOB, stage TEXT, crc INT, content BLOB, "
                "PRIMARY KEY (image, stage))"
            )

    def get(self, image: bytes, stages: Sequence[str]) -> list[np.ndarray] | None:
        """Return an image's flattened features for each stage, or None unless all of them are there and intact."""
        with self._failing_softly():
            if self.database:
                query = "SELECT crc, content FROM features WHERE image = ? AND stage = ?"
                rows = [self.database.execute(query, (image, stage)).fetchone() for stage in stages]
                if all(row and isinstance(row[1], bytes) and row[0] == zlib.crc32(row[1]) for row in rows):
                    return [np.frombuffer(content, np.float32) for _, content in rows]
        return None

    def put(self, images: Sequence[bytes], stages: Sequence[str], features: Sequence[np.ndarray]) -> None:
        contents = [
            (image, stage, values.tobytes())
            for stage, batch in zip(stages, features, strict=True)
            for image, values in zip(images, batch, strict=True)
        ]
        with self._failing_softly():
            if self.database:
                with self.database:
                    rows = ((image, stage, zlib.crc32(content), content) for image, stage, content in contents)
                    self.database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)

    def close(self) -> None:
        if self.database:
            self.database.close()
        self.database = None

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            self.close()
            warn(f"The feature cache {self.path} cannot be used ({error}), so these features are not kept.")
            if not isinstance(error, sqlite3.OperationalError):  # damaged, rather than busy or full
                with suppress(OSError):
                    self.path.unlink()
