"""Finding COCO annotations and their images: in COCO's own layout, in Roboflow's, or as one file."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from regraft.base import limits
from regraft.base.errors import RegraftError, some
from regraft.base.progress import say
from regraft.data.folders import SPLIT_NAMES

_BESIDE_IMAGES = "_annotations.coco.json"
_COCO_KEYS = {"images", "annotations", "categories"}
_PEEKED_BYTES = 4_000_000


class CocoFile(NamedTuple):
    path: Path
    images: Path  # the folder that its file names start from


def coco_files(data: Any, labels: Any = None) -> dict[str, CocoFile]:
    """The annotations of each split, or nothing if the data is of another kind."""
    if not isinstance(data, str | os.PathLike) or not os.path.exists(root := Path(data).expanduser()):
        return {}
    if labels is not None:
        is_coco = isinstance(labels, str | os.PathLike) and _is_coco(Path(labels).expanduser())
        return {"train": CocoFile(Path(labels).expanduser(), root)} if is_coco else {}
    if not root.is_dir():
        return {"train": CocoFile(root, _images_of(root))} if _is_coco(root) else {}
    if os.path.isfile(root / _BESIDE_IMAGES):
        return {"train": CocoFile(root / _BESIDE_IMAGES, root)}
    named = [(path.parent.name, path) for path in sorted(root.glob(f"*/{_BESIDE_IMAGES}"))]
    named = named or [(_suffix(path), path) for path in sorted(root.glob("annotations/instances_*.json"))]
    splits = [SPLIT_NAMES.get(re.sub(r"\d+$", "", name.casefold())) for name, _ in named]
    if len(named) == 1:
        splits = [splits[0] or "train"]
    if None in splits or len(set(splits)) < len(splits):
        raise RegraftError(
            f"It is unclear which split each of {some(path for _, path in named)} is. Name the one to use, "
            "or keep one each for train, val and test."
        )
    return {str(split): CocoFile(path, _images_of(path)) for split, (_, path) in zip(splits, named, strict=True)}


def coco_for_scoring(files: dict[str, CocoFile]) -> CocoFile:
    """Of several splits, the one furthest from training."""
    name = next((name for name in ("test", "validation") if name in files), next(iter(files)))
    if len(files) > 1:
        say(f"Scoring the {name} split.")
    return files[name]


def _is_coco(path: Path) -> bool:
    """Return whether a file is meant as COCO. A damaged one counts, so that reading it can say what is wrong."""
    if path.suffix.lower() != ".json":
        return False
    try:
        if path.stat().st_size > limits.COCO_BYTES.most:
            return True
        with path.open("rb") as file:
            start = file.read(_PEEKED_BYTES).decode("utf-8-sig", "replace").lstrip()
    except OSError:
        return True
    if start.startswith("["):
        return False
    try:
        content, _ = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):  # damaged, or longer than the part that was read
        first_key = re.match(r'\{\s*"(\w+)"', start)
        return not (first_key and first_key[1] in ("classes", "labels"))
    return isinstance(content, dict) and not _COCO_KEYS.isdisjoint(content)


def _suffix(path: Path) -> str:
    return path.stem.removeprefix("instances_")


def _images_of(path: Path) -> Path:
    if path.name == _BESIDE_IMAGES:
        return path.parent
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    usual = root / _suffix(path), root / "images" / _suffix(path), root / "images"
    return next((folder for folder in usual if os.path.isdir(folder)), root)
