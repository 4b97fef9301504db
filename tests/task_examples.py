"""An example of each task's data, and a use of each ability that says whether it worked."""

from collections.abc import Callable
from dataclasses import dataclass

from helpers import (
    TINY,
    measured_set,
    tagged_set,
    write_classes,
    write_labelled,
    write_painted,
    write_parts,
    write_scenes,
)

import regraft
from regraft.tasks.entry import Ability


@dataclass
class Example:
    write: Callable  # given a folder and a seed, it writes one split
    settings: dict
    leading_scores: list


EXAMPLES = {
    "classification": Example(
        lambda folder, seed: write_classes(folder, 6, seed), TINY, ["accuracy", "balanced_accuracy"]
    ),
    "multilabel": Example(
        lambda folder, seed: write_labelled(folder, *tagged_set(24, seed)),
        TINY,
        ["mean_average_precision", "micro_f1", "macro_f1"],
    ),
    "regression": Example(
        lambda folder, seed: write_labelled(folder, *measured_set(24, seed)),
        TINY,
        ["mean_absolute_error", "r2", "coverage"],
    ),
    "anomaly": Example(lambda folder, seed: write_parts(folder, 6, 3, seed), TINY, ["auroc", "recall", "false_alarms"]),
    "detection": Example(
        lambda folder, seed: write_scenes(folder, 4, seed),
        TINY
        | {"head": "light", "size": 64, "epochs": 1, "lr": 0.02, "batch_size": 4, "cached_views": 4, "most_objects": 6},
        ["box_ap", "box_ap50", "count_error", "mask_ap"],
    ),
    "segmentation": Example(
        lambda folder, seed: write_painted(folder, 4, seed),
        TINY | {"epochs": 1, "cached_views": 4, "folds": 2},
        ["mean_iou", "share_error"],
    ),
}


def _distilled(model, images, folder):
    tiny = TINY | {"epochs": 1, "cached_views": 0, "latency": "10s"}
    regraft.distill(model, images.parent, out=folder, **tiny)
    return regraft.load(folder, task=model.task).test.images == model.test.images


def _updated(model, images, folder):
    regraft.update(model, images, out=folder)
    return regraft.load(folder, task=model.task).validation.images == model.validation.images + model.test.images


USES = {
    Ability.DRAW: lambda model, images, folder: (
        regraft.predict(model, images, draw=folder) and len(list(folder.glob("*.jpg"))) == model.test.images
    ),
    Ability.MASKS: lambda model, images, folder: (
        regraft.predict(model, images, masks=folder) and len(list(folder.glob("*.png"))) == model.test.images
    ),
    Ability.SORT: lambda model, images, folder: (
        regraft.predict(model, images, sort_into=folder) and len(list(folder.rglob("*.png"))) >= model.test.images
    ),
    Ability.PROBABILITIES: lambda model, images, folder: (
        regraft.predict(model, images, probabilities=True)[0].keys() > {f"p_{model.classes[0]}"}
    ),
    Ability.SUGGEST: lambda model, images, folder: len(regraft.suggest(images, count=3, model=model)) == 3,
    Ability.EXPORT: lambda model, images, folder: (
        b"private" not in regraft.export(model, folder / "model.onnx", images=images).read_bytes()
    ),
    Ability.DISTILL: _distilled,
    Ability.UPDATE: _updated,
}
