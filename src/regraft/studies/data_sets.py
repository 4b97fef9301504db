"""Where a study's data sets come from: the user's folders, or their public homes. `sets/` describes those."""

import hashlib
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from regraft.base.errors import RegraftError
from regraft.base.files import PathLike
from regraft.data.coco_layout import CocoFile, coco_files, coco_for_scoring
from regraft.data.folders import split_folders
from regraft.data.image_set import ImageSet
from regraft.data.memory import read_memory
from regraft.data.sources import Splits, open_splits, training_split
from regraft.runtime.processes import one_a_machine_first
from regraft.studies.generated import write_generated
from regraft.studies.selection import Collection

_SETS = {path.stem: path for path in (Path(__file__).parent / "sets").glob("*.toml")}
_GENERATED = "generated"


class DataSets:
    """`data` is a folder that holds the sets by name, or else stands in for the one that is pretrained on.

    `on` stands in for a target that is another set.
    """

    def __init__(self, data: PathLike | None, on: PathLike | None, work: Path, validate: bool) -> None:
        self.data, self.on = (None if each is None else Path(each).expanduser() for each in (data, on))
        self.work, self.validate = work, validate
        self._opened: dict[object, Collection] = {}

    def collection(self, name: str, is_source: bool, member: str = "") -> Collection:
        path, about = self._place(name, is_source), _about(name)
        if (key := (path or name, member)) not in self._opened:
            if path is None or _is_download(path, about):
                splits = _by_torchvision(name, about, path or self.work / "downloads", download=path is None)
            else:
                splits = open_splits(path / member)
            training_split(splits)
            self._opened[key] = Collection(splits, about.get("unseen", []), self.validate)
        return self._opened[key]

    def members(self, name: str) -> dict[str, str]:
        """The data sets in a folder of them, each with its path from there. A lone set is its own only member."""
        folder = self._needed(name)
        if not folder.is_dir() or split_folders(folder):
            return {folder.name: ""}
        found = [path.name for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
        if not found:
            raise RegraftError(f"{folder} holds no folders. Give each data set one, and name their parent with --on.")
        return dict(zip(found, found, strict=True))

    def scenes(self, name: str) -> "Scenes":
        if len(files := coco_files(folder := self._needed(name))) < 2 or "train" not in files:
            raise RegraftError(f"{folder} holds no COCO training split with another to score on. Name one with --on.")
        if self.validate:
            files = {split: file for split, file in files.items() if split != "test"}
        return Scenes(files["train"], coco_for_scoring(files) if len(files) > 1 else None)

    def _needed(self, name: str) -> Path:
        if (path := self._place(name, is_source=False)) is None:
            raise RegraftError(f"This study transfers to '{name}', which is not a folder. Name one with --on.")
        return path

    def _place(self, name: str, is_source: bool) -> Path | None:
        """None for a set that is to be downloaded."""
        if self.on and not is_source:
            return self.on
        if self.data and name and (self.data / name).exists():
            return self.data / name
        if self.data and (is_source or _is_download(self.data, _about(name))):
            return self.data
        if name.startswith(f"{_GENERATED}/"):
            write_generated(self.work / _GENERATED)
            return self.work / name
        if "reader" in _about(name):
            return None
        if name and name not in _SETS and Path(name).expanduser().exists():
            return Path(name).expanduser()
        home, flag = _about(name).get("home", "Gather the images"), "--data" if is_source else "--on"
        raise RegraftError(f"This study needs the data '{name}'. {home}, and name the folder with {flag}.")


class Scenes:
    def __init__(self, train: CocoFile, scored: CocoFile | None) -> None:
        self.train, self.scored = train, scored  # without one, the detector holds some images out

    @cached_property
    def identity(self) -> list[str]:
        return [hashlib.sha256(file.path.read_bytes()).hexdigest() for file in (self.train, self.scored) if file]

    def __len__(self) -> int:
        from regraft.data.coco import read_coco

        return len(read_coco(self.train))


def _about(name: str) -> dict[str, Any]:
    return tomllib.loads(_SETS[name].read_text(encoding="utf-8")) if name in _SETS else {}


def _is_download(root: Path, about: dict[str, Any]) -> bool:
    return "folder" in about and (root / about["folder"]).is_dir()


def _by_torchvision(name: str, about: dict[str, Any], root: Path, download: bool) -> Splits:
    from torchvision import datasets

    try:
        with one_a_machine_first():
            read = {
                split: getattr(datasets, about["reader"])(root, download=download, **arguments)
                for split, arguments in about["splits"].items()
            }
    except (OSError, RuntimeError) as error:
        raise RegraftError(f"Cannot get {name}: {error}. {about['home']}, and name the folder with --data.") from None
    if about.get("class_folders"):
        return open_splits(root / about["folder"])
    return {split: _labelled(name, dataset) for split, dataset in read.items()}


def _labelled(name: str, dataset: Any) -> ImageSet:
    """From its list of labels, as going through the data set would decode every image."""
    labels = np.asarray(dataset.targets if hasattr(dataset, "targets") else dataset.labels)
    names = [dataset.classes[label] if label >= 0 else None for label in labels]
    return ImageSet.of(name, read_memory(dataset, None, need_labels=False).items, names)
