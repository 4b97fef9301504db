"""Annotations that are one file for each image, as YOLO's, Pascal VOC's and LabelMe's are.

A file has its image's name. It lies beside the image, or in a folder such as `labels` that mirrors the images' folder.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from urllib.parse import unquote

from regraft.core.errors import RegraftError, some
from regraft.core.text import canonical, counted
from regraft.data.folders import child_folders, files_in, names_in, walk
from regraft.data.image_set import Skipped
from regraft.data.objects import labelme, voc, yolo
from regraft.data.objects.file_per_split import unclear_splits
from regraft.data.objects.image_lists import Sources, found_sources, images_in, is_label_folder, stated_sources
from regraft.data.objects.image_paths import UPLOAD_PREFIX, images_among
from regraft.data.objects.stated import StatedImage, StatedSplit, StatedSplits, contains, with_skipped
from regraft.data.split_names import IMAGE_FOLDERS, SPLITS, split_in, split_named

Pairs = dict[str, list[str]]  # the label files of each image, by its absolute path

_FORMATS = {".txt": ("YOLO", yolo.SIGN), ".xml": ("Pascal VOC", voc.SIGN), ".json": ("LabelMe", labelme.SIGN)}
_FILES_TO_JUDGE_BY = 300


class FilePerImage:
    """A data set that may be annotated in this way. `labels` is the folder of the files, if the user has named one."""

    def __init__(self, root: Path, settings_file: Path | None = None, labels: Path | None = None) -> None:
        self.root, self.labels = root, labels
        self.settings_file = settings_file or yolo.settings_file_in(root)
        self._child_folders = cache(child_folders)
        found = found_sources(root)
        stated, self.skipped = stated_sources(self.settings_file, found) if self.settings_file else ({}, [])
        self.sources: Sources = stated or found
        self._has_unclear_splits = not stated and any(len(sources) > 1 for sources in found.values())

    def has_objects(self) -> bool:
        """Return whether some file looks like an annotation. It takes no walk through a classifier's class folders."""
        for source in (source for sources in self.sources.values() for source in sources):
            folders = [source] if source.is_dir() else {Path(path).parent for path in images_in(source, self.root)}
            for folder in folders:
                if any(self._has_annotation(own, folder) for own in self._label_folders(folder)):
                    return True
        return False

    def _has_annotation(self, folder: Path, images: Path) -> bool:
        """A text file must have an image's name or lie among label files, as a table's rows may look like YOLO's."""
        files = [str(folder / name) for name in names_in(folder) if _suffix(name) in _FORMATS]
        stems = set(map(_plain_stem, images_among(names_in(images)))) if files else set()
        if stems and _any_annotation(file for file in files if _plain_stem(file) in stems):
            return True
        if not folder.is_relative_to(os.path.abspath(self.root)):
            return False
        if folder.samefile(images):
            return bool(stems) and _any_annotation(file for file in files if _suffix(file) != ".txt")
        files = list(filter(_is_named_like_a_label_file, islice(walk(folder), _FILES_TO_JUDGE_BY)))
        return _any_annotation(file for file in files if _suffix(file) != ".txt" or contains(file, yolo.CLASS_NUMBER))

    def read(self) -> StatedSplits:
        if self._has_unclear_splits:
            raise unclear_splits([source for sources in self.sources.values() for source in sources])
        paths, skipped = self._images_by_split()
        folders = {os.path.dirname(path) for own in paths.values() for path in own if os.path.isfile(path)}
        label_folders = {folder: self._label_folders(Path(folder)) for folder in sorted(folders)}
        every_label_folder = dict.fromkeys(own for folders in label_folders.values() for own in folders)
        above = list(self.root.resolve().parents)[:2]  # where the names lie if only one split was given
        names_file = self.settings_file or yolo.names_file_in([self.root, *every_label_folder, *above])
        files, orphans = self._paired(label_folders, has_names=names_file is not None)

        suffixes = {_suffix(own[0]) for own in files.values()}
        yolo_reader = yolo.YoloReader(names_file if ".txt" in suffixes else None)
        readers: Mapping[str, Callable[[Path], StatedImage]] = {
            ".txt": yolo_reader.read,
            ".xml": voc.read_voc,
            ".json": labelme.read_labelme,
        }
        splits = {}
        for split, own in paths.items():
            images = []
            for path in own:
                file, *others = files.get(os.path.abspath(path)) or [""]
                skipped += [Skipped(canonical(other), "other annotations of its image are used") for other in others]
                if file:
                    images.append(readers[_suffix(file)](Path(file))._replace(path=path))
                elif ".txt" in suffixes or not os.path.isfile(path):  # only YOLO has no file for an empty image
                    images.append(StatedImage(path))
            if split != "unlabelled" and any(image.shapes for image in images):
                layout = " and ".join(_FORMATS[suffix][0] for suffix in _FORMATS if suffix in suffixes)
                splits[split] = StatedSplit(layout, self.sources[split][0], images)
            else:
                skipped.append(Skipped(canonical(str(self.sources[split][0])), "none of its images has an object"))
        if not splits:
            raise RegraftError(
                f"None of the {counted(len(files), 'label file')} in {self.root} has an object. Add some."
            )
        ids = yolo_reader.category_ids(self.root) if ".txt" in suffixes else {}
        skipped += [Skipped(canonical(file), "no image has its name") for file in orphans if _suffix(file) in suffixes]
        splits = {
            name: split._replace(category_ids=ids if len(suffixes) == 1 else {}) for name, split in splits.items()
        }
        return with_skipped(splits, skipped)

    def _images_by_split(self) -> tuple[dict[str, list[str]], list[Skipped]]:
        """Return the images of each split. One that is named for training and for scoring is only scored."""
        paths: dict[str, list[str]] = {}
        skipped = list(self.skipped)
        for split in filter(self.sources.__contains__, SPLITS):
            own = list(dict.fromkeys(path for source in self.sources[split] for path in images_in(source, self.root)))
            if own and own in paths.values():
                reason = f"named again for {split}, which would flatter scores"
                skipped.append(Skipped(canonical(str(self.sources[split][0])), reason))
            else:
                paths[split] = own
        held_out = {path for split, own in paths.items() if split != "train" for path in own}
        if "train" in paths:
            paths["train"] = [path for path in paths["train"] if path not in held_out]
        return paths, skipped

    def _label_folders(self, folder: Path) -> list[Path]:
        """Return the folders that may hold the label files of the images in `folder`, the likeliest first."""
        folder, root = Path(os.path.abspath(folder)), Path(os.path.abspath(self.root))
        lineage = [folder, *folder.parents]
        inside = [own for own in lineage if own.is_relative_to(root.parent)] or lineage
        outside = next((own.parent for own in inside if own.name.casefold() in IMAGE_FOLDERS), root)
        splits = {None, *(split_in(own.name) for own in lineage if own.is_relative_to(root))}
        found = []
        for parent in lineage:
            if self.labels:
                tops = [Path(os.path.abspath(self.labels))] if parent in (root, outside) else []
            else:
                tops = self._child_folders(parent) if parent.is_relative_to(root) or parent == outside else []
                tops = [top for top in tops if is_label_folder(top) and split_in(top.name) in splits]
            parts = folder.parts[len(parent.parts) :]
            for top in tops:
                for own in (top, *filter(is_label_folder, self._child_folders(top))):  # as in annotations/xmls
                    found += [own.joinpath(*parts[start:]) for start in range(len(parts) + 1)]
        return [own for own in dict.fromkeys(found if self.labels else [*found, folder]) if os.path.isdir(own)]

    def _paired(self, label_folders: Mapping[str, Sequence[Path]], has_names: bool) -> tuple[Pairs, list[str]]:
        """Return the label files of each image, the one to read first, and the label files of no image."""
        files, unclaimed = _namesakes(label_folders)
        claimed = sorted({file for own in files.values() for file in own})
        # Text and JSON files beside the images may be captions or a camera's notes.
        suffixes = [suffix for suffix in _FORMATS if _any_annotation(f for f in claimed if _suffix(f) == suffix)]
        suffixes = sorted(suffixes or [".txt"], key=lambda suffix: (suffix == ".txt") != has_names)
        chosen: Pairs = {}
        owners: dict[str, str] = {}
        for image, own in files.items():
            own = [file for suffix in suffixes for file in own if _suffix(file) == suffix]
            if not own:
                continue
            if own[1:] and Path(own[0]).with_stem("a") == Path(own[1]).with_stem("a"):
                raise RegraftError(f"{own[0]} and {own[1]} could each be the label file of {image}. Keep one.")
            if os.path.dirname(owners.setdefault(own[0], image)) != os.path.dirname(image):
                raise RegraftError(
                    f"{own[0]} could be the label file of {owners[own[0]]} or of {image}. "
                    "Put the label files in folders with the names of the images' folders."
                )
            chosen[image] = own
        orphans = sorted(filter(_is_named_like_a_label_file, unclaimed))
        if not chosen or len(chosen) < min(len(files) / 2, sum(_suffix(file) in suffixes for file in orphans)):
            raise self._no_labels(len(files), orphans)
        return chosen, orphans

    def _no_labels(self, images: int, orphans: Sequence[str]) -> RegraftError:
        if images and orphans:
            return RegraftError(
                f"No image has the name of {counted(len(orphans), 'label file')}, such as {orphans[0]}, and most of "
                f"the {counted(images, 'image')} in {self.root} have no label file."
                " Name each as its image is named: a.txt for a.jpg."
            )
        if self.labels:
            kinds = sorted({_suffix(file) or "other" for file in islice(walk(self.labels), _FILES_TO_JUDGE_BY)})
            return RegraftError(
                f"{self.root} holds {counted(images, 'image')}, and {self.labels} holds {some(kinds) or 'no'} files, "
                "none of which is their YOLO, Pascal VOC or LabelMe file. For masks, fit with --task segmentation. "
                "Otherwise name a table, a COCO file or a folder of label files with --labels."
            )
        return RegraftError(
            f"{self.settings_file or self.root} leads to {counted(images, 'image')} and to no label files. Put it "
            "beside the folders `images` and `labels`, or correct its lines `path`, `train` and `val`."
        )


def _suffix(file: str) -> str:
    return os.path.splitext(file)[1].lower()


def _stem(file: str) -> str:
    return canonical(Path(file).stem)


def _plain_stem(file: str) -> str:
    """Return what is left of a name after any upload: `0a1b2c3d-My_cat.jpg.txt` and `my cat.jpg` give the same."""
    stem = _stem(file)
    stem = _stem(stem) if images_among([stem]) else stem
    return re.sub(r"[^-\w.]", "", UPLOAD_PREFIX.sub("", canonical(unquote(stem))).casefold().replace(" ", "_"))


def _namesakes(label_folders: Mapping[str, Sequence[Path]]) -> tuple[Pairs, set[str]]:
    """Return the label files that have the name of each image in some folders, and those that are left over."""
    images = {
        os.path.abspath(image): own for folder, own in label_folders.items() for image in images_among(files_in(folder))
    }
    listed = (file for folder in {*chain.from_iterable(label_folders.values())} for file in files_in(folder))
    unclaimed = {
        file for file in listed if _suffix(file) in _FORMATS and os.path.basename(file).lower() not in yolo.NAME_LISTS
    }
    files: Pairs = {image: [] for image in images}
    for key in (_stem, _plain_stem):
        by_key = defaultdict(list)
        for file in sorted(unclaimed):
            by_key[os.path.dirname(file), key(file)].append(file)
        for image, folders in images.items():
            files[image] = files[image] or [file for own in folders for file in by_key.get((str(own), key(image)), ())]
        unclaimed -= {*chain.from_iterable(files.values())}
    return files, unclaimed


def _is_named_like_a_label_file(file: str) -> bool:
    stem = _stem(file).casefold()
    return stem not in ("notes", "license") and "readme" not in stem and not (stem.isalpha() and split_named(stem))


def _any_annotation(files: Iterator[str]) -> bool:
    filled = (file for file in files if _suffix(file) in _FORMATS and contains(file, rb"\S"))
    return any(contains(file, _FORMATS[_suffix(file)][1]) for file in islice(filled, _FILES_TO_JUDGE_BY))
