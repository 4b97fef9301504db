"""`fit` on the test images of six small tasks and two larger sets, beside the plain probe and fastai.

It resumes from runs/tasks. The part `fits` is timed, each command from an empty cache, and needs a quiet machine.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from baselines import fastai_fine_tune, plain_probe
from common import TASKS, arguments, as_files, cache_in, command, record, remembered

import regraft
from regraft.data.sources import open_splits

RUNS = Path("runs/tasks")
STRANGERS = 10  # of each other task, to be found unfamiliar


def sets(data):
    """Each set's folder, and the flags of each of its arms."""
    imagenette = RUNS / "imagenette"
    for split, each in (("train", 100), ("test", 50)):
        if not (imagenette / split).exists():
            as_files(data / "imagenette96" / f"{split}.parquet", each, imagenette / split)
    for name in TASKS:
        task = data / "tasks" / name
        longer = ["--time", "10m", "--unlabelled", task / "unlabelled"]
        yield name, task, {"no flags": [], "1m": ["--time", "1m"], "10m": longer}
    yield "imagenette", imagenette, {"2m": ["--time", "2m"]}
    yield "eggs", data / "wild" / "eggs", {"2m": ["--time", "2m"]}


def labelled_files(folder):
    images = open_splits(folder)["train"].labelled()
    return [item.name for item in images.items], images.class_names()


def peers(name, folder):
    arms = {"probe": lambda: plain_probe([folder / "train"], [folder / "test"])}
    if name in TASKS:
        arms["fastai"] = lambda: fastai_fine_tune(folder)
    return {arm: {"accuracy": remembered(RUNS / f"{name} {arm}.json", work)} for arm, work in arms.items()}


def fitted(run, train, flags):
    shutil.rmtree(run, ignore_errors=True)
    with cache_in(run):
        stated, seconds = command("fit", train, *flags, "--out", run / "model", "--json")
    branches = json.loads((run / "model" / "config.json").read_text())["branches"]
    kept = [
        f"{each['encoder']['origin']} at {each['encoder']['size']}, {len(each['stages'])} stages, "
        + " and ".join(each["views"])
        for each in branches
    ]
    return {"stated": json.loads(stated)["validation"]["accuracy"], "seconds": seconds, "kept": kept}


def scored(run, test, strangers):
    files, labels = labelled_files(test)
    rows = regraft.predict(run / "model", files + strangers)
    rows, strange = rows[: len(files)], rows[len(files) :]
    answers = [(row.confidence, row.label == label) for row, label in zip(rows, labels, strict=True)]
    figures = {"accuracy": np.mean([is_right for _, is_right in answers]), "images": len(files), "answers": answers}
    if strangers:
        figures["caught"] = np.mean([row.unfamiliar for row in strange])
        figures["false_alarms"] = np.mean([row.unfamiliar for row in rows])
    return figures


def strangers_to(name, data):
    others = [labelled_files(data / "tasks" / other / "test")[0] for other in TASKS if other != name]
    return [file for files in others for file in files[:: len(files) // STRANGERS][:STRANGERS]] * (name in TASKS)


def measure(data, name, folder, arms, parts):
    figures = peers(name, folder) if "peers" in parts else {}
    for arm, flags in arms.items() if "fits" in parts else ():
        run = RUNS / f"{name} {arm}"
        figures[arm] = remembered(run / "fit.json", partial(fitted, run, folder / "train", flags))
        if "scores" in parts:
            work = partial(scored, run, folder / "test", strangers_to(name, data))
            figures[arm] |= remembered(run / "scores.json", work)
    return figures


def calibration_error(answers):
    """Over 10 bins of equal count."""
    bins = np.array_split(np.array(sorted(answers, key=lambda answer: answer[0]), float), 10)
    return sum(abs((each[:, 0] - each[:, 1]).sum()) for each in bins) / len(answers)


def pooled(rows):
    names = [name for name, value in rows[0].items() if isinstance(value, float)]
    figures = {name: np.mean([row[name] for row in rows]) for name in names}
    if "answers" in rows[0]:
        figures["stated_error"] = np.mean([abs(row["stated"] - row["accuracy"]) for row in rows])
        figures["calibration_error"] = calibration_error([answer for row in rows for answer in row["answers"]])
    return figures


if __name__ == "__main__":
    parser, everything = arguments(__doc__), ["peers", "fits", "scores"]
    parser.add_argument("--parts", nargs="+", choices=everything, default=everything)
    options = parser.parse_args()
    figures = {each[0]: measure(options.data, *each, options.parts) for each in sets(options.data)}
    if set(options.parts) == set(everything):
        figures["mean"] = {arm: pooled([figures[name][arm] for name in TASKS]) for arm in figures[TASKS[0]]}
        for arms in figures.values():
            for arm in arms.values():
                arm.pop("answers", None)
        record("tasks", figures)
