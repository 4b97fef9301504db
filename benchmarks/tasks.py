"""`fit` on the test images of six small tasks and two larger sets, beside the plain probe and fastai.

Each timed command starts with an empty cache. Run it on a quiet machine. It resumes from runs/tasks.
"""

import json
from pathlib import Path

import numpy as np
from baselines import fastai_fine_tune, plain_probe
from common import TASKS, arguments, as_files, command, empty_cache, record, remembered

import regraft

STRANGERS = 10  # of each other task, to be found unfamiliar


def fitted(train, test, *flags, strangers=()):
    """`test` are files with their classes."""
    with empty_cache() as folder:
        stated, seconds = command("fit", train, *flags, "--out", folder / "model", "--json")
        rows = regraft.predict(folder / "model", [*test[0], *strangers])
        branches = json.loads((folder / "model" / "config.json").read_text())["branches"]
    rows, strange = rows[: len(test[0])], rows[len(test[0]) :]
    right = [row.label == label for row, label in zip(rows, test[1], strict=True)]
    figures = {"accuracy": np.mean(right), "stated": json.loads(stated)["validation"]["accuracy"], "seconds": seconds}
    if strangers:
        figures |= {"caught": np.mean([row.unfamiliar for row in strange])}
        figures |= {"false_alarms": np.mean([row.unfamiliar for row in rows])}
    kept = [
        (each["encoder"]["origin"], each["encoder"]["size"], len(each["stages"]), *each["views"]) for each in branches
    ]
    return {
        "figures": figures,
        "kept": kept,
        "answers": [(row.confidence, own) for row, own in zip(rows, right, strict=True)],
    }


def labelled_files(folder):
    files = sorted(folder.glob("*/*"))
    return [str(file) for file in files], [file.parent.name for file in files]


def measure_task(data, name):
    task, test = data / "tasks" / name, labelled_files(data / "tasks" / name / "test")
    others = [labelled_files(data / "tasks" / other / "test")[0] for other in TASKS if other != name]
    strangers = [file for files in others for file in files[:: len(files) // STRANGERS][:STRANGERS]]
    arms = {
        "no flags": lambda: fitted(task / "train", test, strangers=strangers),
        "1m": lambda: fitted(task / "train", test, "--time", "1m"),
        "10m": lambda: fitted(
            task / "train", test, "--time", "10m", "--unlabelled", task / "unlabelled", strangers=strangers
        ),
        "probe": lambda: {"figures": {"accuracy": plain_probe([task / "train"], test)}},
        "fastai": lambda: {"figures": {"accuracy": fastai_fine_tune(task)}},
    }
    return {arm: remembered(Path("runs/tasks") / f"{name} {arm}.json", work) for arm, work in arms.items()}


def calibration_error(answers):
    """Over 10 bins of equal count."""
    bins = np.array_split(np.array(sorted(answers, key=lambda answer: answer[0]), float), 10)
    return sum(abs((each[:, 0] - each[:, 1]).sum()) for each in bins) / len(answers)


def measure_larger(train, test):
    with empty_cache():
        scores = regraft.evaluate(regraft.fit(train, time="2m"), test)
        return {"fit": scores.accuracy, "interval": scores.interval, "probe": plain_probe([train], [test])}


def larger_sets(data):
    eggs, parquet = data / "wild" / "eggs", data / "imagenette96"
    with empty_cache() as folder:
        splits = [
            as_files(parquet / f"{name}.parquet", each, folder / name) for name, each in (("train", 100), ("test", 50))
        ]
        return {"imagenette": measure_larger(*splits), "eggs": measure_larger(eggs / "train", eggs / "test")}


if __name__ == "__main__":
    data = arguments(__doc__).parse_args().data
    tasks, figures = {name: measure_task(data, name) for name in TASKS}, {}
    for arm, first in tasks[TASKS[0]].items():
        own = {name: tasks[name][arm]["figures"] for name in TASKS}
        figures[arm] = own | {"mean": {key: np.mean([row[key] for row in own.values()]) for key in first["figures"]}}
        if "answers" in first:
            figures[arm]["kept"] = {name: tasks[name][arm]["kept"] for name in TASKS}
            figures[arm]["calibration_error"] = calibration_error(
                [a for t in tasks.values() for a in t[arm]["answers"]]
            )
    record("tasks", figures | remembered(Path("runs/tasks/larger.json"), lambda: larger_sets(data)))
