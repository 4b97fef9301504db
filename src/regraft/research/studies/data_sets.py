"""Where a study's data sets come from: the user's folders, or the downloads that `sets/` describes."""

import hashlib
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike
from regraft.core.processes import one_a_machine_first
from regraft.data.folders import split_folders
from regraft.data.image_set import ImageSet
from regraft.data.memory import read_memory
from regraft.data.objects.coco import has_objects
from regraft.data.objects.file_per_split import SplitFile, coco_files
from regraft.data.objects.sources import open_objects
from regraft.data.sources import Splits, open_splits, training_split
from regraft.research.studies.generated import write_generated
from regraft.research.studies.selection import DataSet

_SETS = {path.stem: path for path in (Path(__file__).parent / "sets").glob("*.toml")}
_GENERATED = "generated"


class DataSets:
    """Finds and opens the data sets that a study names.

    `data` is a folder that holds them under their names, or else it replaces the one to pretrain on. `on` replaces the
    one to evaluate on, in studies that use two.
    """

    def __init__(self, data: PathLike | None, on: PathLike | None, work: Path, validate: bool) -> None:
        self.data = None if data is None else Path(data).expanduser()
        self.on = None if on is None else Path(on).expanduser()
        self.work = work
        self.validate = validate
        self._opened: dict[object, DataSet] = {}

    def open(self, name: str, is_source: bool, subfolder: str = "") -> DataSet:
        """Return a data set, which is read only once. `is_source` says that it is the one to pretrain on."""
        path = self._locate(name, is_source)
        about = _about(name)
        key = (path or name, subfolder)
        if key not in self._opened:
            if path is None or _is_download(path, about):
                is_benchmark = True
                splits = _read_with_torchvision(name, about, path or self.work / "downloads", download=path is None)
            else:
                is_benchmark = name in _SETS and path.name == name
                splits = open_splits(path / subfolder)
            training_split(splits)  # this refuses data without one
            self._opened[key] = DataSet(splits, about.get("unseen", []), self.validate, is_benchmark)
        return self._opened[key]

    def domains(self, name: str) -> dict[str, str]:
        """Return the name and the subfolder of each data set in a folder. A folder that is one set gives itself."""
        folder = self._target_folder(name)
        if not folder.is_dir() or split_folders(folder):
            return {folder.name: ""}
        found = [path.name for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]
        if not found:
            raise RegraftError(f"{folder} holds no folders. Give each data set one, and name their parent with --on.")
        return dict(zip(found, found, strict=True))

    def detection_data(self, name: str) -> "DetectionData":
        folder = self._target_folder(name)
        files = coco_files(folder)
        if len(files) < 2 or "train" not in files:
            raise RegraftError(f"{folder} holds no COCO training split with another to score on. Name one with --on.")
        held_out = [
            files[name] for name in (["validation"] if self.validate else ["test", "validation"]) if name in files
        ]
        return DetectionData(files["train"], next((file for file in held_out if has_objects(file.path)), None))

    def _target_folder(self, name: str) -> Path:
        path = self._locate(name, is_source=False)
        if path is None:
            raise RegraftError(f"This study transfers to '{name}', which is not a folder. Name one with --on.")
        return path

    def _locate(self, name: str, is_source: bool) -> Path | None:
        """Return where a data set lies, or None if it has to be downloaded."""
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
        advice = _about(name).get("home", "Gather the images")
        flag = "--data" if is_source else "--on"
        raise RegraftError(f"This study needs the data '{name}'. {advice}, and name the folder with {flag}.")


class DetectionData:
    """The COCO files to train a detector on, and to score it on."""

    def __init__(self, train: SplitFile, scored: SplitFile | None) -> None:
        self.train = train
        self.scored = scored  # without it, the detector holds some training images out

    @cached_property
    def fingerprint(self) -> list[str]:
        return [hashlib.sha256(file.path.read_bytes()).hexdigest() for file in (self.train, self.scored) if file]

    def __len__(self) -> int:
        return len(open_objects(self.train.images, self.train.path)["train"])


def _about(name: str) -> dict[str, Any]:
    """Return a known data set's description, or an empty one."""
    return tomllib.loads(_SETS[name].read_text(encoding="utf-8")) if name in _SETS else {}


def _is_download(root: Path, about: dict[str, Any]) -> bool:
    """Return whether the folder holds the files that torchvision downloads for this data set."""
    return "folder" in about and (root / about["folder"]).is_dir()


def _read_with_torchvision(name: str, about: dict[str, Any], root: Path, download: bool) -> Splits:
    from torchvision import datasets

    try:
        with one_a_machine_first():
            by_split = {
                split: getattr(datasets, about["reader"])(root, download=download, **arguments)
                for split, arguments in about["splits"].items()
            }
    except (OSError, RuntimeError) as error:
        raise RegraftError(f"Cannot get {name}: {error}. {about['home']}, and name the folder with --data.") from None
    if about.get("class_folders"):
        return open_splits(root / about["folder"])
    return {split: _labelled(name, dataset) for split, dataset in by_split.items()}


def _labelled(name: str, dataset: Any) -> ImageSet:
    """Return a torchvision data set with the labels from its list, as iterating over it would decode every image."""
    labels = np.asarray(dataset.targets if hasattr(dataset, "targets") else dataset.labels)
    names = [dataset.classes[label] if label >= 0 else None for label in labels]
    return ImageSet.of(name, read_memory(dataset, None, need_labels=False).items, names)
