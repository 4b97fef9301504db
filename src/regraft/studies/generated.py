"""The data of the smoke scale: coloured stripes at several angles, and scenes with a striped square."""

from pathlib import Path

import numpy as np
from PIL import Image

from regraft.base.files import atomic, write_json
from regraft.runtime.processes import on_first_process

_SIDE, _SCENE = 32, 64
_SETS = {"stripes": 8, "domains/first": 2, "domains/second": 3}  # with their numbers of classes
_A_CLASS = {"train": 6, "test": 3}
_ANNOTATIONS = "_annotations.coco.json"


def write_generated(root: Path) -> None:
    if not on_first_process((root / "scenes" / "test" / _ANNOTATIONS).exists):  # it is written last
        on_first_process(lambda: _write(root))


def _write(root: Path) -> None:
    random = np.random.default_rng(0)
    for split, count in _A_CLASS.items():
        for name, classes in _SETS.items():
            for kind, number in np.ndindex(classes, count):
                _save(root / name / split / str(kind) / f"{number}.png", _stripes(np.pi * kind / classes, random))
        images, annotations = [], []
        for number in range(count):
            pixels = random.integers(0, 60, (_SCENE, _SCENE, 3), np.uint8)
            left, top = random.integers(0, _SCENE - _SIDE, 2).tolist()
            right, bottom = left + _SIDE, top + _SIDE
            pixels[top:bottom, left:right] = _stripes(0, random)
            _save(root / "scenes" / split / f"{number}.png", pixels)
            images.append({"id": number, "file_name": f"{number}.png", "width": _SCENE, "height": _SCENE})
            annotations.append(
                {"id": number + 1, "image_id": number, "category_id": 1, "bbox": [left, top, _SIDE, _SIDE]}
                | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
            )
        content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "square"}]}
        write_json(root / "scenes" / split / _ANNOTATIONS, content)


def _stripes(angle: float, random: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[:_SIDE, :_SIDE]
    wave = np.sin(random.uniform(0.5, 0.8) * (x * np.cos(angle) + y * np.sin(angle)) + random.uniform(0, 6))
    return (128 + wave[..., None] * random.uniform(40, 120, 3)).astype(np.uint8)


def _save(path: Path, pixels: np.ndarray) -> None:
    with atomic(path) as partial:
        Image.fromarray(pixels).save(partial, "PNG")
