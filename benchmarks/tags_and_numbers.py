"""`fit` for tags and for numbers, beside scikit-learn's linear models on DINOv2-S's class token.

The facades' boxes give a second set of each kind, scored on their validation split: which parts an image shows, and
how many windows. It resumes from runs/tags-and-numbers. The runs with a time limit start from an empty cache, and need
a quiet machine. The part `intervals` stands alone: how often the 90% interval holds, over redrawn splits.
"""

import csv
import json
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from baselines import class_tokens
from common import arguments, cache_in, command, record, remembered
from PIL import Image
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import average_precision_score, f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer

import regraft
from regraft.core.settings import FitSettings
from regraft.data.folds import Folds, groups_of
from regraft.data.store import build_store
from regraft.features.extraction import FeatureExtractor, tensors
from regraft.networks.encoders.opening import open_encoder
from regraft.networks.runtime.inference import Inference
from regraft.tasks.entry import LabelledData
from regraft.tasks.whole_image.learners.context import FitContext, with_best_encoding
from regraft.tasks.whole_image.learners.ridge import fit_ridge
from regraft.tasks.whole_image.regression import Regression

RUNS = Path("runs/tags-and-numbers")
SPLITS_BY_LABELS = {20: 80, 40: 50, 150: 24}  # the fewer the labels, the more one split's coverage varies
FIGURES = {
    "multilabel": ("mean_average_precision", "micro_f1"),
    "regression": ("mean_absolute_error", "coverage"),
}


def from_table(folder, split, parse):
    with (folder / f"{split}.csv").open() as table:
        rows = list(csv.reader(table))[1:]
    return [str(folder / "images" / Path(row[0]).name) for row in rows], [parse(row[1]) for row in rows]


def from_boxes(folder, label):
    coco, parts = json.loads((folder / "_annotations.coco.json").read_text()), defaultdict(list)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    for box in coco["annotations"]:
        parts[box["image_id"]].append(names[box["category_id"]])
    return [str(folder / image["file_name"]) for image in coco["images"]], [
        label(parts[image["id"]]) for image in coco["images"]
    ]


def sets(data):
    """Each set's task, whether it also runs with a time limit, and its training and its scored images."""
    for name, task, parse in (
        ("tags/landuse", "multilabel", lambda cell: [tag for tag in cell.split(";") if tag]),
        ("numbers/aquarium", "regression", float),
    ):
        yield name, task, True, *(from_table(data / name, split, parse) for split in ("train", "test"))
    for name, task, label in (
        ("facades' parts", "multilabel", lambda parts: sorted(set(parts))),
        ("facades' windows", "regression", lambda parts: parts.count("window")),
    ):
        yield name, task, False, *(from_boxes(data / "coco" / "facades" / split, label) for split in ("train", "valid"))


def numbers(data):
    """Yield the name, the files and the values of each set of numbers, with all its splits together."""

    def joined(parts):
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def area(image):
        mask = np.array(Image.open(image.parents[1] / "masks" / f"{image.stem}.png"))
        return ((mask > 0) & (mask < 255)).mean()

    for name, parse in (("numbers/aquarium", float), ("tags/landuse", lambda cell: len(cell.split(";")))):
        yield name, *joined(from_table(data / name, split, parse) for split in ("train", "test"))
    for name in ("coco/facades", "boxes/blood", "boxes/boards"):
        yield name, *joined(from_boxes(file.parent, len) for file in sorted((data / name).glob("*/*.coco.json")))
    for name in ("masks/steel", "masks/cells"):
        images = sorted((data / name).glob("*/images/*"))
        yield name, np.array(list(map(str, images))), np.array(list(map(area, images)))


def intervals(name, files, values):
    """Yield the coverage for each number of labels. It calls the learner of `fit`, so that the encoder opens once."""
    settings, inference, entry = FitSettings(), Inference.on("cpu"), Regression.entry
    encoder, extractor = open_encoder(settings), FeatureExtractor(inference, remember=True)
    images = entry.for_training(entry.read(LabelledData(files.tolist(), values.tolist()))["train"], settings)
    store = build_store(images, encoder.spec.size)
    groups = groups_of(store)
    job = {"settings": settings, "pinned": {}, "fabric": None, "inference": inference, "run": None, "budget": None}
    job |= {"encoder": encoder, "extractor": extractor, "unlabelled": None, "images_to_score": 0}

    def coverage_by_third(labels, seed):
        rows, rest = np.split(np.random.default_rng([seed, labels]).permutation(len(files)), [labels])
        train = store.subset(rows)
        task = Regression.of(train.images, settings)
        folds = Folds(task.strata(train.images), np.unique(groups[rows], return_inverse=True)[1])
        network = fit_ridge(with_best_encoding(FitContext(**job, task=task, train=train, folds=folds))).model.network
        with torch.no_grad():
            answers = network.from_features(tensors(extractor(network.branches, store), rest))
        is_inside = (answers["low"].numpy() <= values[rest]) & (values[rest] <= answers["high"].numpy())
        return [third.mean() for third in np.array_split(is_inside[answers["value"].argsort()], 3)]

    for labels, splits in SPLITS_BY_LABELS.items():
        if 2 * labels <= len(files):
            thirds = np.array([coverage_by_third(labels, seed) for seed in range(splits)])
            error = thirds.mean(axis=1).std(ddof=1) / splits**0.5
            figures = {"coverage": thirds.mean(), "standard error": error, "thirds": thirds.mean(axis=0).tolist()}
            print(name, labels, figures, flush=True)
            yield f"{name}, {labels} labels", figures


def probe(task, train, test):
    known, unknown = class_tokens(train[0]), class_tokens(test[0])
    if task == "regression":
        values = RidgeCV(np.logspace(-2, 5, 15)).fit(known, train[1]).predict(unknown).clip(min=0)
        return {"mean_absolute_error": float(np.abs(values - test[1]).mean())}
    tags = MultiLabelBinarizer().fit(train[1])
    model = OneVsRestClassifier(LogisticRegression(max_iter=1000)).fit(known, tags.transform(train[1]))
    probabilities, truth = model.predict_proba(unknown), tags.transform(test[1])
    present = truth.any(axis=0)
    return {
        "mean_average_precision": average_precision_score(truth[:, present], probabilities[:, present]),
        "micro_f1": f1_score(truth, probabilities > 0.5, average="micro"),
    }


def scored(model, test):
    scores = regraft.evaluate(model, *test)
    return {name: getattr(scores, name) for name in FIGURES[model.task]}


def timed_fit(run, folder, task):
    shutil.rmtree(run, ignore_errors=True)
    with cache_in(run):
        return command("fit", folder / "train.csv", "--task", task, "--time", "5m", "--out", run / "model")[1]


def measure(data, name, task, is_timed, train, test, parts):
    run, figures = RUNS / name.replace("/", " "), {}
    if "quick" in parts:
        figures["no flags"] = remembered(run / "quick.json", lambda: scored(regraft.fit(*train, task=task), test))
        figures["probe"] = remembered(run / "probe.json", partial(probe, task, train, test))
    if is_timed and "timed" in parts:
        figures["seconds"] = remembered(run / "5m" / "seconds.json", partial(timed_fit, run / "5m", data / name, task))
        if "scores" in parts:
            model = regraft.load(run / "5m" / "model")
            figures["5m"] = remembered(run / "5m" / "scores.json", partial(scored, model, test))
    return figures


if __name__ == "__main__":
    parser, everything = arguments(__doc__), ["quick", "timed", "scores"]
    parser.add_argument("--parts", nargs="+", choices=[*everything, "intervals"], default=everything)
    parser.add_argument("--only", help="the name of one set, to run each on a core of its own")
    options = parser.parse_args()
    if options.parts == ["intervals"]:
        record("intervals", dict(row for each in numbers(options.data) for row in intervals(*each)))
        raise SystemExit
    chosen = [each for each in sets(options.data) if options.only in (None, each[0])]
    figures = {each[0]: measure(options.data, *each, options.parts) for each in chosen}
    if set(options.parts) == set(everything) and not options.only:
        record("tags-and-numbers", figures)
