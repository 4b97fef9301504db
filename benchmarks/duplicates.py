"""How many copies of each kind are found, what is linked in real sets, and how the time grows with the images."""

import io
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from common import TASKS, arguments, empty_cache, record
from PIL import Image, ImageEnhance
from sklearn.datasets import load_digits

from regraft.data.copies.duplicates import duplicate_groups
from regraft.data.image_set import ImageSet
from regraft.data.images.items import MemoryItem
from regraft.data.sources import open_splits
from regraft.data.store import PixelStore, build_store

SETS = (
    *(f"tasks/{task}" for task in TASKS),
    *("defects/bottles", "defects/commutators", "pool/aerial", "wild/eggs", "coco/facades", "coco/coco32"),
    *("tags/landuse", "numbers/aquarium", "imagenette96", "cifar100"),
)
SIDE = 64
ORIGINALS = 20  # of each set, for each kind of copy
COUNTS = (4_000, 16_000, 64_000, 256_000)


def saved(image: Image.Image, form: str = "JPEG", quality: int = 85) -> bytes:
    file = io.BytesIO()
    image.save(file, form, quality=quality)
    return file.getvalue()


def scaled(image: Image.Image, factor: float, method: int = Image.Resampling.BILINEAR) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), method)


def cropped(image: Image.Image, share: float) -> Image.Image:
    return image.crop((round(image.width * share), round(image.height * share), image.width, image.height))


KINDS: dict[str, Callable[[Image.Image], bytes]] = {
    "half the size": lambda image: saved(scaled(image, 0.5)),
    "48 px": lambda image: saved(scaled(image, 48 / min(image.size))),
    "32 px": lambda image: saved(scaled(image, 32 / min(image.size))),
    "0.6 of the size, nearest pixel": lambda image: saved(scaled(image, 0.6, Image.Resampling.NEAREST)),
    "JPEG at 50": lambda image: saved(image, quality=50),
    "JPEG at 20": lambda image: saved(image, quality=20),
    "JPEG at 10": lambda image: saved(image, quality=10),
    "WebP at 60": lambda image: saved(image, "WEBP", 60),
    "GIF": lambda image: saved(image, "GIF"),
    "10% brighter": lambda image: saved(ImageEnhance.Brightness(image).enhance(1.1)),
    "mirrored": lambda image: saved(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
    "a quarter turn": lambda image: saved(image.transpose(Image.Transpose.ROTATE_90)),
    "2% cropped": lambda image: saved(cropped(image, 0.02)),
    "10% cropped": lambda image: saved(cropped(image, 0.1)),
}


def store_of(contents: Sequence[Any], side: int = SIDE) -> PixelStore:
    """Return a store of nameless images, in which only the pixels can make a link."""
    items = [MemoryItem(contents.__getitem__, row) for row in range(len(contents))]
    return build_store(ImageSet.of("images", items, [None] * len(items)), side)


def splits_of(folder: Path) -> dict[str, list[Any]]:
    if (folder / "train.parquet").exists():
        tables = {split: pq.read_table(folder / f"{split}.parquet") for split in ("train", "test")}
        return {split: [cell["bytes"] for cell in table["image"].to_pylist()] for split, table in tables.items()}
    if (folder / "train.csv").exists():
        lines = {split: (folder / f"{split}.csv").read_text().splitlines()[1:] for split in ("train", "test")}
        return {split: [folder / line.split(",")[0] for line in rows] for split, rows in lines.items()}
    found = {part.name: sorted([*part.rglob("*.jpg"), *part.rglob("*.png")]) for part in sorted(folder.iterdir())}
    return {split: files for split, files in found.items() if files and split != "masks"}


def links(stores: dict[str, PixelStore]) -> dict[str, Any]:
    """Count the sets of copies by the splits that they lie in."""
    started = time.process_time()
    groups = duplicate_groups(*stores.values())
    seconds = time.process_time() - started
    splits = np.repeat(list(stores), [len(store) for store in stores.values()])
    sizes = np.bincount(groups)
    sets = Counter(" and ".join(np.unique(splits[groups == group])) for group in np.flatnonzero(sizes > 1))
    return {"images": len(groups), "sets": dict(sorted(sets.items())), "largest": int(sizes.max()), "seconds": seconds}


def shares_found(contents: list[Any]) -> dict[str, float]:
    """Return the share of each kind of copy that is grouped with its original, among up to 300 other images."""
    contents = contents[:: len(contents) // 300 + 1]
    rows = np.linspace(0, len(contents) - 1, ORIGINALS).astype(int)
    files = [io.BytesIO(contents[row]) if isinstance(contents[row], bytes) else contents[row] for row in rows]
    originals = [Image.open(file).convert("RGB") for file in files]
    store = store_of(contents)
    shares = {}
    for kind, copied in KINDS.items():
        groups = duplicate_groups(store, store_of([copied(image) for image in originals]))
        shares[kind] = float(np.mean(groups[rows] == groups[len(store) :]))
    return shares


def growth(count: int) -> dict[str, float]:
    """Return the time and the errors on random blotches, a tenth of them blank and a tenth noisy copies."""
    random, tenth = np.random.default_rng(0), count // 10
    coarse = random.integers(30, 226, (count, 16, 16, 1), np.uint8)
    coarse[:tenth] = coarse[tenth : 2 * tenth] + random.integers(0, 12, (tenth, 16, 16, 1), np.uint8)
    coarse[-tenth:] = 255
    store = store_of(coarse[..., 0], side=32)
    started = time.process_time()
    groups = duplicate_groups(store)
    seconds = time.process_time() - started
    found = groups[:tenth] == groups[tenth : 2 * tenth]
    false_links = count - found.sum() - (tenth - 1) - len(np.unique(groups))
    return {"seconds": seconds, "found": found.mean(), "false_links": int(false_links)}


def main() -> None:
    data = arguments(__doc__).parse_args().data
    figures: dict[str, dict[Any, Any]] = {"found": {}, "links": {}, "growth": {}}
    with empty_cache():
        for name in SETS:
            splits = splits_of(data / name)
            figures["found"][name] = shares_found([content for split in splits.values() for content in split])
            side = 32 if name == "cifar100" else SIDE
            figures["links"][name] = links({split: store_of(contents, side) for split, contents in splits.items()})
        digits = (load_digits().images * 255 / 16).astype(np.uint8)
        figures["links"]["digits"] = links({"all": store_of(digits, side=8)})
        eggs = {split: build_store(images, SIDE) for split, images in open_splits(data / "wild/eggs").items()}
        figures["links"]["wild/eggs, with file names"] = links(eggs)
        figures["growth"] = {count: growth(count) for count in COUNTS}
    record("duplicates", figures)


if __name__ == "__main__":
    main()
