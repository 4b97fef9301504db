"""Decoding a list of images a chunk at a time, so that predicting needs no more memory for a million than for ten."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, digest, read_all
from regraft.data.store import PixelStore


class Chunk(NamedTuple):
    names: list[str]
    errors: list[str | None]  # why each image cannot be read, or None if it can
    readable: PixelStore


def read_in_chunks(images: ImageSet, side: int, scale: DepthScale, chunk_size: int) -> Iterator[Chunk]:
    results, start = read_all(images.items, side, scale), 0
    while chunk := list(islice(results, chunk_size)):
        decoded = {start + place: result for place, result in enumerate(chunk) if isinstance(result, Decoded)}
        pixels = np.array([image.pixels for image in decoded.values()], np.uint8)
        readable = PixelStore(
            images=images.subset(np.array(list(decoded), np.int64)),
            side=side,
            scale=scale,
            aspects=np.array([image.size[0] / image.size[1] for image in decoded.values()], np.float32),
            digests=np.frombuffer(b"".join(map(digest, pixels)), np.uint64).reshape(-1, 2),
            pixels=pixels,
            rows=np.arange(len(decoded)),
        )
        names = [item.name for item in images.items[start : start + len(chunk)]]
        yield Chunk(names, [result if isinstance(result, str) else None for result in chunk], readable)
        start += len(chunk)
