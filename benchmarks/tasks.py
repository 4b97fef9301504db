"""`fit` on the test images of six small tasks and of Imagenette, beside plain probes and fastai.

It resumes from runs/tasks. The fits are timed, so they need cores of their own, and each starts from an empty cache.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from baselines import BASE, SMALL, fastai_fine_tune, plain_probe
from common import TASKS, arguments, as_files, cache_in, command, empty_cache, let_write_cache, record, remembered

import regraft
from regraft.core.allocator import keep_freed_memory
from regraft.data.sources import open_splits

RUNS = Path("runs/tasks")


def peers(task, options):
    arms = {
        "probe": lambda: {"accuracy": plain_probe([task / "train"], [task / "test"], SMALL)},
        "probe on DINOv2-B": lambda: {"accuracy": plain_probe([task / "train"], [task / "test"], BASE)},
        "fastai": partial(fastai_fine_tune, task, core_seconds=120),
    }
    return {arm: remembered(RUNS / f"{task.name} {arm}.json", work) for arm, work in arms.items()}


def fitted(run, train, flags):
    shutil.rmtree(run, ignore_errors=True)
    with empty_cache():
        stated, seconds = command("fit", train, *flags, "--out", run / "model", "--json")
    branches = json.loads((run / "model" / "config.json").read_text())["branches"]
    kept = [
        f"{each['encoder']['origin']} at {each['encoder']['size']}, {len(each['stages'])} stages, "
        + " and ".join(each["views"])
        for each in branches
    ]
    megabytes = (run / "model" / "model.safetensors").stat().st_size / 1e6
    return {
        "stated": json.loads(stated)["validation"]["accuracy"],
        "seconds": seconds,
        "megabytes": megabytes,
        "kept": kept,
    }


def scored(run, test):
    images, model = open_splits(test)["train"].labelled(), regraft.load(run / "model")
    let_write_cache(model)
    with cache_in(RUNS):
        rows = model.predict([item.name for item in images.items])
    answers = [(row.confidence, row.label == label) for row, label in zip(rows, images.class_names(), strict=True)]
    return {"accuracy": np.mean([is_right for _, is_right in answers]), "images": len(rows), "answers": answers}


def fit_once(name, train, flags):
    """The figures of the fit, whose model stays in RUNS/NAME/model."""
    return remembered(RUNS / name / "fit.json", partial(fitted, RUNS / name, train, flags))


def fitted_and_scored(name, train, test, flags):
    figures = fit_once(name, train, flags)
    return figures | remembered(RUNS / name / "scores.json", partial(scored, RUNS / name, test))


def search_arm(task, time):
    """Return the name and the flags of the arm that searches for that long, with the task's unlabelled images."""
    return f"search {time}", ["--unlabelled", task / "unlabelled", "--time", time]


def fits(task, options):
    arms = {"no flags": []} | dict(search_arm(task, time) for time in options.time)
    return {
        arm: fitted_and_scored(f"{task.name} {arm}", task / "train", task / "test", flags)
        for arm, flags in arms.items()
    }


def imagenette(data, options):
    train, test = (
        as_files(data / "imagenette96" / f"{split}.parquet", each, RUNS / "imagenette" / split)
        for split, each in (("train", 100), ("test", options.test_images))
    )
    searches = {
        f"search {time}": fitted_and_scored(f"imagenette search {time}", train, test, ["--time", time])
        for time in options.time
    }
    with cache_in(RUNS):
        probe = remembered(RUNS / "imagenette probe.json", partial(plain_probe, [train], [test], BASE))
    return {"imagenette": searches | {"probe on DINOv2-B": {"accuracy": probe}}}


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


def over_tasks(measure, data, options):
    figures = {name: measure(data / "tasks" / name, options) for name in options.sets}
    rows = list(figures.values())
    return figures | {"mean": {arm: pooled([row[arm] for row in rows]) for arm in rows[0]}}


if __name__ == "__main__":
    parts = {"peers": partial(over_tasks, peers), "fits": partial(over_tasks, fits), "imagenette": imagenette}
    parser = arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--sets", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--time", nargs="+", default=["10m"], help="one search for each")
    parser.add_argument("--test-images", type=int, default=1000, help="at most, of each of Imagenette's classes")
    options = parser.parse_args()
    keep_freed_memory()
    figures = parts[options.part](options.data, options)
    for arms in figures.values():
        for arm in arms.values():
            arm.pop("answers", None)
    record(f"tasks-{options.part}", figures)
