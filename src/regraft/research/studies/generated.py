"""The data of the smoke scale: coloured stripes at several angles, and scenes with a striped square."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from regraft.core.files import atomic, write_json
from regraft.core.processes import on_first_process

_SIDE = 32
_SCENE_SIDE = 64
_CLASS_COUNTS = {"stripes": 8, "domains/first": 2, "domains/second": 3}
_IMAGES_A_CLASS = {"train": 6, "test": 3}
_ANNOTATIONS = "_annotations.coco.json"


def write_generated(root: Path) -> None:
    """Write the data sets, unless they are there. Studies that start side by side wait for one another."""

    def write_if_missing() -> None:
        last_file = root / "scenes" / "test" / _ANNOTATIONS
        with FileLock(root.parent / "locks" / root.name):
            if not last_file.exists():
                _write(root)

    on_first_process(write_if_missing)


def _write(root: Path) -> None:
    random = np.random.default_rng(0)
    for split, count in _IMAGES_A_CLASS.items():
        for name, classes in _CLASS_COUNTS.items():
            for label, number in np.ndindex(classes, count):
                _save(root / name / split / str(label) / f"{number}.png", _stripes(np.pi * label / classes, random))
        _write_scenes(root / "scenes" / split, count, random)


def _write_scenes(folder: Path, count: int, random: np.random.Generator) -> None:
    images, annotations = [], []
    for number in range(count):
        pixels = random.integers(0, 60, (_SCENE_SIDE, _SCENE_SIDE, 3), np.uint8)
        left, top = random.integers(0, _SCENE_SIDE - _SIDE, 2).tolist()
        right, bottom = left + _SIDE, top + _SIDE
        pixels[top:bottom, left:right] = _stripes(0, random)
        _save(folder / f"{number}.png", pixels)
        images.append({"id": number, "file_name": f"{number}.png", "width": _SCENE_SIDE, "height": _SCENE_SIDE})
        annotations.append(
            {"id": number + 1, "image_id": number, "category_id": 1, "bbox": [left, top, _SIDE, _SIDE]}
            | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
        )
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "square"}]}
    write_json(folder / _ANNOTATIONS, content)


def _stripes(angle: float, random: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[:_SIDE, :_SIDE]
    wave = np.sin(random.uniform(0.5, 0.8) * (x * np.cos(angle) + y * np.sin(angle)) + random.uniform(0, 6))
    return (128 + wave[..., None] * random.uniform(40, 120, 3)).astype(np.uint8)


def _save(path: Path, pixels: np.ndarray) -> None:
    with atomic(path) as partial:
        Image.fromarray(pixels).save(partial, "PNG")
