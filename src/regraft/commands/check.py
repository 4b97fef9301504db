"""`check`: what is in the data and what is wrong with it, before any training."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from regraft.base.errors import RegraftError
from regraft.data import inventory
from regraft.data.coco_layout import CocoFile, coco_files
from regraft.data.inventory import Contents, Finding
from regraft.data.sources import Data, Splits, open_splits, training_split
from regraft.data.tables import Columns


@dataclass(frozen=True)
class Checked:
    splits: dict[str, Contents]
    findings: list[Finding]
    error: str | None  # why `fit` would stop


def check(
    data: Data, labels: Any = None, *, image_column: str | None = None, label_column: str | None = None
) -> Checked:
    """Count and measure the images of each split, and list the faults, each with its cure. It needs no model."""
    objects: dict[str, dict[str, int]] = {}
    files = coco_files(data, labels)
    splits = _coco_splits(files, objects) if files else open_splits(data, labels, Columns(image_column, label_column))
    stores, contents, failures, findings = {}, {}, {}, list[Finding]()
    for name, images in splits.items():
        stores[name], contents[name], failures[name] = inventory.surveyed(images)
        findings += inventory.faults_of_files(name, images, failures[name])
        if files:
            contents[name] = replace(contents[name], unlabelled=0, classes=objects[name])
    findings += [*inventory.copies(stores), *inventory.faults_of_classes(contents)]
    try:
        train = training_split(splits) if files else training_split(splits).for_classification()
        for name, images in splits.items():
            images.without_unreadable(failures[name])
            if name in ("validation", "test") and images.classes:
                images.labels_among(train.classes)
    except RegraftError as error:
        return Checked(contents, findings, str(error))
    return Checked(contents, findings, None)


def _coco_splits(files: dict[str, CocoFile], objects: dict[str, dict[str, int]]) -> Splits:
    from regraft.data.coco import read_coco

    read = {name: read_coco(file) for name, file in files.items()}
    for name, own in read.items():
        objects[name] = dict(sorted(Counter(thing.label for scene in own.scenes for thing in scene.targets).items()))
    return {name: own.images for name, own in read.items()}
